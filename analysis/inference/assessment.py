"""Everything that the runs of one non-IID setting show, as numbers."""

import dataclasses
import enum
import functools
import math
from collections.abc import Sequence

import numpy as np

from analysis.inference import constant_guess, convergence, test_noise
from analysis.inference.intervals import Interval
from analysis.inference.verdict import Evidence, Judgement, Kind, Verdict
from analysis.results.load import Run
from analysis.results.pairing import Arm, Comparison
from analysis.results.question import Question


class Caution(enum.StrEnum):
    STILL_IMPROVING = "still_improving"
    OVERFITTING = "overfitting"
    RATE_NOT_SEARCHED = "rate_not_searched"
    RATE_AT_EDGE = "rate_at_edge"
    SMALL_TEST_SET = "small_test_set"
    DATA_WARNING = "data_warning"


@dataclasses.dataclass(frozen=True, eq=False)
class Width:
    """One width's runs and what they show. Scores are means over the seeds that have a gap."""

    arm: Arm
    evidence: Evidence
    gap: Interval
    score: float
    control_score: float

    @property
    def factor(self) -> float:
        return self.arm.width_factor

    @property
    def runs(self) -> list[Run]:
        """The non-IID runs that have a gap."""
        return [pair.split for pair in self.arm.pairs]


def mean_score(runs: Sequence[Run], column: str) -> float:
    return float(np.mean([run.score(column) for run in runs])) if runs else math.nan


def mean_cost(runs: Sequence[Run], column: str) -> float:
    return float(np.mean([run.cost(column) for run in runs])) if runs else math.nan


@dataclasses.dataclass(frozen=True, eq=False)
class Assessment:
    """A setting, held against a question."""

    comparison: Comparison
    question: Question

    @functools.cached_property
    def judgement(self) -> Judgement:
        inquiry = self.comparison.inquiry
        evidence = [self._evidence(arm) for arm in self.comparison.arms]
        return Judgement(evidence, self.question.max_gap, bool(inquiry and inquiry.adaptive))

    def _evidence(self, arm: Arm) -> Evidence:
        metric, column = self.question.metric, self.question.column
        pairs = arm.pairs
        return Evidence(
            arm.width_factor,
            arm.gaps(metric, column),
            test_noise.gap_variance(pairs, metric, column),
            arm.diverged,
            learned=constant_guess.has_learned([pair.split for pair in pairs], metric),
            control_learned=constant_guess.has_learned([pair.control for pair in pairs], metric),
        )

    @property
    def verdict(self) -> Verdict:
        return self.judgement.verdict

    @functools.cached_property
    def widths(self) -> list[Width]:
        """The widths that have any result, narrowest first, with infinite width last."""
        column = self.question.column
        return [
            Width(
                arm,
                evidence,
                self.judgement.interval(evidence),
                mean_score([pair.split for pair in arm.pairs], column),
                mean_score([pair.control for pair in arm.pairs], column),
            )
            for arm, evidence in zip(self.comparison.arms, self.judgement.widths, strict=True)
            if evidence.gaps or evidence.diverged
        ]

    @property
    def finite(self) -> list[Width]:
        """The finite widths that have a gap."""
        return [w for w in self.widths if math.isfinite(w.factor) and w.evidence.gaps]

    @property
    def limits(self) -> list[Width]:
        """The infinite-width models that have a gap."""
        return [w for w in self.widths if math.isinf(w.factor) and w.evidence.gaps]

    @property
    def subject(self) -> Width | None:
        """The width that the verdict rests on."""
        return next((w for w in self.widths if w.evidence is self.verdict.width), None)

    @property
    def focus(self) -> Width | None:
        """The width to use for now: the measured one, or else the widest with a sound gap."""
        if self.verdict.kind is Kind.MEASURED:
            return self.subject
        sound = [width for width in self.finite if width.evidence.sound]
        return next(reversed(sound or self.finite), None)

    @property
    def constant(self) -> float:
        """The score of a constant guess."""
        runs = self.focus.runs if self.focus else []
        scores = [constant_guess.constant_score(run, self.question.metric) for run in runs]
        return float(np.mean(scores)) if scores else math.nan

    @property
    def warnings(self) -> list[str]:
        """What a reader must know about the data."""
        if self.comparison.inquiry:
            return self.comparison.inquiry.warnings
        runs = (run for arm in self.comparison.arms for run in arm.splits)
        return list(dict.fromkeys(text for run in runs for text in run.config.warnings))

    @functools.cached_property
    def cautions(self) -> dict[Caution, list[Width]]:
        """Each caution that applies, with the widths to which it does."""
        question, finite, focus = self.question, self.finite, self.focus
        curves = {w: convergence.mean_curve(w.runs, question.metric.column()) for w in finite}
        rows = focus.runs[0].config.test_examples if focus else None
        searched = [w for w in finite if len(w.arm.rates) > 1]
        found = {
            Caution.STILL_IMPROVING: [
                w for w in finite if convergence.still_improving(curves[w], question, rows)
            ],
            Caution.OVERFITTING: [
                w
                for w in finite
                if convergence.overfitting(
                    curves[w], convergence.mean_curve(w.runs, "train_loss"), question, rows
                )
            ],
            Caution.RATE_NOT_SEARCHED: [w for w in finite if w not in searched],
            Caution.RATE_AT_EDGE: [
                w for w in searched if w.arm.rate in (min(w.arm.rates), max(w.arm.rates))
            ],
        }
        found = {caution: widths for caution, widths in found.items() if widths}
        if focus and self.judgement.resolution(focus.evidence) > question.max_gap / 2:
            found[Caution.SMALL_TEST_SET] = [focus]
        if self.warnings:
            found[Caution.DATA_WARNING] = []
        return found
