"""Decides which of a table's columns are no inputs, and asks about those that may not be."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from tasks.checks import formulas, numbering, repeats, stand_ins
from tasks.checks.asking import question
from tasks.checks.sample import COARSE, FIXED, SHARED, Sample
from tasks.settings import FEWEST_ROWS, ReadSettings
from tasks.source import Column
from tasks.wording import listed
from tff_wide.notices import Notice

NUMBERS_ROWS = "it numbers the rows"
_SAMPLE_CELLS, _SAMPLE_ROWS = 2_000_000, (2000, 20_000)
_FEW_CELLS = 10  # a column with fewer, in ten times as many rows, has almost no values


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
        sample, rows = self._sample, self._rows
        columns = {column.name: (column, values) for column, values in self._open()}
        telling = [
            name for name, (c, values) in columns.items() if sample.gives_away(c, values[rows])
        ]
        telling = telling if len(self.columns) > 1 else []
        yield from (_about_giveaway([name]) for name in telling)
        numbers = {n: v for n, (c, v) in columns.items() if c.is_numeric and n not in telling}
        if parts := self._parts_of_the_label(numbers):
            yield _about_giveaway(parts)
        id_ = self._is_split_at_random and sample.likeliest_id(ignored, telling)
        if id_ and (id_ in columns or id_ in ignored):
            yield _about_id(id_, id_ in ignored, id_ in numbers)
        for name, values in numbers.items():
            if name != id_ and self._may_be_time(values):
                yield _about_time(name, values)
            elif codes := stand_ins.among(values[rows], max(FEWEST_ROWS, len(rows) // 100)):
                yield _about_stand_ins(name, codes, values)

    def about_series(self, counters: Collection[str]) -> Iterator[Notice]:
        """Asks if a column that numbers the rows is the time, where each row is like the next."""
        for column, values in self._open() if self._is_split_at_random else ():
            if column.name in counters and min(self._sample.drift(column)) > FIXED:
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
    def _sample(self) -> Sample:
        return Sample(self.x, self.columns, self.y, self.classes, self.clients, self._rows)

    def _parts_of_the_label(self, numbers: Mapping[str, np.ndarray]) -> list[str]:
        if self.y.ndim > 1 or len(numbers) < 2:
            return []
        x = np.column_stack([values[self._rows] for values in numbers.values()])
        parts = formulas.parts_of(self.y[self._rows].astype(float), x)
        return [list(numbers)[i] for i in parts] if len(parts) < len(self.columns) else []

    def _numbers_rows(self, column: Column, values: np.ndarray) -> bool:
        """Whether it counts all rows, or each client's from the start and is no time and no id."""
        values, clients = values[: _SAMPLE_ROWS[1]], self.clients[: _SAMPLE_ROWS[1]]
        if numbering.is_calendar(values) or numbering.spells_dates(values):
            return False
        if numbering.counts_rows(values, np.zeros_like(clients)):
            return True
        starts_anew = values.min() in (0, 1) and values.max() > COARSE
        if not (starts_anew and numbering.counts_rows(values, clients)):
            return False
        return self._sample.drift(column)[0] < SHARED and not self._sample.as_id(column)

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


def _about_giveaway(names: list[str]) -> Notice:
    columns, quoted = ",".join(names), listed(list(map(repr, names)))
    subject = (
        f"columns {quoted} add or multiply up to" if names[1:] else f"column {quoted} gives away"
    )
    return question(
        "giveaway",
        f"The {subject} the label.",
        {
            f"--ignore_columns={columns}": "if that is how the label came about, or is known later",
            f"--keep_columns={columns}": "if that is known whenever the model is used",
        },
    )


def _about_time(name: str, values: np.ndarray) -> Notice:
    return question(
        "time",
        f"The column {name!r} runs from {np.nanmin(values):.15g} to {np.nanmax(values):.15g}, and "
        "may be the time. Test rows drawn at random would then flatter a forecast.",
        {
            f"--time_column={name}": "to test on the latest rows",
            f"--group_column={name}": "if it names whom the rows are from",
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


def _about_id(name: str, is_ignored: bool, is_numeric: bool) -> Notice:
    other = "--group_column=none" if is_ignored else f"--keep_columns={name}"
    return question(
        "repeating_id",
        f"Rows with one value of {name!r} are much alike, as one patient's visits are. A model "
        "could score on test rows by recognizing them.",
        {
            f"--group_column={name}": "if the model is for new ones; each is then held out whole",
            **({f"--time_column={name}": "if it is the time"} if is_numeric else {}),
            other: "if the model is only for more rows of the same ones",
        },
    )
