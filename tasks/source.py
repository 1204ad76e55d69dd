"""A data set as it was read, before labels are encoded, inputs scaled or clients assigned."""

import dataclasses
import functools
import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tasks.settings import ReadSettings
from tff_wide.errors import UserError

DEFAULT_CLIENTS = 10
LABEL_NAMES = ("label", "target", "class", "y")
CLIENT_NAMES = ("client", "client_id")
MOST_CLIENTS, MOST_CLASSES, MOST_CELLS = 100_000, 10_000, 10**9
MOST_OBVIOUS_CLASSES = 20  # more different whole numbers than this may be quantities
EXAMPLE_ARRAYS = ("x_train", "y_train", "x_test", "y_test", "client_train", "client_test")
ARRAY_NAMES = (*EXAMPLE_ARRAYS, "group_train", "group_test")

Label = bool | int | float | str


class Numbered(NamedTuple):
    """Values as numbers from 0, and the name of each number."""

    numbers: np.ndarray
    names: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Column:
    """An input column, of numbers, of categories or of dates."""

    name: str
    levels: tuple[str, ...] | None = None  # the categories; None for numbers
    markers: tuple[str, ...] = ()  # what `--missing_values` adds for this column
    date_order: str | None = None  # for dates: day_first, month_first or open

    @property
    def is_numeric(self) -> bool:
        return self.levels is None and not self.date_order


