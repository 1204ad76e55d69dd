"""Fills a table's missing cells and one-hot encodes its categories, as its training rows say."""

import dataclasses

import numpy as np
import pandas as pd

from tasks.schema import Schema


@dataclasses.dataclass(frozen=True)
class Features:
    """How each column becomes inputs, in the table's order.

    A column of numbers gives one input, and one of categories an input for each level. If a
    training row lacks the cell, one more input follows, which is 1 where it is missing.
    """

    schema: Schema  # with the levels that training rows have
    fills: tuple[float, ...]  # each column's median, which only a column of numbers uses
    indicators: tuple[bool, ...]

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
        return cls(fitted, tuple(fills.tolist()), tuple((counts < len(x)).tolist()))

    @property
    def binary(self) -> np.ndarray:
        """A mask of the inputs that stand for a level or for a missing cell."""
        mask = []
        for column, indicator in zip(self.schema.columns, self.indicators, strict=True):
            mask += [False] if column.levels is None else [True] * len(column.levels)
            mask += [True] if indicator else []
        return np.array(mask)

    def apply(self, x: np.ndarray, schema: Schema) -> np.ndarray:
        """[examples, inputs] from rows whose categories are positions among `schema`'s levels.

        A level that no training row had gives 0 in all the inputs of its column.
        """
        missing = np.isnan(x)
        if not (schema.levels or any(self.indicators) or missing.any()):
            return x
        parts = []
        for i, column in enumerate(self.schema.columns):
            if column.levels is None:
                parts.append(np.where(missing[:, i], self.fills[i], x[:, i]))
            else:
                codes = np.where(missing[:, i], -1, x[:, i]).astype(np.int64)
                values = pd.Categorical.from_codes(codes, schema.columns[i].levels)
                parts.append(pd.get_dummies(values.set_categories(column.levels)).to_numpy(bool))
            if self.indicators[i]:
                parts.append(missing[:, i])
        return np.column_stack(parts).astype(np.float64, copy=False)
