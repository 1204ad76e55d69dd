"""Reads dates as people write them, and asks where day and month could be swapped."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tasks.checks.asking import question
from tasks.read.table import TEXT, Table, distinct
from tff_wide.notices import Notice

OPEN = "open"  # the order of day and month, where neither a flag nor a cell has shown it

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(st|nd|rd|th)?"
_YEAR_LAST = r"^(\d\d?)(?:[/-]|\. ?)(\d\d?)(?:[/-]|\. ?)(\d{4}|\d\d)(?![\d.]),?"
# pandas would complete anything less, such as 10:30 or March, with today's date.
_DATE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_YEAR_LAST}|([a-z]+,? )?({_DAY}[ .-]*{_MONTH}[ ,-]*\d\d(\d\d)?"
    rf"|{_MONTH}[ -]{_DAY},?[ -]\d{{4}}))([ T,:_].*)?|{_MONTH}[ -]\d{{4}}|(19|20)\d\d-(0\d|1[012])",
    re.IGNORECASE,
)
_COMPACT = re.compile(r"[12]\d{3}([01]\d[0-3]\d(T?\d{6}Z?)?)?")  # dates only if a flag says so
_UTC_OFFSET = r"(?:GMT|UTC)(?=[-+]\d)"
_UNCLEAR = {
    rf"(?i)^(\d\d?[-/. ]+\d\d?[-/. ]+|([a-z]+,? )?{_DAY}[ .-]*{_MONTH}[ ,-]*)\d\d(?!\d)": (
        "does not say its century",
        "Write each year with four digits",
    ),
    r"\d:\d\d.*\b(?!UTC|GMT|[AP]M)[A-Z]{2,5}\b": (
        "names a time zone, and such names mean several",
        "Write its offset, as in 14:30-05:00, or leave the zone out",
    ),
    r"^(0\d{3}|1[0-5]\d\d|16[0-7]\d|22[6-9]\d|2[3-9]\d\d|[3-9]\d{3})[-/.]\d\d?[-/.]": (
        "is outside the years 1680 to 2259",
        "If it stands for no date, add it to --missing_values",
    ),
}


def look_like_dates(texts: Sequence[str]) -> bool:
    """Whether most of some different cells are dates."""
    sample = [text for text in texts[:200] if text]
    return 2 * sum(bool(_DATE.fullmatch(text)) for text in sample) > len(sample)


def about(name: str, example: str) -> Notice:
    """The question for a column of dates that no flag names."""
    return question(
        "dates",
        f"The column {name!r} holds dates, such as {example!r}.",
        {
            f"--time_column={name}": "to test on the latest rows, as a forecast needs",
            f"--date_columns={name}": "to make inputs of them, as of a date of birth",
            f"--ignore_columns={name}": "to leave them out",
        },
    )


def read_dates(table: Table, name: str, missing: np.ndarray, order: str) -> tuple[np.ndarray, str]:
    """A column as seconds since 1970 in UTC, and the order of its days and months.

    `missing` cells become NaN. `order` is `day_first`, `month_first` or `OPEN`. The table is given
    a problem for cells that are no dates, or that could be two.
    """
    codes, cells = distinct(table.cells(name))
    texts = pd.Series(cells, dtype=object)
    texts[codes[missing]] = ""
    texts, order = _year_first(table, name, codes, texts, order, None)
    texts = texts.str.replace(_UTC_OFFSET, "", regex=True)  # pandas would turn its sign
    readable = np.array([bool(_DATE.fullmatch(t) or _COMPACT.fullmatch(t)) for t in texts])
    refused = np.zeros(len(texts), bool)
    for pattern, (fault, remedy) in _UNCLEAR.items():
        is_so = readable & ~refused & np.array([bool(re.search(pattern, t)) for t in texts])
        table.flag(name, is_so[codes], fault, remedy)
        refused |= is_so
    with warnings.catch_warnings(action="ignore"):  # of words that pandas leaves out
        times = pd.to_datetime(
            texts.where(readable & ~refused), format="mixed", utc=True, errors="coerce"
        )
    seconds = (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()[codes]
    kind = "a date" if order == OPEN else f"a date with its {order.replace('_', ' ')}"
    remedy = "Write it like 2024-01-31 or 2024-01-31 14:30, or add it to --missing_values"
    table.flag(name, np.isnan(seconds) & ~missing & ~refused[codes], f"is not {kind}", remedy)
    return seconds, order


def write_year_first(table: Table, name: str, usual: str | None) -> None:
    """Rewrites a column in the order of day and month that it shows, or else in the `usual` one."""
    codes, cells = distinct(table.frame[name])
    if any(re.match(_YEAR_LAST, text) for text in cells):
        texts = _year_first(table, name, codes, pd.Series(cells), OPEN, usual)[0]
        texts = texts.where(texts != "", cells)  # what is no date is refused as it was written
        table.frame[name] = pd.array(texts.to_numpy()[codes], TEXT)


def _year_first(
    table: Table, name: str, codes: np.ndarray, texts: pd.Series, order: str, usual: str | None
) -> tuple[pd.Series, str]:
    """A column's different `texts` with 31/01/2024 as 2024-01-31, and the order that was taken."""
    first, second, year = (part for _, part in texts.str.extract(_YEAR_LAST).astype(float).items())
    first, second = first.where(year > 99), second.where(year > 99)
    if order == OPEN and (first > 12).any() | (second > 12).any():
        order = "day_first" if (first > 12).sum() >= (second > 12).sum() else "month_first"
    if (order := (usual or OPEN) if order == OPEN else order) == OPEN:
        table.flag(
            name,
            ((year > 99) & (first != second)).to_numpy()[codes],
            "could have its day or its month first",
            "Give --date_order=day_first or --date_order=month_first, or write the year first",
        )
    day, month = (first, second) if order == "day_first" else (second, first)
    written = [
        text if not y > 99 else re.sub(_YEAR_LAST, f"{y:.0f}-{m:02.0f}-{d:02.0f}", text)
        for text, y, m, d in zip(texts, year, month, day, strict=True)
    ]
    return pd.Series(written, dtype=object).mask(month > 12, ""), order
