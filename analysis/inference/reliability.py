"""Whether a model's probabilities come true on held-out rows, and a correction if they do not."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from analysis.results.group import grouped
from analysis.results.load import Run
from tff_wide import calibration, metrics
from tff_wide.calibration import Correction

_FALSE_ALARM = 0.05
_MOST_SHIFTS, _MOST_ROWS, _LEAST_SLOPE = 20, 50_000, 0.05
_ROWS_PER_BIN, _MOST_BINS = 30, 10
_NONE = Correction(1)


class Rates(NamedTuple):
    """How probabilities stand to what happened.

    Attributes:
        predicted, observed: The mean probability of an event, and how often it came about.
        slope: The factor on the log-probabilities that would fit best. Under 1 they are too sure.
        bins: [bins, 2], both rates for equal parts of the rows, from the least likely up.
    """

    predicted: float
    observed: float
    slope: float
    bins: np.ndarray


class Reliability(NamedTuple):
    """The calibration of one way of training, on test rows that fitted no correction.

    Attributes:
        label: The rarer of two classes, which is the event. With more it is None, and the event
            is that the likeliest class is the true one.
        raw, delivered: Of the model's own probabilities, and of those that it gives out.
        rows: How many there are.
        fitted: The correction for the final model, if one is called for.
    """

    label: str | None
    raw: Rates
    delivered: Rates
    rows: int
    fitted: Correction | None

    @property
    def corrected(self) -> bool:
        return self.raw is not self.delivered


class _Sample(NamedTuple):
    logs: np.ndarray  # [rows, classes]
    y: np.ndarray
    blocks: np.ndarray  # rows with one number are not independent

    def under(self, correction: Correction) -> "_Sample":
        return self._replace(logs=correction.log_probabilities(self.logs))

    @property
    def loss(self) -> float:
        return -float(self.logs[np.arange(len(self.y)), self.y].sum())

    def gradients(self, correction: Correction) -> np.ndarray:
        """Of each row's loss, by the slope and then by each shift."""
        errors = np.exp(correction.log_probabilities(self.logs))
        errors[np.arange(len(self.y)), self.y] -= 1
        return np.c_[(errors * self.logs).sum(axis=1), errors[:, : len(correction.shifts)]]


def assess(runs: Sequence[Run], personal: bool, may_fit: bool) -> Reliability | None:
    """Of the replicates of one arm, or None if they have no classes or no test rows."""
    if not runs or runs[0].settings["task"] != "classification":
        return None
    if (key := ("reliability", personal, may_fit, len(runs))) not in runs[0].memo:
        held = [run.outputs("test", personal) for run in runs]
        usable = all(one and len(one.outputs) and np.isfinite(one.outputs).all() for one in held)
        runs[0].memo[key] = _assess(runs, personal, may_fit) if usable else None
    return runs[0].memo[key]


