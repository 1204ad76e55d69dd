"""Fills a table's missing cells and encodes its categories and dates, as its training rows say."""

import dataclasses

import numpy as np
import pandas as pd

from tasks.schema import Schema

_DAY = 86_400
_YEAR = 365.2425 * _DAY


@dataclasses.dataclass(frozen=True)
class Features:
    """How each column becomes inputs, in the table's order.

    A column of numbers gives one input, and one of categories an input for each level. One of
    dates gives the years since 2000, and a sine and a cosine for each cycle in which it varies. If
    a training row lacks the cell, one more input follows, which is 1 where it is missing.
    """

    schema: Schema  # with the levels that training rows have
    fills: tuple[float, ...]  # each column's median, which only a column of numbers uses
    indicators: tuple[bool, ...]
    cycles: tuple[str, ...] = ()  # of each column of dates, as in "day week year"

    @classmethod
    def fit(cls, schema: Schema, x: np.ndarray) -> "Features":
        """From the training rows [examples, columns], as `Source` holds them."""
        frame, columns = pd.DataFrame(x, copy=False), list(schema.columns)
        for position, levels in schema.levels.items():
            seen = tuple(levels[int(code)] for code in sorted(frame[position].dropna().unique()))
            columns[position] = dataclasses.replace(columns[position], levels=seen)
        counts = frame.count()
        fills = frame.loc[:, counts > 0].median().reindex(frame.columns, fill_value=0.0)
        fitted = dataclasses.replace(schema, columns=tuple(columns))
        cycles = tuple(_varying(frame[position].dropna().to_numpy()) for position in schema.dates)
        return cls(fitted, tuple(fills.tolist()), tuple((counts < len(x)).tolist()), cycles)

    @property
    def binary(self) -> np.ndarray:
        """A mask of the inputs that stand for a level or for a missing cell."""
        mask, cycles = [], iter(self.cycles)
        for column, indicator in zip(self.schema.columns, self.indicators, strict=True):
            mask += [False] if column.levels is None else [True] * len(column.levels)
            mask += [False, False] * len(next(cycles).split()) if column.date_order else []
            mask += [True] if indicator else []
        return np.array(mask)

    def apply(self, x: np.ndarray, schema: Schema) -> np.ndarray:
        """[examples, inputs] from rows whose categories are positions among `schema`'s levels.

        A level that no training row had gives 0 in all the inputs of its column.
        """
        missing = np.isnan(x)
        if not (schema.levels or self.cycles or any(self.indicators) or missing.any()):
            return x
        parts, cycles = [], iter(self.cycles)
        for i, column in enumerate(self.schema.columns):
            if column.levels is None:
                filled = np.where(missing[:, i], self.fills[i], x[:, i])
                parts.append(_of_dates(filled, next(cycles)) if column.date_order else filled)
            else:
                codes = np.where(missing[:, i], -1, x[:, i]).astype(np.int64)
                values = pd.Categorical.from_codes(codes, schema.columns[i].levels)
                parts.append(pd.get_dummies(values.set_categories(column.levels)).to_numpy(bool))
            if self.indicators[i]:
                parts.append(missing[:, i])
        return np.column_stack(parts).astype(np.float64, copy=False)


def _varying(seconds: np.ndarray) -> str:
    times = pd.to_datetime(seconds, unit="s")
    places = {
        "day": seconds % _DAY,
        "week": times.dayofweek,
        "year": times.month * 31 + times.day,
    }
    return " ".join(cycle for cycle, place in places.items() if len(np.unique(place)) > 1)


def _of_dates(seconds: np.ndarray, cycles: str) -> np.ndarray:
    """Each cycle begins at midnight: of every day, of Monday, and of 1 January."""
    times, of_day = pd.to_datetime(seconds // _DAY, unit="D"), seconds % _DAY / _DAY
    turns = {
        "day": of_day,
        "week": (times.dayofweek + of_day) / 7,
        "year": (times.dayofyear - 1 + of_day) / (365 + times.is_leap_year),
    }
    angles = [2 * np.pi * np.asarray(turns[cycle]) for cycle in cycles.split()]
    waves = [wave for angle in angles for wave in (np.sin(angle), np.cos(angle))]
    return np.column_stack([seconds / _YEAR - 30, *waves])
