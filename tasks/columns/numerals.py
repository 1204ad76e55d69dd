"""Reads numbers as people write them, and refuses those that could mean two things."""

import math
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tasks.columns.cells import Cells, Table, distinct, is_text

_MARKS = {"point": ".", "comma": ","}
_MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "?"))
_GROUPERS = " '\u2019"
_DIGIT = re.compile(r"\d")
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
    if not _DIGIT.search(text):
        return False
    return math.isfinite(number(text, "point")) or math.isfinite(number(text, "comma"))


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


def plain(cells: Cells) -> np.ndarray | None:
    """The column as floats, if it holds nothing but numbers as programs write them."""
    try:
        cells[:100].cast(pa.float64(), safe=False)  # a cast is slow to fail on a long column
        return np.array(cells.cast(pa.float64(), safe=False).to_numpy())
    except pa.ArrowInvalid:
        return None


def parse(cells: Cells, decimal: str) -> np.ndarray:
    """Floats, with NaN for each cell that is no number under the mark `decimal`."""
    if (decimal == "point" or not is_text(cells)) and (values := plain(cells)) is not None:
        return values
    cells, mark = pc.ascii_trim_whitespace(cells), _MARKS[decimal]
    simple = pc.match_substring_regex(cells, rf"^-?[0-9]+([{mark}][0-9]+)?([eE][+-]?[0-9]+)?$")
    values, simple = np.empty(len(cells)), simple.to_numpy()
    pointed = pc.replace_substring(cells.filter(simple), ",", ".")
    values[simple] = pointed.cast(pa.float64()).to_numpy()
    codes, texts = distinct(cells.filter(~simple))
    values[~simple] = np.array([number(text, decimal) for text in texts])[codes]
    return values


def read(table: Table, name: str, decimal: str) -> np.ndarray:
    """`parse` for a column. A number that had a type is not subject to the table's mark."""
    cells = table.cells(name)
    values = parse(cells, decimal)
    if decimal != "point" and name in table.pointed:
        values[table.pointed[name]] = parse(cells.filter(table.pointed[name]), "point")
    return values


def write_with_point(table: Table, names: Sequence[str], decimal: str | None) -> None:
    """Rewrites the numbers in some columns so that no other table's mark can change them."""
    for name in (name for name in names if is_text(table.columns[name])):
        if decimal == "comma":
            cells, values = table.columns[name].combine_chunks(), read(table, name, decimal)
            marked = pc.match_substring_regex(cells, "[.,]").to_numpy(zero_copy_only=False)
            exact = pa.array(values).cast(pa.string())
            rewritten = pc.if_else(marked & np.isfinite(values), exact, cells)
            table.columns[name] = pa.chunked_array([rewritten])
        table.pointed[name] = np.ones(len(table.rows), bool)


def shown_mark(table: Table, names: Sequence[str]) -> str | None:
    """The mark that the numbers in some columns leave no doubt of, if there is one."""
    mark, decided, _ = _election(_voters(table, names))
    return mark if decided else None


def decimal_mark(table: Table, names: Sequence[str], usual: str | None = None) -> str | None:
    """`point` or `comma`, as most numbers in some columns show it, or None if none has either.

    A number such as 1,234 can be read both ways. Odd cells never decide how those are read: unless
    there is a `usual` mark, the table is then given a problem.
    """
    voters = _voters(table, names)
    mark, decided, total = _election(voters)
    if decided or not total["open point"] + total["open comma"]:
        return mark if decided else None
    # In a comma-separated file, 1.234 is what it seems.
    doubt = "open comma" if total["open comma"] or table.separator == "," else "open point"
    if not total[doubt]:
        return "point"
    if usual is None:
        name = next(name for name, cells in voters.items() if _votes(cells)[doubt])
        remedy = "Give --decimal=point or --decimal=comma"
        unclear = _matches(pc.utf8_trim_whitespace(table.columns[name]), _FORMS[doubt])
        unclear = unclear & ~table.pointed.get(name, np.False_)
        table.flag(name, unclear, "could be a fraction or thousands", remedy)
    return usual or mark


def _election(voters: dict[str, Cells]) -> tuple[str, bool, dict[str, int]]:
    """The mark with most votes, whether they decide it, and the votes."""
    total = _votes(*voters.values())
    mark, other = ("comma", "point") if total["comma"] > total["point"] else ("point", "comma")
    if not total["open point"] + total["open comma"]:
        return mark, total[mark] > 0, total
    if total[f"open {other}"]:  # these would become thousands
        votes = map(_votes, voters.values()) if total[mark] else ()
        beside = sum(column[f"open {other}"] for column in votes if column[mark])
        return mark, total[mark] > max(1, beside / _RARE), total
    return mark, total[mark] > 1 or total[f"three decimals {mark}"] > 0, total


def _voters(table: Table, names: Sequence[str]) -> dict[str, Cells]:
    """Each column's first cells with a point or a comma that a person or a program wrote."""
    voters = {}
    for name in (name for name in names if is_text(table.columns[name])):
        cells = table.columns[name]
        cells = cells.filter(~table.pointed[name]) if name in table.pointed else cells
        marked = pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ","))
        voters[name] = cells.filter(marked)[:_VOTERS]
    return voters


def _votes(*columns: Cells) -> dict[str, int]:
    """How many cells have each of the `_FORMS`. Under a mark's own name, those only it reads."""
    chunks = [chunk for cells in columns for chunk in cells.chunks]
    cells = pc.utf8_trim_whitespace(pa.chunked_array(chunks, pa.string()).combine_chunks())
    votes = {form: int(_matches(cells, pattern).sum()) for form, pattern in _FORMS.items()}
    return votes | {mark: votes[mark] - votes[f"open {mark}"] for mark in _MARKS}


def _matches(cells: Cells, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)
