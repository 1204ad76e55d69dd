"""Decides which of a table's columns are no inputs, and asks about those that may not be."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from tasks.checks import likeness, numbering, repeats, stand_ins
from tasks.checks.asking import question
from tasks.checks.likeness import Likeness, neighbours
from tasks.settings import FEWEST_ROWS, ReadSettings
from tasks.source import Column
from tasks.wording import listed
from tff_wide.notices import Notice

NUMBERS_ROWS = "it numbers the rows"
_SAMPLE_CELLS, _SAMPLE_ROWS = 2_000_000, (2000, 20_000)
_FEW_CELLS = 10  # a column with fewer, in ten times as many rows, has almost no values
_COARSE = 20  # different values
# Likenesses, from 0 for any two rows to 1 for equal ones.
_GIVES_CLASS, _GIVES_NUMBER = 0.95, 0.995
_SHARED, _FIXED = 0.3, 0.8


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """A table's labelled rows.

    Attributes:
        x: [rows, columns], as a `Source` holds them.
        y: [rows] or [rows, targets].
        classes: Whether the labels are classes.
        clients: A number for each row, which is 0 if the table has no clients.
    """

    x: np.ndarray
    columns: tuple[Column, ...]
    y: np.ndarray
    classes: bool
    clients: np.ndarray
    settings: ReadSettings

    def without(self, names: Mapping[str, str]) -> "Inputs":
        kept = [i for i, column in enumerate(self.columns) if column.name not in names]
        columns = tuple(self.columns[i] for i in kept)
        return dataclasses.replace(self, x=self.x[:, kept], columns=columns) if names else self

    def left_out(self) -> dict[str, str]:
        """The columns that can be no inputs, with the reason for each. Some column stays."""
        causes = {}
        for column, values in self._open():
            known = np.count_nonzero(~np.isnan(values))
            if known < min(_FEW_CELLS, len(values) / _FEW_CELLS):
                causes[column.name] = "almost no values"
            elif column.is_numeric and self._numbers_rows(column, values):
                causes[column.name] = NUMBERS_ROWS
        return causes if len(causes) < len(self.columns) else {}

    def questions(self, ignored: Mapping[str, np.ndarray]) -> Iterator[Notice]:
        """`ignored` has the columns of `--ignore_columns`, with a number for each cell."""
        asked = set()
        for column, values in self._open():
            if len(self.columns) > 1 and self._sample.gives_away(column, values[self._rows]):
                asked.add(column.name)
                yield _about_giveaway(column.name)
            elif column.is_numeric and self._may_be_time(values):
                asked.add(column.name)
                yield _about_time(column.name, values)
            elif column.is_numeric:
                fewest = max(FEWEST_ROWS, len(self._rows) // 100)
                if codes := stand_ins.among(values[self._rows], fewest):
                    yield _about_stand_ins(column.name, codes, values)
        if self._is_split_at_random:
            yield from self._sample.about_ids({k: v[self._rows] for k, v in ignored.items()}, asked)

    def about_series(self, counters: Collection[str]) -> Iterator[Notice]:
        """Asks if a column that numbers the rows is the time, where each row is like the next."""
        for column, values in self._open() if self._is_split_at_random else ():
            if column.name in counters and min(self._sample.drift(column)) > _FIXED:
                yield _about_time(column.name, values)
                return

    @property
    def _is_split_at_random(self) -> bool:
        return not (self.settings.group_column or self.settings.time_column)

    def _open(self) -> Iterator[tuple[Column, np.ndarray]]:
        """The columns of which no flag says that they are inputs, with their values."""
        for column, values in zip(self.columns, self.x.T, strict=True):
            if not (column.date_order or self.settings.keeps(column.name)):
                yield column, np.ascontiguousarray(values)

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        """Enough rows to measure on, and none that copies another."""
        rows = np.arange(len(self.x))
        if (numbers := repeats.copies(self.x, self.y)) is not None:
            rows = np.unique(numbers, return_index=True)[1]
        most = int(np.clip(_SAMPLE_CELLS // len(self.columns), *_SAMPLE_ROWS))
        return np.sort(np.random.default_rng(0).permutation(rows)[:most])

    @functools.cached_property
    def _sample(self) -> "_Sample":
        return _Sample(self, self._rows)

    def _numbers_rows(self, column: Column, values: np.ndarray) -> bool:
        """Whether it counts all rows, or each client's from the start with nothing drifting."""
        values, clients = values[: _SAMPLE_ROWS[1]], self.clients[: _SAMPLE_ROWS[1]]
        if numbering.is_calendar(values) or numbering.spells_dates(values):
            return False
        if numbering.counts_rows(values, np.zeros_like(clients)):
            return True
        starts_anew = values.min() in (0, 1) and values.max() > _COARSE
        if not (starts_anew and numbering.counts_rows(values, clients)):
            return False
        return self._sample.drift(column)[0] < _SHARED

    def _may_be_time(self, values: np.ndarray) -> bool:
        if self.settings.time_column:
            return False
        values, clients = values[: _SAMPLE_ROWS[1]], self.clients[: _SAMPLE_ROWS[1]]
        if numbering.spells_dates(values):
            return True
        if numbering.is_calendar(values) and numbering.is_in_order(values):
            return True
        is_index = numbering.always_rises(values) or numbering.counts_rows(values, clients)
        return is_index and len(self.columns) > 1