def _assess(runs: Sequence[Run], personal: bool, may_fit: bool) -> Reliability:
    folds = list(grouped(runs, lambda run: run.replicate.fold).values())
    passes = list(zip(*folds, strict=False))  # each tests a row once
    raw = {run: _sample(run, "test", personal) for run in itertools.chain(*passes)}
    usual = {run: sample.under(run.config.correction() or _NONE) for run, sample in raw.items()}
    delivered, fitted = usual, None
    if may_fit and _is_off([_joined([usual[run] for run in one]) for one in passes]):
        # With folds, the other folds' test rows fit a fold's correction. Else validation rows do.
        others = usual
        if len(folds) == 1:
            others = {r: _sample(r, "validation", personal) for r in usual}
            others = {r: s.under(r.config.correction() or _NONE) for r, s in others.items()}

        def fit_without(fold: int | None) -> Correction:
            kept = [s for r, s in others.items() if r.replicate.fold != fold or len(folds) == 1]
            return _fit(_joined(kept), len(passes))

        fits = {fold[0].replicate.fold: fit_without(fold[0].replicate.fold) for fold in folds}
        crossed = {run: sample.under(fits[run.replicate.fold]) for run, sample in usual.items()}
        if sum(s.loss for s in crossed.values()) < sum(s.loss for s in usual.values()):
            delivered, fitted = crossed, fit_without(None).after(runs[0].config.correction())
    whole = _joined([sample.under(_NONE) for sample in raw.values()])
    event = int(np.bincount(whole.y, minlength=2).argmin()) if whole.logs.shape[1] == 2 else None
    before = after = _rates(whole, event, len(passes))
    if fitted or runs[0].config.correction():
        after = _rates(_joined(list(delivered.values())), event, len(passes))
    label = None if event is None else runs[0].config.class_names[event]
    return Reliability(label, before, after, len(whole.y) // len(passes), fitted)


def _sample(run: Run, part: str, personal: bool) -> _Sample:
    held = run.outputs(part, personal)
    assert held
    some = slice(None, None, -(-len(held.outputs) // _MOST_ROWS))
    y = metrics.class_of(held.targets[some])
    blocks = np.arange(len(y)) if held.blocks is None else held.blocks[some]
    return _Sample(calibration.logs_of(held.outputs[some], held.loss), y, blocks)


def _joined(samples: Sequence[_Sample]) -> _Sample:
    logs, y, _ = map(np.concatenate, zip(*samples, strict=True))
    blocks = [sample.blocks * len(samples) + i for i, sample in enumerate(samples)]
    return _Sample(logs, y, np.concatenate(blocks))


def _start(sample: _Sample) -> Correction:
    classes = sample.logs.shape[1]
    return Correction(1, (0.0,) * classes * (classes <= _MOST_SHIFTS))


def _fit(sample: _Sample, repeats: int = 1) -> Correction:
    """The likeliest, under a prior of deviation 1 that keeps separable rows from running away."""
    start = np.array([1, *_start(sample).shifts])

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        correction, off = Correction(values[0], tuple(values[1:])), values - start
        loss, gradient = sample.under(correction).loss, sample.gradients(correction).sum(axis=0)
        return loss / repeats + off @ off / 2, gradient / repeats + off

    bounds = [(_LEAST_SLOPE, None)] + [(None, None)] * (len(start) - 1)
    slope, *shifts = scipy.optimize.minimize(objective, start, jac=True, bounds=bounds).x.tolist()
    return Correction(slope, tuple(shifts))


def _is_off(passes: Sequence[_Sample]) -> bool:
    """By the likelihood ratio, and by a score test that allows for rows which belong together."""
    statistics, start = [], _start(passes[0])
    for sample in passes:
        gradients = sample.gradients(start)[:, : max(len(start.shifts), 1)]  # shifts sum to 0
        blocks = np.unique(sample.blocks, return_inverse=True)[1]
        sums = np.column_stack([np.bincount(blocks, column) for column in gradients.T])
        score = sums.sum(axis=0) @ np.linalg.pinv(sums.T @ sums) @ sums.sum(axis=0)
        statistics.append(min(score, 2 * (sample.loss - sample.under(_fit(sample)).loss)))
    return scipy.special.chdtrc(max(len(start.shifts), 1), np.mean(statistics)) < _FALSE_ALARM


def _rates(sample: _Sample, event: int | None, repeats: int) -> Rates:
    named = sample.logs.argmax(axis=1) if event is None else np.full(len(sample.y), event)
    pairs = np.c_[np.exp(sample.logs[np.arange(len(named)), named]), sample.y == named]
    count = np.clip(len(pairs) // repeats // _ROWS_PER_BIN, 1, _MOST_BINS)
    parts = np.array_split(pairs[np.argsort(pairs[:, 0], kind="stable")], count)
    predicted, observed = pairs.mean(axis=0).tolist()
    bins = np.array([part.mean(axis=0) for part in parts])
    return Rates(predicted, observed, _fit(sample, repeats).slope, bins)
