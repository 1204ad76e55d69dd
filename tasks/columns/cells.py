"""A table as named columns of cells, whether a file or a DataFrame held it."""

import dataclasses
import functools
import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from tasks.wording import counted
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)
_MOST_PROBLEMS = 30

Cells: TypeAlias = pa.ChunkedArray  # a column, of numbers or of text


@functools.lru_cache(maxsize=100_000)
def key(name: str) -> str:
    """A column name without the differences of case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def tidy(text: str) -> str:
    """Text with one form of each accent, and single spaces between its words."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def is_text(cells: Cells) -> bool:
    return pa.types.is_string(cells.type)


def distinct(cells: Cells) -> tuple[np.ndarray, list[str]]:
    """Each cell's position among the column's different texts, and those texts, tidied."""
    encoded = cells.combine_chunks().dictionary_encode(null_encoding="encode")
    texts = np.array(list(map(_written, encoded.dictionary.to_pylist())), object)
    merged, kept = pd.factorize(texts)
    return merged[encoded.indices.to_numpy()], list(kept)


def as_text(cells: Cells) -> Cells:
    """Any column as text, in which numbers keep all their digits."""
    return cells if is_text(cells) else pa.chunked_array([list(map(_written, cells.to_pylist()))])


def _written(cell: str | float | None) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else tidy(str(cell))


@dataclasses.dataclass
class Table:
    """Cells by column name. Problems are gathered, so that one message can list them all."""

    where: str  # its name in messages
    rows: np.ndarray  # the number of each row in messages
    separator: str = ","
    columns: dict[str, Cells] = dataclasses.field(default_factory=dict)
    frame: pd.DataFrame | None = None  # the user's own, whose labels have types
    declared: list[str] = dataclasses.field(default_factory=list)  # as categories, by flag or dtype
    problems: list[str] = dataclasses.field(default_factory=list)
    flaws: dict[str, str] = dataclasses.field(default_factory=dict)  # of a column, if it is used
    warnings: list[str] = dataclasses.field(default_factory=list)
    # By column, a mask of the text that stands for a number with a type, and so has a point.
    pointed: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    # The cells of the columns of lists or images, which are empty in `columns`.
    nested: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    sites: np.ndarray | None = None  # the name of each row's own table, if several were joined
    label: str | None = None  # its column, if the labels were given apart from the inputs

    def add_columns(self, names: Sequence[str], columns: Sequence[Cells]) -> None:
        """Takes all but empty unnamed columns, row names, and copies under the same name."""
        by_key: dict[str, str] = {}
        for position, (name, cells) in enumerate(zip(names, columns, strict=True)):
            if not name or re.fullmatch(r"Unnamed: \d+(\.\d+)*", name):
                self._leave_out(position, cells)
            elif key(name) not in by_key:
                by_key[key(name)] = name
                self.columns[name] = cells
            elif cells.equals(self.columns[by_key[key(name)]]):
                _LOG.info("%s: two columns %r are identical, and are read once.", self.where, name)
            else:
                self.flaws[by_key[key(name)]] = (
                    f"two columns named {name!r} differ. Rename one, or leave both out with "
                    "--ignore_columns"
                )

    def _leave_out(self, position: int, cells: Cells) -> None:
        codes, texts = distinct(cells)
        if not any(texts):
            return
        if not self.columns and _are_row_names(codes, texts):
            _LOG.info("%s: an unnamed column names the rows, and is left out.", self.where)
        else:
            self.problems.append(f"column {position + 1} has values but no name")

    def keep(self, mask: np.ndarray) -> None:
        """Leaves out all rows but those of a mask."""
        self.rows = self.rows[mask]
        self.columns = {name: cells.filter(mask) for name, cells in self.columns.items()}
        self.frame = None if self.frame is None else self.frame[mask]
        self.sites = None if self.sites is None else self.sites[mask]
        for held in (self.pointed, self.nested):
            held.update({name: values[mask] for name, values in held.items()})

    def rename(self, spellings: Mapping[str, str]) -> None:
        """Spells each column's name as `spellings` has it under its `key`."""

        def spelled(name: str) -> str:
            return spellings.get(key(name), name)

        for field in ("columns", "flaws", "pointed", "nested"):
            setattr(self, field, {spelled(name): v for name, v in getattr(self, field).items()})
        self.declared = list(map(spelled, self.declared))
        self.frame = None if self.frame is None else self.frame.rename(columns=spelled)

    def place(self, row: int) -> str:
        """Where a row stands, for messages."""
        site = "" if self.sites is None else f" of {self.sites[row].replace('The ', 'the ', 1)}"
        return f"row {self.rows[row]}{'' if self.frame is None else ' (counted from 0)'}{site}"

    def find(self, *names: str) -> list[str]:
        """The columns with any of these names, however they are spelled."""
        wanted = set(map(key, names))
        return [name for name in self.columns if key(name) in wanted]

    def cells(self, name: str) -> Cells:
        """A column that is used, so that a flaw of it is a problem."""
        if name in self.flaws:
            self.problems.append(self.flaws.pop(name))
        return self.columns[name]

    def flag(self, name: str, bad: np.ndarray, problem: str, remedy: str) -> None:
        """Notes a problem of the cells that the mask `bad` marks in a column, if it marks any."""
        if count := np.count_nonzero(bad):
            first = int(bad.argmax())
            cell = _written(self.columns[name][first].as_py())
            others = f" (and {counted(count - 1, 'more cell')})" if count > 1 else ""
            self.problems.append(
                f"{self.place(first)}, column {name!r}: {cell[:60]!r} {problem}{others}. {remedy}"
            )


def require_sound(*tables: Table) -> None:
    """Refuses tables in which problems were noted, with all of those problems."""
    lines = [
        f"{table.where}{',' if problem.startswith('row') else ':'} {problem}."
        for table in tables
        for problem in dict.fromkeys(table.problems)
    ]
    if len(lines) > 1:
        more = ["..."] if len(lines) > _MOST_PROBLEMS else []
        shown = [f"The data has {len(lines)} problems:", *lines[:_MOST_PROBLEMS], *more]
        raise UserError("\n  ".join(shown))
    if lines:
        raise UserError(lines[0])


def _are_row_names(codes: np.ndarray, texts: list[str]) -> bool:
    """Different names; or numbers that count, perhaps afresh in each of some joined tables."""
    if all(text.isdecimal() for text in texts):
        numbers = np.array([float(text) for text in texts])
        from_zero = numbers.min() == 0 and numbers.max() == len(numbers) - 1 > len(codes) / 4
        rising = np.count_nonzero(np.diff(numbers[codes]) > 0) > 0.85 * len(codes)
        return len(texts) == len(codes) or bool(from_zero) or rising
    fractions = any(re.fullmatch(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?", text) for text in texts)
    return len(texts) == len(codes) and not fractions
