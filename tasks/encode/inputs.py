"""Turns raw values into a model's inputs, by statistics of the training rows alone."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from tasks.settings import FEWEST_ROWS
from tasks.source import Column, Schema
from tff_wide import authors
from tff_wide.errors import UserError
from tff_wide.storage.files import Json

FIXED_SCALINGS = ("none", "pixels", "unit_norm")  # which take no statistics of the rows
_VALUES_PER_BLOCK = 200_000
_ROWS_PER_SUM = 256  # keeps the float64 copy small
_WILD = 10  # times the distance from the median within which nine tenths of the other cells lie
_LEAST_BOUND = 6  # deviations
DAY = 86_400
YEAR = 365.2425 * DAY


@dataclasses.dataclass(frozen=True)
class Features:
    """How each column becomes inputs, in the table's order.

    A column of numbers gives one input, and one of categories an input for each level. One of
    dates gives the years since 2000, and a sine and a cosine for each cycle in which it varies. If
    a training row lacks the cell, one more input follows, which is 1 where it is missing. Last come
    the `blanks`, which are always 0.
    """

    schema: Schema  # with the levels that enough training rows have
    fills: tuple[float, ...]  # each column's median, which only a column of numbers uses
    indicators: tuple[bool, ...]
    cycles: tuple[str, ...] = ()  # of each column of dates, as in "day week year"
    blanks: int = 0

    @classmethod
    def fit(
        cls, schema: Schema, x: np.ndarray, fewest: int = 1, groups: np.ndarray | None = None
    ) -> "Features":
        """From the training rows [examples, columns], as `Source` holds them.

        A level or a median needs `fewest` rows, of which those of one of the `groups` count as one.
        """
        known, columns = [cells[~np.isnan(cells)] for cells in x.T], list(schema.columns)
        for position, levels in schema.levels.items():
            codes = known[position].astype(np.int64)
            if groups is not None:
                owners = groups[~np.isnan(x[:, position])]
                codes = np.unique(owners * len(levels) + codes) % max(len(levels), 1)
            common = tuple(levels[code] for code in np.flatnonzero(np.bincount(codes) >= fewest))
            columns[position] = dataclasses.replace(columns[position], levels=common)
        return cls(
            dataclasses.replace(schema, columns=tuple(columns)),
            fills=tuple(float(np.median(c)) if len(c) >= fewest else 0.0 for c in known),
            indicators=tuple(len(cells) < len(x) for cells in known),
            cycles=tuple(_varying(known[position]) for position in schema.dates),
        )

    @classmethod
    def from_json(cls, stored: Json) -> "Features":
        columns = tuple(Column(**with_tuples(column)) for column in stored["schema"]["columns"])
        schema = Schema(**with_tuples(stored["schema"]) | {"columns": columns})
        return cls(**with_tuples(stored) | {"schema": schema})

    def as_wide_as(self, wider: "Features") -> "Features":
        """With as many inputs as the features of more rows have."""
        return dataclasses.replace(self, blanks=len(wider.binary) - len(self.binary))

    @property
    def binary(self) -> np.ndarray:
        """A mask of the inputs that stand for a level or for a missing cell, or are blank."""
        return np.array([bit for mask in self._masks() for bit in mask] + [True] * self.blanks)

    @property
    def spans(self) -> list[range]:
        """The inputs of each column."""
        ends = itertools.pairwise(np.cumsum([0, *map(len, self._masks())]).tolist())
        return [range(*span) for span in ends]

    @property
    def categories(self) -> list[range]:
        """Those of each column of categories."""
        spans = self.spans
        return [spans[position] for position in self.schema.levels]

    def _masks(self) -> Iterator[list[bool]]:
        """Each column's part of `binary`."""
        cycles = iter(self.cycles)
        for column, indicator in zip(self.schema.columns, self.indicators, strict=True):
            mask = [False] if column.levels is None else [True] * len(column.levels)
            mask += [False, False] * len(next(cycles).split()) if column.date_order else []
            yield mask + [True] * indicator

    def apply(self, x: np.ndarray, schema: Schema) -> np.ndarray:
        """[examples, inputs] from rows whose categories are positions among `schema`'s levels.

        A level that too few training rows had gives 0 in all the inputs of its column.
        """
        missing = np.isnan(x)
        widens = schema.levels or self.cycles or any(self.indicators) or self.blanks
        if not (widens or missing.any()):
            return x
        parts, cycles, levels = [], iter(self.cycles), schema.levels
        for i, column in enumerate(self.schema.columns):
            if column.levels is None:
                filled = np.where(missing[:, i], self.fills[i], x[:, i])
                parts.append(_of_dates(filled, next(cycles)) if column.date_order else filled)
            else:
                ours = {level: code for code, level in enumerate(column.levels)}
                codes = np.array([*(ours.get(level, -1) for level in levels[i]), -1])
                cells = codes[np.where(missing[:, i], -1, x[:, i]).astype(int)]
                parts.append(cells[:, np.newaxis] == np.arange(len(ours)))
            if self.indicators[i]:
                parts.append(missing[:, i])
        parts.append(np.zeros((len(x), self.blanks)))
        return np.column_stack(parts).astype(np.float64, copy=False)


def with_tuples(stored: Json) -> Json:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}


def _varying(seconds: np.ndarray) -> str:
    times = pd.to_datetime(seconds, unit="s")
    places = {
        "day": seconds % DAY,
        "week": times.dayofweek,
        "year": times.month * 31 + times.day,
    }
    return " ".join(cycle for cycle, place in places.items() if len(np.unique(place)) > 1)