@dataclasses.dataclass(frozen=True)
class Schema:
    """All that is needed to read more rows as a table's own were read."""

    columns: tuple[Column, ...]
    decimal: str | None = None  # the mark, if a flag or the table's numbers showed one
    separator: str = ","  # a table with the same one is taken to have the same mark
    encoding: str | None = None
    column_names: tuple[str, ...] = ()

    @property
    def dates(self) -> list[int]:
        """The positions of the columns of dates."""
        return [i for i, column in enumerate(self.columns) if column.date_order]

    @property
    def levels(self) -> dict[int, tuple[str, ...]]:
        """The levels of each column of categories, by its position."""
        return {i: c.levels for i, c in enumerate(self.columns) if c.levels is not None}


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shape of one example as the user gave it, and as the model gets it."""

    given: tuple[int, ...]
    shape: tuple[int, ...]
    channels_first: bool = False
    decoded: bool = False  # from image files
    resized: bool = False  # by `--image_size`

    @classmethod
    def of(cls, given: tuple[int, ...], settings: ReadSettings, decoded: bool = False) -> "Layout":
        """The layout that `--input_shape` and `--sequences` give examples of shape `given`."""
        wanted = tuple(map(int, settings.input_shape))
        origin = (decoded, decoded and settings.image_size is not None)
        usual = cls(given, *_for_keras(given, settings.sequences), *origin)
        if wanted in ((), usual.shape):
            return usual
        if math.prod(wanted) != math.prod(given):
            raise UserError(
                f"--input_shape={','.join(settings.input_shape)} holds {math.prod(wanted):,} "
                f"values, but an example of {settings.dataset} has {math.prod(given):,}."
            )
        return cls(given, *_for_keras(wanted, settings.sequences), *origin)

    def arrange(self, x: np.ndarray) -> np.ndarray:
        """[examples, *given] as [examples, *shape]."""
        if self.channels_first:
            height, width, channels = self.shape
            return np.moveaxis(x.reshape(len(x), channels, height, width), 1, 3)
        return x.reshape(len(x), *self.shape)


def _for_keras(shape: tuple[int, ...], sequences: bool) -> tuple[tuple[int, ...], bool]:
    if len(shape) == 3 and shape[0] in (1, 3) and shape[2] > 4:  # channels first, as in PyTorch
        return (*shape[1:], shape[0]), True
    if not shape or (len(shape) == 2 and not sequences):
        return (*shape, 1), False
    return shape, False


class Public(NamedTuple):
    """The rows of `--public_dataset`, as a `Source` with this `schema` would hold them."""

    x: np.ndarray
    schema: Schema | None
    targets: np.ndarray | None  # [rows, outputs], if it has labels that are numbers


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """Examples in the order in which they were read. It can be pickled with all that it caches.

    Inputs are numbers, of shape [examples, ...]. In a table, a missing cell is NaN, a category
    is its position among the column's levels, and a date is its seconds since 1970. Labels and
    ids are numbers or text.
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray | None = None
    y_test: np.ndarray | None = None
    client_train: np.ndarray | None = None
    client_test: np.ndarray | None = None
    classification: bool = False  # known to hold classes, however many
    schema: Schema | None = None  # the columns, if the source is a table
    layout: Layout | None = None  # how the user's examples were rearranged, if they were
    given_labels: Mapping[str, Label] = dataclasses.field(default_factory=dict)  # by class name
    group_train: np.ndarray | None = None  # ids, as those of clients
    group_test: np.ndarray | None = None
    time_train: np.ndarray | None = None  # numbers, of which only the order matters
    time_test: np.ndarray | None = None
    # Masks of the rows as they were read, where those with no label were left out.
    labelled_train: np.ndarray | None = None
    labelled_test: np.ndarray | None = None
    # The `row_numbers` that a stored run held out, under `test` and `validation`, to use again.
    held_out: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    copies: np.ndarray | None = None  # a number that equal training rows share, if they matter
    public: Public | None = None
    notes: tuple[str, ...] = ()  # for the summary, on how the data was taken

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, np.ndarray], classification: bool = False) -> "Source":
        """From arrays under the names in `ARRAY_NAMES`, of which the first two must be there."""
        known: dict[str, Any] = {name: arrays.get(name) for name in ARRAY_NAMES[2:]}
        return cls(arrays["x_train"], arrays["y_train"], **known, classification=classification)

    def arranged(self, layout: Layout, test_layout: Layout | None = None) -> "Source":
        """This source with its inputs as the model gets them."""
        x_test = None if self.x_test is None else (test_layout or layout).arrange(self.x_test)
        x_train = layout.arrange(self.x_train)
        return dataclasses.replace(self, x_train=x_train, x_test=x_test, layout=layout)

    @functools.cached_property
    def clients(self) -> Numbered | None:
        """The client of each row of `x_train`, if the data has ids."""
        return None if self.client_train is None else number(self.client_train)

    @functools.cached_property
    def groups(self) -> np.ndarray | None:
        """A number for the group of each training row, and then of each test row that has one."""
        parts = [number(ids) for ids in (self.group_train, self.group_test) if ids is not None]
        if not parts:
            return self.copies
        return number(
            np.concatenate([np.array(names)[numbers] for numbers, names in parts])
        ).numbers

    @functools.cached_property
    def times(self) -> np.ndarray | None:
        """As `groups`, the rank of each row's time. All rows of a group have its first."""
        if self.time_train is None:
            return None
        parts = [part for part in (self.time_train, self.time_test) if part is not None]
        ranks = np.unique(np.concatenate(parts), return_inverse=True)[1]
        if self.groups is not None:
            groups = self.groups[: len(ranks)]
            first = np.full(groups.max() + 1, len(ranks))
            np.minimum.at(first, groups, ranks[: len(groups)])
            ranks[: len(groups)] = first[groups]
        return ranks

    @functools.cached_property
    def groups_are_clients(self) -> bool:
        """Whether holding a group out holds a whole client out."""
        if self.group_train is None or self.groups is None or self.clients is None:
            return False
        clients = self.clients.numbers
        pairs = self.groups[: len(clients)] * len(self.clients.names) + clients
        return len(np.unique(pairs)) == len(self.clients.names)

    @property
    def rows(self) -> int:
        """The count of the rows that were read, with those of a test set and those left out."""
        parts = ((self.x_train, self.labelled_train), (self.x_test, self.labelled_test))
        return sum(len(x if mask is None else mask) for x, mask in parts if x is not None)

    def row_numbers(self, rows: np.ndarray) -> np.ndarray:
        """Where some training rows, or some rows of the test set, stood in it as it was read."""
        tested = (rows >= len(self.x_train)).any()
        mask = self.labelled_test if tested else self.labelled_train
        positions = rows - len(self.x_train) if tested else rows
        return positions if mask is None else np.flatnonzero(mask)[positions]

    @property
    def default_clients(self) -> int:
        return DEFAULT_CLIENTS if self.clients is None else len(self.clients.names)

    @functools.cached_property
    def needs_encoding(self) -> bool:
        """Whether this is a table with categories, dates or missing cells."""
        if self.schema is None:
            return False
        inputs = [x for x in (self.x_train, self.x_test) if x is not None]
        return bool(self.schema.levels or self.schema.dates) or any(
            np.isnan(x).any() for x in inputs
        )

    def digest(self) -> str:
        """A SHA-256 of the values, whatever the file's format, separators or column names."""
        return self._digest

    @functools.cached_property
    def _digest(self) -> str:
        arrays = [getattr(self, name) for name in EXAMPLE_ARRAYS]
        for name in ("groups", "times"):
            if (numbers := getattr(self, name)) is not None:
                arrays += [np.array([name]), numbers.astype(np.int64)]
        if public := self.public:
            levels = json.dumps(public.schema.levels if public.schema else None)
            arrays += [np.array([levels]), public.x, public.targets]
        return self.hash_of(arrays)

    def hash_of(self, arrays: Iterable[np.ndarray | None]) -> str:
        """A SHA-256 of parts of this source, and of the levels that its categories stand for."""
        digest = hashlib.sha256()
        for array in arrays:
            if array is not None:
                digest.update(f"{array.dtype.str}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).data)
        if self.schema and self.schema.levels:
            digest.update(json.dumps(self.schema.levels).encode())
        if self.schema and self.schema.dates:
            digest.update(json.dumps(self.schema.dates).encode())
        return digest.hexdigest()


def natural(text: str) -> list[int | str]:
    """A key by which texts sort as people sort them: c2 before c10."""
    pieces = re.split(r"([0-9]+)", text)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)]


def number(ids: np.ndarray) -> Numbered:
    """Numbers a vector's distinct values. Text is in its `natural` order."""
    distinct, values = np.unique(ids, return_inverse=True)
    if ids.dtype.kind != "U":
        return Numbered(values, tuple(str(int(v) if v == int(v) else v) for v in distinct))
    order = sorted(range(len(distinct)), key=lambda index: natural(distinct[index]))
    return Numbered(np.argsort(order)[values], tuple(distinct[order].tolist()))
