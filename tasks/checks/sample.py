"""Measures on some rows of a table whether a column gives the label away, drifts, or is an id."""

from collections.abc import Collection, Mapping

import numpy as np

from tasks.checks import likeness
from tasks.checks.likeness import Likeness, Pairs, neighbours
from tasks.source import Column

COARSE = 20  # different values
# Likenesses, from 0 for any two rows to 1 for equal ones.
SHARED, FIXED = 0.3, 0.8
_GIVES_CLASS, _GIVES_NUMBER = 0.95, 0.995
_ALL_BUT_EQUAL = 0.99
_FEWEST_IDS = 10


class Sample:
    """The `rows` of a table, with the arguments of `Inputs`."""

    def __init__(
        self,
        x: np.ndarray,
        columns: tuple[Column, ...],
        y: np.ndarray,
        classes: bool,
        clients: np.ndarray,
        rows: np.ndarray,
    ) -> None:
        self._x, self._y, self._rows = x[rows], y[rows].reshape(len(rows), -1), rows
        self._columns, self._classes = columns, classes
        self._clients, self._everyone = clients[rows], np.zeros(len(rows))
        unordered = np.array([column.levels is not None for column in columns])
        # The inputs and the labels: against two rows of one client, and against any two.
        self._within, self._overall = (
            (Likeness(self._x, unordered, among), Likeness(self._y, np.array(classes), among))
            for among in (self._clients, self._everyone)
        )

    def gives_away(self, column: Column, values: np.ndarray) -> bool:
        """Whether the label follows from a column, or the column from the size of the label."""
        pairs, tie = neighbours(places := likeness.ranks(values), self._everyone)
        is_coarse, labels = np.count_nonzero(~tie) < COARSE, self._overall[1]
        if column.levels is not None and not is_coarse:
            return False  # so many categories with a label each are ids
        pairs = pairs.where(tie) if is_coarse else pairs
        least = _GIVES_CLASS if self._classes else _GIVES_NUMBER
        if (labels.of(pairs) > np.maximum(least, labels.chance(pairs))).any():
            return True
        if self._classes or not is_coarse:
            return False
        bands = Likeness(places[:, np.newaxis], np.array(True), self._everyone)
        pairs = neighbours(self._y[:, 0], self._everyone)[0]
        return bool(bands.of(pairs)[0] > max(_GIVES_CLASS, bands.chance(pairs)[0]))

    def drift(self, column: Column) -> tuple[float, float]:
        """How alike rows that follow each other in a column are, in the inputs and the label."""
        position, (inputs, labels) = self._columns.index(column), self._within
        pairs = neighbours(self._x[:, position], self._clients)[0]
        return likeness.mean(np.delete(inputs.of(pairs), position)), likeness.mean(labels.of(pairs))

    def likeliest_id(self, ignored: Mapping[str, np.ndarray], but: Collection[str]) -> str | None:
        """The input or `ignored` column that is most like an id of whom the rows are from."""
        scores = {c.name: self.as_id(c) for c in self._columns if c.name not in but}
        scores |= {name: self._as_id(values[self._rows], None) for name, values in ignored.items()}
        return max(scores, key=scores.__getitem__) if any(scores.values()) else None

    def as_id(self, column: Column) -> float:
        """How alike rows with one value are, if that makes the column an id; or else 0."""
        position = self._columns.index(column)
        return self._as_id(self._x[:, position], position)

    def _as_id(self, values: np.ndarray, position: int | None) -> float:
        known = values[np.isfinite(values)]
        counts = np.unique(known, return_counts=True)[1]
        if np.count_nonzero(counts > 1) < _FEWEST_IDS or counts.max() > len(known) / 4:
            return 0
        fewest = len(values) / (3 if (known % 1).any() else 10)  # fractions tie by rounding too
        pairs, tie = neighbours(values, self._everyone)
        apart = self._clients[pairs.first] != self._clients[pairs.second]
        return max(
            self._alike(*neighbours(values, self._clients), self._within, position, fewest),
            self._alike(
                pairs.where(apart | ~tie), tie[apart | ~tie], self._overall, position, fewest
            ),
        )

    def _alike(
        self,
        pairs: Pairs,
        tie: np.ndarray,
        of: tuple[Likeness, Likeness],
        position: int | None,
        fewest: float,
    ) -> float:
        """A patient's rows are alike in the label and in the other inputs, and unlike those of the
        next number. Rows of one age are as alike as those of the next age, and rows of one product
        only in the label."""
        (inputs, labels), same, next_ = of, pairs.where(tie), pairs.where(~tie)
        label = likeness.mean(labels.of(same))
        if tie.sum() < fewest or label <= max(SHARED, likeness.mean(labels.chance(same))):
            return 0
        itself = [] if position is None else [position]
        others, near = (likeness.mean(np.delete(inputs.of(p), itself)) for p in (same, next_))
        near_label = likeness.mean(labels.of(next_))
        if position is not None and self._columns[position].levels is not None:
            near = near_label = 0  # categories have no order
        if near_label > SHARED and tie.mean() < 0.5:  # a measurement, of which some rows tie
            return 0
        own, own_label = others - max(near, 0), label - max(near_label, 0)
        # Ids may be in the order of a place, so that neighbours are alike; but they fix the inputs.
        fixes_inputs = others > _ALL_BUT_EQUAL and own_label > SHARED / 2
        is_id = fixes_inputs or (others > SHARED and max(own, own_label) > SHARED)
        # The label is fixed by an input alone; an ignored column does no such harm.
        return label + others if is_id or (itself and own_label > FIXED) else 0
