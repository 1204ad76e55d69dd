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
_ROUNDING, _FEWEST_SUMMED = 0.005, 3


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
        has_numbers = any(map(numerals.is_number, filled[:1] + filled[2:]))
        if len(filled) > columns / 2 or has_numbers or line.count('"') % 2:  # it ends a long cell
            return text[: len(text) - sum(map(len, lines[len(lines) - end :]))], notes
        is_phrases &= not filled or bool(re.search(r"[\s:*]", cells[0]) and not any(cells[2:]))
        seen += bool(filled)
        if seen and (is_phrases or not filled):
            end, notes = count, seen
    return text, 0


def drop_totals(table: Table, reading: Reading) -> None:
    """Leaves out the rows whose numbers are the sums or the means of other rows'."""
    frame = table.frame
    if reading.predicting or len(frame) <= _FEWEST_SUMMED or frame.empty:
        return
    texts = [frame[name] for name in frame.columns[:_LOOKED_AT] if frame[name].dtype == TEXT]
    texts += [as_text(frame[name]) for name in frame.columns[:1] if frame[name].dtype == object]
    named = np.any([np.zeros(len(frame), bool), *(matches(t, _SUMMARY) for t in texts)], axis=0)
    values = np.column_stack([_numbers(table, name) for name in frame.columns[-_LOOKED_AT:]])
    totals, plain = np.flatnonzero(named).tolist(), values[~named]
    starts = [0, *(row + 1 for row in totals)]
    # If some row that is so named sums nothing up, the word is a category, as "average" may be.
    if not totals or not all(
        _sums_up(values[row], values[start:row], True) or _sums_up(values[row], plain, True)
        for start, row in zip(starts, totals, strict=False)
    ):
        totals = [len(frame) - 1] if _sums_up(values[-1], values[:-1], False) else []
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
    """Whether a row has the sums of some rows in half of its columns, or their means.

    With no name that says so, it must have the means in all.
    """
    columns = ((cell, cells[np.isfinite(cells)]) for cell, cells in zip(row, rows.T, strict=True))
    sums, means = [], []
    for cell, cells in columns:
        if np.isfinite(cell) and len(cells) >= _FEWEST_SUMMED and np.ptp(cells):
            stands_out = abs(cell) > np.abs(cells).max() or (is_named and cells.min() < 0)
            sums.append(stands_out and np.isclose(cell, cells.sum(), rtol=_ROUNDING, atol=0))
            means.append(abs(cell - cells.mean()) < cells.std() / (20 if is_named else 50))
    agreeing = sum(np.logical_or(sums, means)) if is_named else sum(sums)
    return 2 * agreeing >= len(sums) > 0 or (len(means) >= _FEWEST_SUMMED and all(means))
