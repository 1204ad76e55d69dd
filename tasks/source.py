"""A data set as it was read, before labels are encoded, inputs scaled or clients assigned."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tasks.layout import Layout
from tasks.schema import Schema

DEFAULT_CLIENTS = 10
MOST_OBVIOUS_CLASSES = 20  # more different whole numbers than this may be quantities
ARRAY_NAMES = ("x_train", "y_train", "x_test", "y_test", "client_train", "client_test")

Label = bool | int | float | str


class Numbered(NamedTuple):
    """Values as numbers from 0, and the name of each number."""

    numbers: np.ndarray
    names: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """Examples in the order in which they were read. It can be pickled with all that it caches.

    Inputs are numbers, of shape [examples, ...]. In a table, a missing cell is NaN and a category
    is its position among the column's levels. Labels and client ids are numbers or text.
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
    own_labels: Mapping[str, Label] = dataclasses.field(default_factory=dict)  # by class name
    warnings: tuple[str, ...] = ()
    # What `data_warnings` found in the whole data, so that a study's runs need not look again.
    findings: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, np.ndarray], classification: bool = False) -> "Source":
        """From arrays under the names in `ARRAY_NAMES`, of which the first two must be there."""
        x_train, y_train = arrays["x_train"], arrays["y_train"]
        x_test, y_test, client_train, client_test = map(arrays.get, ARRAY_NAMES[2:])
        return cls(x_train, y_train, x_test, y_test, client_train, client_test, classification)

    def arranged(self, layout: Layout, test_layout: Layout | None = None) -> "Source":
        """This source with its inputs as the model gets them."""
        x_test = None if self.x_test is None else (test_layout or layout).arrange(self.x_test)
        x_train = layout.arrange(self.x_train)
        return dataclasses.replace(self, x_train=x_train, x_test=x_test, layout=layout)

    def warned(self, *warnings: str) -> "Source":
        return dataclasses.replace(self, warnings=(*self.warnings, *warnings))

    @functools.cached_property
    def clients(self) -> Numbered | None:
        """The client of each row of `x_train`, if the data has ids."""
        return None if self.client_train is None else number(self.client_train)

    @property
    def default_clients(self) -> int:
        return DEFAULT_CLIENTS if self.clients is None else len(self.clients.names)

    @functools.cached_property
    def needs_encoding(self) -> bool:
        """Whether this is a table with categories or missing cells."""
        if self.schema is None:
            return False
        inputs = [x for x in (self.x_train, self.x_test) if x is not None]
        return bool(self.schema.levels) or any(np.isnan(x).any() for x in inputs)

    @functools.cached_property
    def fingerprints(self) -> np.ndarray:
        """For each training and then test row, a number that only equal rows share."""
        inputs = [x for x in (self.x_train, self.x_test) if x is not None]
        labels = np.concatenate([y for y in (self.y_train, self.y_test) if y is not None])
        common = np.result_type(*inputs)
        rows = (row for x in inputs for row in x.astype(common, copy=False))
        pairs = zip(rows, labels.reshape(len(labels), -1), strict=True)
        return np.fromiter((hash((x.tobytes(), y.tobytes())) for x, y in pairs), np.int64)

    def digest(self) -> str:
        """A SHA-256 of the values, whatever the file's format, separators or column names."""
        return self._digest

    @functools.cached_property
    def _digest(self) -> str:
        return self.hash_of(getattr(self, name) for name in ARRAY_NAMES)

    def hash_of(self, arrays: Iterable[np.ndarray | None]) -> str:
        """A SHA-256 of parts of this source, and of the levels that its categories stand for."""
        digest = hashlib.sha256()
        for array in arrays:
            if array is not None:
                digest.update(f"{array.dtype.str}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).data)
        if self.schema and self.schema.levels:
            digest.update(json.dumps(self.schema.levels).encode())
        return digest.hexdigest()


def number(ids: np.ndarray) -> Numbered:
    """Numbers a vector's distinct values. Text sorts as people do: c2 before c10."""
    distinct, values = np.unique(ids, return_inverse=True)
    if ids.dtype.kind != "U":
        return Numbered(values, tuple(str(int(v) if v == int(v) else v) for v in distinct))

    def natural(index: int) -> list[int | str]:
        pieces = re.split(r"([0-9]+)", distinct[index])
        return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)]

    order = sorted(range(len(distinct)), key=natural)
    return Numbered(np.argsort(order)[values], tuple(distinct[order].tolist()))