def _of_dates(seconds: np.ndarray, cycles: str) -> np.ndarray:
    """Each cycle begins at midnight: of every day, of Monday, and of 1 January."""
    times, of_day = pd.to_datetime(seconds // DAY, unit="D"), seconds % DAY / DAY
    turns = {
        "day": of_day,
        "week": (times.dayofweek + of_day) / 7,
        "year": (times.dayofyear - 1 + of_day) / (365 + times.is_leap_year),
    }
    angles = [2 * np.pi * np.asarray(turns[cycle]) for cycle in cycles.split()]
    waves = [wave for angle in angles for wave in (np.sin(angle), np.cos(angle))]
    return np.column_stack([seconds / YEAR - 30, *waves])


@dataclasses.dataclass(frozen=True, eq=False)
class Scaling:
    """(x − shift) / spread, per channel for images and per column for tables."""

    shift: np.ndarray
    spread: np.ndarray
    unit_norm: bool = False  # then each example is divided by its 2-norm
    bound: np.ndarray | None = None  # on the size of each column's result

    @classmethod
    def fit(cls, scheme: str | None, x: np.ndarray) -> "Scaling":
        """The scaling that a value of `--input_scaling` gives the training examples `x`."""
        if scheme == "robust":
            columns = x.reshape(-1, x.shape[-1]).T
            shift, spread, bound = np.array([_robust(cells.astype(float)) for cells in columns]).T
            return cls(shift, spread, bound=bound)
        return cls(*_statistics(scheme, x), unit_norm=scheme == "unit_norm")

    @classmethod
    def from_json(cls, stored: Json) -> "Scaling":
        shift, spread = (np.array(stored[name], float) for name in ("shift", "spread"))
        bound = stored.get("bound")
        return cls(shift, spread, stored["unit_norm"], bound and np.array(bound, float))

    @classmethod
    def of_authors(cls, x: np.ndarray) -> "Scaling":
        """The authors' constants, for grey or colour images like `x`."""
        if not (x.ndim == 4 and x.shape[3] in authors.MEANS and x.min() >= 0 and 1 < x.max() < 256):
            raise UserError(
                "--protocol=authors needs grey or colour images with pixels from 0 to 255."
            )
        return cls(255 * authors.MEANS[x.shape[3]], 255 * authors.DEVIATIONS[x.shape[3]])

    def apply(self, x: np.ndarray, dtype: str) -> np.ndarray:
        """`x`, of shape [examples, ...], scaled and in the precision `dtype`."""
        result = np.empty(x.shape, dtype)
        size = int(np.prod(x.shape[1:]))
        shifts, spreads = (np.tile(v, size // v.size) for v in (self.shift, self.spread))
        # In float64, so that a column with a large offset keeps its digits; in blocks, for memory.
        step = max(1, _VALUES_PER_BLOCK // size)
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            block = (x[rows].reshape(-1, size) - shifts) / spreads
            if self.bound is not None:
                bounds = np.tile(self.bound, size // self.bound.size)
                np.clip(block, -bounds, bounds, out=block)
            if self.unit_norm:
                block /= _nonzero(np.linalg.norm(block, axis=1, keepdims=True))
            result[rows] = block.reshape(-1, *x.shape[1:])
        return result

    def sparing(self, columns: np.ndarray) -> "Scaling":
        """This scaling, but with no shift or spread in the columns that a mask marks."""
        shift, spread = np.where(columns, 0.0, self.shift), np.where(columns, 1.0, self.spread)
        return dataclasses.replace(self, shift=shift, spread=spread)


def _robust(cells: np.ndarray) -> tuple[float, float, float]:
    """The mean and the deviation of the cells that are not wild, and a bound that spares those.

    Cells that equal the median have no say in what is wild, as they may be nearly all.
    """
    distances = np.abs(cells - np.median(cells))
    apart = distances[distances > 0]
    is_one_row_or_two = len(apart) < min(FEWEST_ROWS, len(cells) / 10)
    reach = 0 if is_one_row_or_two or not len(apart) else np.quantile(apart, 0.9, method="lower")
    tame = cells[distances <= _WILD * reach]
    if not np.ptp(tame):
        return tame[0], 1, _LEAST_BOUND
    mean, deviation = tame.mean(), tame.std()
    doublings = np.ceil(np.log2(np.abs(tame - mean).max() / deviation / _LEAST_BOUND))
    return mean, deviation, _LEAST_BOUND * 2 ** max(doublings, 0)


def _statistics(scheme: str | None, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = x.reshape(len(x), -1)

    def by_channel(per_position: np.ndarray) -> np.ndarray:
        return per_position.reshape(-1, x.shape[-1]).astype(np.float64)

    if scheme not in ("standardize", "unit_interval"):
        return np.zeros(1), np.array([255.0 if scheme == "pixels" else 1.0])
    low, high = by_channel(rows.min(axis=0)).min(axis=0), by_channel(rows.max(axis=0)).max(axis=0)
    if scheme == "unit_interval":
        return low, _nonzero(high - low)
    mean = by_channel(rows.mean(axis=0, dtype=np.float64)).mean(axis=0)
    means = np.tile(mean, rows.shape[1] // len(mean))
    squares = np.zeros(rows.shape[1])
    for start in range(0, len(rows), _ROWS_PER_SUM):
        centred = rows[start : start + _ROWS_PER_SUM] - means
        squares += np.einsum("ij,ij->j", centred, centred)
    deviation = np.sqrt(by_channel(squares).mean(axis=0) / len(rows))
    return mean, np.where(high > low, deviation, 1.0)


def _nonzero(divisor: np.ndarray) -> np.ndarray:
    return np.where(divisor > 0, divisor, 1.0)
