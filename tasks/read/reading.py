"""What every reader is given, and what it may give back in place of a `Table`."""

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tasks.settings import ReadSettings
from tasks.source import LABEL_NAMES, MOST_CELLS
from tff_wide import machine
from tff_wide.errors import UserError

MOST_TEXT = 4 * 10**9  # bytes


@dataclasses.dataclass(frozen=True)
class Reading:
    """The purpose for which data is read."""

    settings: ReadSettings
    flag: str = "dataset"  # that gave the data, for messages
    predicting: bool = False  # then labels are not needed, and every row counts
    in_folder: bool = False  # then the file is a client, and its sheets are not
    inputs: tuple[str, ...] = ()  # the columns of the model that predicts
    clients: tuple[str, ...] = ()  # the ids of its clients, where rows are to find their own model
    client_columns: tuple[str, ...] = ()  # and the names that their column may have

    def named(self, name: object) -> str:
        """Some data's name in messages, as the user gave it."""
        return str(name) if self.predicting else f"--{self.flag}={name}"

    @property
    def wanted(self) -> list[str]:
        """Names that a table's header is likely to hold."""
        if self.predicting:
            return [*self.inputs, *(name.rpartition("[")[0] for name in self.inputs if "[" in name)]
        given = self.settings
        others = (given.client_column, given.group_column, given.time_column, *given.date_columns)
        return [*self.labels, *filter(None, others)]

    @property
    def labels(self) -> list[str]:
        """The names that the label's column may have."""
        given = self.settings.label_column
        return [given, *given.split(",")] if given else list(LABEL_NAMES)


@dataclasses.dataclass(frozen=True)
class Examples:
    """Arrays under the names that a .npz has. One that is not read is None."""

    where: str  # their name in messages
    arrays: Mapping[str, np.ndarray | None]
    decoded: bool = False  # from image files, whose folders are classes
    uses: tuple[str, ...] = ()  # those of a table's flags that were read
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()  # of the images


class Pair(NamedTuple):
    """A training set and a test set, each in any form."""

    train: object
    test: object


@dataclasses.dataclass(frozen=True)
class Files:
    """Files of one kind, each with the names of its folders and its stem."""

    where: str
    kind: str  # tables, images or LEAF
    names: Mapping[Path, tuple[str, ...]]
    notes: tuple[str, ...] = ()
    is_test: bool = False  # of a folder that has a training set too

    @property
    def shared_folders(self) -> int:
        """How many folders, from the top, hold all of the files, as an unpacked archive's does."""
        levels = zip(*(names[:-1] for names in self.names.values()), strict=False)
        return len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))


def require_room(
    where: object, size: float, *, arrays: bool = False, remedy: str = "Keep fewer rows."
) -> None:
    """Refuses data of `size` unpacked bytes that this machine could not read.

    Text takes about 8 times its size on its way to floats, and arrays twice theirs.
    """
    if size > MOST_TEXT and not arrays:
        limit = machine.format_bytes(MOST_TEXT)
        raise UserError(f"{where} unpacks to over {limit}, which is the limit. {remedy}", "limit")
    machine.require_memory((2 if arrays else 8) * size, f"Reading {where}", remedy)


def require_few_cells(where: object, cells: int) -> None:
    if cells > MOST_CELLS:
        text = f"{where} has {cells:,} cells, and the limit is {MOST_CELLS:,}. Keep fewer."
        raise UserError(text, "limit")
