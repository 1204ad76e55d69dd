"""Reads numbers as people write them, and refuses those that could mean two things."""

import math
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tasks.read.table import TEXT, Table, as_text, distinct, in_arrow, matches, written

_MARKS = {"point": ".", "comma": ","}
_MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "?", "."))
_GROUPERS = " '\u2019"
_VOTERS = 10_000  # of a column's cells with a point or a comma
_RARE = 20  # cells that are outnumbered by this factor in their columns are odd


def _forms(name: str, mark: str, other: str) -> dict[str, str]:
    """Patterns of numbers that a mark reads. The other mark reads the open ones too."""
    sign, lead = "[-+\u2212]?", r"[1-9]\d{0,2}"
    whole = rf"(\d*|{lead}([{other}{_GROUPERS}\pZ]\d{{3}})+)"
    fraction, millions = rf"{whole}[{mark}]\d+([eE][-+]?\d+)?", rf"{lead}([{other}]\d{{3}}){{2,}}"
    return {
        name: rf"{sign}({fraction}|\d+[{mark}]|{millions})",
        f"open {name}": rf"{sign}{lead}[{mark}]\d{{3}}",
        f"three decimals {name}": rf"{sign}(0|\d{{4,}})[{mark}]\d{{3}}",
    }


_FORMS = _forms("point", ".", ",") | _forms("comma", ",", ".")


def is_missing(text: str) -> bool:
    return text.lower() in _MISSING


def is_number(text: str) -> bool:
    """Whether a text is a number under either decimal mark."""
    has_digit = any(map(str.isdigit, text))
    return has_digit and any(math.isfinite(number(text, mark)) for mark in _MARKS)


def number(text: str, decimal: str) -> float:
    """A text as a number under the mark `point` or `comma`, or NaN."""
    if decimal == "point" and text.removeprefix("-").replace(".", "", 1).isdecimal():
        return float(text)
    mark = _MARKS[decimal]
    groupers = _GROUPERS + ".,".replace(mark, "")
    text = text.replace("\u2212", "-")
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{groupers}]\d{{3}})+([{mark}]\d*)?", text):
        text = re.sub(f"[{groupers}]", "", text)
    if re.search(f"[_{groupers}]", text):
        return np.nan
    try:
        return float(text.replace(mark, "."))
    except ValueError:
        return np.nan


def plain(cells: pd.Series) -> np.ndarray | None:
    """`TEXT` as floats, if each cell is empty or a number as programs write them."""
    texts = in_arrow(cells)
    if pc.min(lengths := pc.binary_length(texts)).as_py() == 0:
        texts = pc.if_else(lengths.cast(pa.bool_()), texts, None)
    try:
        texts[:100].cast(pa.float64())  # a cast is slow to fail on a long column
        return texts.cast(pa.float64()).to_numpy().copy()  # as a view is read-only
    except pa.ArrowInvalid:
        return None


def parse(cells: pd.Series, decimal: str) -> np.ndarray:
    """Floats, with NaN for each cell that is no number. Only text is read by the mark `decimal`."""
    if cells.dtype.kind in "iuf":
        return cells.to_numpy(float, na_value=np.nan, copy=True)
    if cells.dtype == object:
        mixed = [number(written(c), decimal) if isinstance(c, str) else c for c in cells]
        return np.array(mixed, float)
    if decimal == "point" and (values := plain(cells)) is not None:
        return values
    simple = matches(cells, rf"^\s*-?[0-9]+([{_MARKS[decimal]}][0-9]+)?([eE][+-]?[0-9]+)?\s*$")
    values, texts = np.empty(len(cells)), pc.ascii_trim_whitespace(in_arrow(cells).filter(simple))
    values[simple] = pc.replace_substring(texts, ",", ".").cast(pa.float64())
    codes, texts = distinct(cells[~simple])
    values[~simple] = np.array([number(text, decimal) for text in texts])[codes]
    return values


def with_point(cells: pd.Series) -> pd.Series:
    """A column whose numbers have a decimal comma, with a point in its place."""
    values, cells = parse(cells, "comma"), as_text(cells)
    exact = pd.Series(pa.array(values).cast(pa.string()), cells.index, TEXT)
    return cells.mask(matches(cells, "[.,]") & np.isfinite(values), exact)


def shown_mark(table: Table, names: Sequence[str]) -> str | None:
    """The mark that the numbers in some columns leave no doubt of, if there is one."""
    mark, decided = _election(_votes(table, names))
    return mark if decided else None


def decimal_mark(table: Table, names: Sequence[str], usual: str | None = None) -> str | None:
    """`point` or `comma`, as most numbers in some columns show it, or None if none has either.

    A number such as 1,234 can be read both ways. Odd cells never decide how those are read: unless
    there is a `usual` mark, the table is then given a problem.
    """
    votes = _votes(table, names)
    (mark, decided), total = _election(votes), votes.sum()
    if decided or not total["open point"] + total["open comma"]:
        return mark if decided else None
    # In a comma-separated file, 1.234 is what it seems.
    doubt = "open comma" if total["open comma"] or table.separator == "," else "open point"
    if not total[doubt]:
        return "point"
    if usual is None:
        name = votes[doubt].gt(0).idxmax()
        unclear = matches(_text_cells(table.frame[name]).str.strip(), f"^(?:{_FORMS[doubt]})$")
        remedy = "Give --decimal=point or --decimal=comma"
        table.flag(name, unclear, "could be a fraction or thousands", remedy)
    return usual or mark


def _election(votes: pd.DataFrame) -> tuple[str, bool]:
    """The mark with most votes, and whether they decide it."""
    total = votes.sum()
    mark, other = ("comma", "point") if total["comma"] > total["point"] else ("point", "comma")
    if not total["open point"] + total["open comma"]:
        return mark, total[mark] > 0
    if total[f"open {other}"]:  # these would become thousands
        return mark, total[mark] > max(1, votes[f"open {other}"][votes[mark] > 0].sum() / _RARE)
    return mark, total[mark] > 1 or total[f"three decimals {mark}"] > 0


def _votes(table: Table, names: Sequence[str]) -> pd.DataFrame:
    """Each column's count of cells in each of the `_FORMS`; under a mark, those only it reads."""
    names = [n for n in names if table.sites is None and table.frame[n].dtype.kind not in "iuf"]
    columns = (in_arrow(_text_cells(table.frame[name])) for name in names)
    voters = [texts.filter(_has_mark(texts))[:_VOTERS] for texts in columns]
    chunks = [chunk for texts in voters for chunk in texts.chunks]
    cells = pc.utf8_trim_whitespace(pa.chunked_array(chunks, pa.string()).combine_chunks())
    column_of = np.repeat(np.arange(len(names)), list(map(len, voters)))
    ballots = {form: matches(cells, f"^(?:{pattern})$") for form, pattern in _FORMS.items()}
    counts = {form: np.bincount(column_of[b], minlength=len(names)) for form, b in ballots.items()}
    return pd.DataFrame(counts | {m: counts[m] - counts[f"open {m}"] for m in _MARKS}, names)


def _has_mark(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.or_(pc.match_substring(texts, "."), pc.match_substring(texts, ","))


def _text_cells(cells: pd.Series) -> pd.Series:
    """A column as `TEXT`, without the numbers that have a type and so no mark."""
    if cells.dtype == TEXT:
        return cells
    return as_text(cells.where([isinstance(cell, str) for cell in cells], ""))
