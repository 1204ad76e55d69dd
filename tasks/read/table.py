"""A table's cells as a DataFrame, with the problems that were noted in them.

A column holds numbers, or `TEXT` with "" for a missing cell. One that has both text and numbers
with a type of their own, as a sheet's may, holds them as Python objects.
"""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tasks.checks import asking
from tasks.wording import counted, key
from tff_wide.notices import Notice

TEXT = pd.ArrowDtype(pa.string())  # a tenth of the memory of Python's strings


def written(cell: object) -> str:
    """A cell as text, with one form of each accent, single spaces, and all of a number's digits."""
    if isinstance(cell, str):
        return " ".join(unicodedata.normalize("NFC", cell).split())
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if pd.isna(cell) else str(cell)


def distinct(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each cell's position among the column's different `written` texts, and those texts."""
    codes, values = pd.factorize(cells, use_na_sentinel=False)
    merged, texts = pd.factorize(np.array([written(v) for v in values.astype(object)], object))
    return merged[codes], list(texts)


def as_text(cells: pd.Series) -> pd.Series:
    """Any column as `TEXT`."""
    if cells.dtype == TEXT:
        return cells
    return pd.Series([written(cell) for cell in cells.astype(object)], cells.index, TEXT)


def in_arrow(cells: pd.Series) -> pa.ChunkedArray:
    """A `TEXT` column as it is stored. pandas's string methods are slow, and keep their copies."""
    return cells.array.__arrow_array__()


def matches(cells: pd.Series | pa.Array, pattern: str) -> np.ndarray:
    """A mask of the `TEXT` cells that hold a pattern, in the syntax of RE2."""
    texts = in_arrow(cells) if isinstance(cells, pd.Series) else cells
    return np.array(pc.match_substring_regex(texts, pattern), bool)


@dataclasses.dataclass
class Table:
    """Cells by column name. Problems are gathered, so that one message can list them all.

    The frame's index is each row's position as it was read, and so in `rows`, `sites` and `given`.
    """

    where: str  # its name in messages
    rows: np.ndarray  # the number of each row in messages
    frame: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)
    separator: str = ","
    sites: np.ndarray | None = None  # if tables were joined: each row's; numbers then have a point
    label: str | None = None  # its column, if the labels were given apart from the inputs
    given: dict[str, pd.Series] = dataclasses.field(default_factory=dict)  # a DataFrame's columns
    nested: list[str] = dataclasses.field(default_factory=list)  # lists or images, only in `given`
    declared: list[str] = dataclasses.field(default_factory=list)  # as categories, by flag or dtype
    flaws: dict[str, str] = dataclasses.field(default_factory=dict)  # of a column, if it is used
    problems: list[str] = dataclasses.field(default_factory=list)
    questions: list[Notice] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # for the summary: what was done
    keeps_all: bool = False  # the columns with no name or with another's, each under a new one

    def fill(self, columns: Iterable[tuple[Any, pd.Series]]) -> None:
        """Takes all named columns but copies. Of unnamed ones, row names and empty ones may go."""
        kept: dict[str, pd.api.extensions.ExtensionArray] = {}
        spellings: dict[str, str] = {}
        for position, (name, cells) in enumerate(columns):
            if not name or re.fullmatch(r"Unnamed: \d+(\.\d+)*", name):
                codes, texts = distinct(cells)
                if any(texts) and self.keeps_all:
                    kept[f"column {position + 1}"] = cells.array
                elif any(texts) and (kept or not _are_row_names(codes, texts)):
                    self.problems.append(f"column {position + 1} has values but no name")
                elif any(texts):
                    self.notes.append("An unnamed column names the rows, and is left out.")
            elif (first := spellings.setdefault(key(name), name)) not in kept:
                kept[name] = cells.array
            elif not cells.array.equals(kept[first]):
                self.flaws[first] = (
                    f"two columns named {name!r} differ. Rename one, or leave both out with "
                    "--ignore_columns"
                )
                kept |= {f"{name} (column {position + 1})": cells.array} if self.keeps_all else {}
        self.frame = pd.DataFrame(kept, pd.RangeIndex(len(self.rows)), copy=False)

    def drop(self, positions: list[int]) -> None:
        """Forgets some rows of a table that has just been filled."""
        kept = np.delete(np.arange(len(self.rows)), positions)
        self.frame, self.rows = self.frame.iloc[kept].reset_index(drop=True), self.rows[kept]
        self.given = {name: column.iloc[kept] for name, column in self.given.items()}

    def find(self, *names: str | None) -> list[str]:
        """The columns with any of these names, as the table spells them."""
        wanted = {key(name) for name in names if name}
        return [name for name in self.frame if key(name) in wanted]

    def cells(self, name: str) -> pd.Series:
        """A column that is used, so that a flaw of it is a problem."""
        if name in self.flaws:
            self.problems.append(self.flaws.pop(name))
        return self.frame[name]

    def place(self, row: int) -> str:
        """Where one of the frame's rows stands, for messages."""
        row = self.frame.index[row]
        site = "" if self.sites is None else f" of {self.sites[row].replace('The ', 'the ', 1)}"
        return f"row {self.rows[row]}{' (counted from 0)' if self.given else ''}{site}"

    def flag(self, name: str, bad: np.ndarray, problem: str, remedy: str) -> None:
        """Notes a problem of the cells that the mask `bad` marks in a column, if it marks any."""
        if count := np.count_nonzero(bad):
            first = int(bad.argmax())
            cell = written(self.frame[name].iloc[first])
            others = f" (and {counted(count - 1, 'more cell')})" if count > 1 else ""
            self.problems.append(
                f"{self.place(first)}, column {name!r}: {cell[:60]!r} {problem}{others}. {remedy}"
            )


def require_sound(*tables: Table) -> None:
    """Refuses tables in which problems or questions were noted, with all of those."""
    lines = [
        f"{table.where}{',' if problem.startswith('row') else ':'} {problem}."
        for table in tables
        for problem in dict.fromkeys(table.problems)
    ]
    asking.refuse(lines, [asked for table in tables for asked in dict.fromkeys(table.questions)])


def _are_row_names(codes: np.ndarray, texts: list[str]) -> bool:
    """Different names; or numbers that count, perhaps afresh in each of some joined tables."""
    if all(text.isdecimal() for text in texts):
        numbers = np.array([float(text) for text in texts])
        from_zero = numbers.min() == 0 and numbers.max() == len(numbers) - 1 > len(codes) / 4
        rising = np.count_nonzero(np.diff(numbers[codes]) > 0) > 0.85 * len(codes)
        return len(texts) == len(codes) or bool(from_zero) or rising
    fractions = any(re.fullmatch(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?", text) for text in texts)
    return len(texts) == len(codes) and not fractions
