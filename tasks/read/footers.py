"""Takes out of a table what people add to it that is no example: totals, and notes under it."""

import csv
import re

import numpy as np

from tasks.read import numerals
from tasks.read.reading import Reading
from tasks.read.table import TEXT, Table, as_text, matches
from tasks.wording import counted

_TAIL = 20_000  # characters
_LOOKED_AT = 10  # columns
_SUMMARY = r"(?i)total|\bsum|\bmean\b|average|gesamt"
_ROUNDING = 0.005


def without_notes(text: str, separator: str, columns: int) -> tuple[str, int]:
    """A text without the lines of notes that end it, and their number.

    They have no number, and fill at most half of the columns. They stand apart under an empty line,
    or else each is a phrase in the first cell.
    """
    lines = text[-_TAIL:].splitlines(keepends=True)[len(text) > _TAIL :]
    end = notes = seen = 0
    is_phrases = True
    for count, line in enumerate(reversed(lines), 1):
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator), [])]
        filled = list(filter(None, cells))
        if len(filled) > columns / 2 or any(map(numerals.is_number, filled[:1] + filled[2:])):
            return text[: len(text) - sum(map(len, lines[len(lines) - end :]))], notes
        is_phrases &= not filled or bool(re.search(r"[\s:*]", cells[0]) and not any(cells[2:]))
        seen += bool(filled)
        if seen and (is_phrases or not filled):
            end, notes = count, seen
    return text, 0


def drop_totals(table: Table, reading: Reading) -> None:
    """Leaves out the rows whose numbers are the sums or the means of other rows'."""
    frame = table.frame
    if reading.predicting or len(frame) < 4:
        return
    texts = [frame[name] for name in frame.columns[:_LOOKED_AT] if frame[name].dtype == TEXT]
    texts += [as_text(frame[name]) for name in frame.columns[:1] if frame[name].dtype == object]
    named = np.any([np.zeros(len(frame), bool), *(matches(t, _SUMMARY) for t in texts)], axis=0)
    named &= named.mean() < 0.5
    values = np.column_stack([_numbers(table, name) for name in frame.columns[-_LOOKED_AT:]])
    plain, start, totals = values[~named], 0, []
    for row in sorted({*np.flatnonzero(named)[:1000].tolist(), len(frame) - 1}):
        whole = plain if named[row] else plain[:-1]
        if any(_sums_up(values[row], rows, named[row]) for rows in (values[start:row], whole)):
            totals.append(row)
        start = row + 1
    if totals:
        table.drop(totals)
        table.notes.append(f"Left out: {counted(len(totals), 'row')} of totals.")


def _numbers(table: Table, name: str) -> np.ndarray:
    """A column's numbers under the mark that reads more of its last cells; NaN if none does."""
    cells = table.frame[name]
    read = {m: np.isfinite(numerals.parse(cells.iloc[-20:], m)).sum() for m in ("point", "comma")}
    mark = max(read, key=read.__getitem__)
    return numerals.parse(cells, mark) if read[mark] else np.full(len(cells), np.nan)


def _sums_up(row: np.ndarray, rows: np.ndarray, is_named: bool) -> bool:
    """Whether a row has the sums of some rows in half of its columns; or, if named, the means."""
    known = np.isfinite(rows)
    counts, sums = known.sum(axis=0), np.where(known, rows, 0).sum(axis=0)
    largest = np.where(known, np.abs(rows), 0).max(axis=0, initial=0)
    telling = np.isfinite(row) & (counts > 1) & (largest > 0)
    is_sum = np.isclose(row, sums, rtol=_ROUNDING, atol=0) & (
        is_named | (np.abs(row) > 2 * largest)
    )
    is_mean = np.isclose(row, sums / np.maximum(counts, 1), rtol=_ROUNDING, atol=0.005) & is_named
    agreeing = np.count_nonzero(telling & (is_sum | is_mean))
    return agreeing > 0 and 2 * agreeing >= np.count_nonzero(telling)