class _Sample:
    """How alike some rows of a table are in their labels and their inputs."""

    def __init__(self, table: Inputs, rows: np.ndarray) -> None:
        self._table, self._x, self._clients = table, table.x[rows], table.clients[rows]
        self._y, self._everyone = table.y[rows].reshape(len(rows), -1), np.zeros(len(rows))
        unordered = np.array([column.levels is not None for column in table.columns])
        self._inputs = Likeness(self._x, unordered, self._clients)
        self._labels = Likeness(self._y, np.array(table.classes), self._clients)
        self._all_labels = Likeness(self._y, np.array(table.classes), self._everyone)

    def gives_away(self, column: Column, values: np.ndarray) -> bool:
        """Whether the label follows from a column, or the column from the size of the label."""
        pairs, tie = neighbours(places := likeness.ranks(values), self._everyone)
        is_coarse = np.count_nonzero(~tie) < _COARSE
        if column.levels is not None and not is_coarse:
            return False  # so many categories with a label each are ids
        pairs = pairs.where(tie) if is_coarse else pairs
        least = _GIVES_CLASS if self._table.classes else _GIVES_NUMBER
        if (self._all_labels.of(pairs) > np.maximum(least, self._all_labels.chance(pairs))).any():
            return True
        if self._table.classes or not is_coarse:
            return False
        cuts = Likeness(places[:, np.newaxis], np.array(True), self._everyone)
        pairs = neighbours(self._y[:, 0], self._everyone)[0]
        return bool(cuts.of(pairs)[0] > max(_GIVES_CLASS, cuts.chance(pairs)[0]))

    def drift(self, column: Column) -> tuple[float, float]:
        """How alike rows that follow each other in a column are, in the inputs and the label."""
        position = self._table.columns.index(column)
        pairs = neighbours(self._x[:, position], self._clients)[0]
        others = np.delete(self._inputs.of(pairs), position)
        return likeness.mean(others), likeness.mean(self._labels.of(pairs))

    def about_ids(self, ignored: Mapping[str, np.ndarray], asked: set[str]) -> Iterator[Notice]:
        """Asks about the column that is most like an id of whom the rows are from, if any is."""
        columns = self._table.columns
        scores = {c.name: self._as_id(self._x[:, i], i) for i, c in enumerate(columns)}
        scores = {n: s for n, s in scores.items() if n not in asked}
        scores |= {name: self._as_id(values, None) for name, values in ignored.items()}
        name = max(scores, key=scores.__getitem__, default="")
        is_answered = any(c.date_order and c.name == name for c in columns)
        if scores.get(name) and not (is_answered or self._table.settings.keeps(name)):
            yield _about_id(name, name in ignored)

    def _as_id(self, values: np.ndarray, position: int | None) -> float:
        """How much more alike rows with one value are than a quantity or a category explains.

        A patient's rows are alike in the label and in the other inputs, and unlike those of the
        next number. Rows of one age are as alike as those of the next age, and rows of one product
        only in the label. It is 0 for a column that is no id.
        """
        _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        if np.count_nonzero(counts > 1) < _COARSE / 2:
            return 0
        pairs, tie = neighbours(values, self._clients)
        is_small = counts[codes[pairs.first]] <= len(values) / _FEW_CELLS  # as a heap at 0 is not
        same, next_ = pairs.where(tie & is_small), pairs.where(~tie)
        label = likeness.mean(self._labels.of(same))
        is_clear = label > max(_SHARED, likeness.mean(self._labels.chance(same)))
        least_share = (
            1 / 3 if (values[np.isfinite(values)] % 1).any() else 1 / 10
        )  # fractions tie by rounding too
        if not (is_clear and len(same.first) > least_share * len(values) and len(next_.first)):
            return 0
        is_ordered = position is None or self._table.columns[position].levels is None

        def beyond_order(of: Likeness) -> np.ndarray:
            return of.of(same) - is_ordered * np.maximum(of.of(next_), 0)

        others = np.delete(beyond_order(self._inputs), [] if position is None else position)
        inputs = likeness.mean(others)
        fixes_label = position is not None and likeness.mean(beyond_order(self._labels)) > _FIXED
        return (
            label + likeness.mean(self._inputs.of(same)) if inputs > _SHARED or fixes_label else 0
        )


def _about_giveaway(name: str) -> Notice:
    return question(
        "giveaway",
        f"The column {name!r} gives the label away.",
        {
            f"--ignore_columns={name}": "if it comes from the label, or is known only later",
            f"--keep_columns={name}": "if it is known whenever the model is used",
        },
    )


def _about_time(name: str, values: np.ndarray) -> Notice:
    return question(
        "time",
        f"The column {name!r} runs from {np.nanmin(values):.15g} to {np.nanmax(values):.15g}, and "
        "may be the time. Test rows drawn at random would then flatter a forecast.",
        {
            f"--time_column={name}": "to test on the latest rows",
            f"--ignore_columns={name}": "if it only numbers the rows",
            f"--keep_columns={name}": "if it is an input like any other",
        },
    )


def _about_stand_ins(name: str, codes: list[float], values: np.ndarray) -> Notice:
    texts = [f"{code:.15g}" for code in codes]
    return question(
        "stand_in",
        f"The column {name!r} is {listed(texts)} in {np.isin(values, codes).mean():.1%} of its "
        "cells, apart from all its other values.",
        {
            f"--missing_values={','.join(f'{name}:{t}' for t in texts)}": "if that means unknown",
            f"--keep_columns={name}": "if it is a true value",
        },
    )


def _about_id(name: str, is_ignored: bool) -> Notice:
    other = "--group_column=none" if is_ignored else f"--keep_columns={name}"
    return question(
        "repeating_id",
        f"Rows with one value of {name!r} are much alike, as one patient's visits are. A model "
        "could score on test rows by recognizing them.",
        {
            f"--group_column={name}": "if the model is for new ones; each is then held out whole",
            other: "if the model is only for more rows of the same ones",
        },
    )
