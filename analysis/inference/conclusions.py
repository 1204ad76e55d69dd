"""All that the runs of one setting show, as numbers: the verdict, the options and the clients."""

import dataclasses
import enum
import functools
import math

import numpy as np

from analysis import ways
from analysis.inference import client_gains, constant_guess, convergence, options
from analysis.inference.client_gains import ClientGain
from analysis.inference.gaps import Gap
from analysis.inference.intervals import Interval
from analysis.inference.options import Option
from analysis.inference.verdict import Verdict
from analysis.results.arms import Arm, Setting
from analysis.results.group import Section
from analysis.results.question import Question, is_rare
from tff_wide import metrics
from tff_wide.metrics import Metric


class Caution(enum.StrEnum):
    UNFINISHED = "unfinished"
    STILL_IMPROVING = "still_improving"
    OVERFITTING = "overfitting"
    RATE_NOT_SEARCHED = "rate_not_searched"
    RATE_AT_EDGE = "rate_at_edge"
    SMALL_TEST_SET = "small_test_set"
    DATA_WARNING = "data_warning"
    RARE_LABEL = "rare_label"
    METRICS_DISAGREE = "metrics_disagree"
    WIDER_SCORES_BETTER = "wider_scores_better"
    CLIENT_HARMED = "client_harmed"
    MIRRORED_LABELS = "mirrored_labels"


@dataclasses.dataclass(frozen=True, eq=False)
class Conclusions:
    """A setting, held against a question."""

    section: Section
    setting: Setting
    question: Question

    @functools.cached_property
    def verdict(self) -> Verdict:
        stored = self.setting.stored
        if stored is None:
            return Verdict.of(self.setting.widths, self.question)
        return Verdict.of(self.setting.widths, self.question, stored.first_look, stored.settled)

    def arm_of(self, gap: Gap) -> Arm:
        arms = [arm for arm in self.setting.widths if arm.width_factor == gap.width_factor]
        return next((arm for arm in arms if set(gap.runs) & set(arm.runs)), arms[0])

    @property
    def constant(self) -> float:
        """The score of a constant guess."""
        runs = self.verdict.focus.runs if self.verdict.focus else []
        scores = [constant_guess.constant_score(run, self.question.metric) for run in runs]
        return float(np.mean(scores)) if scores else math.nan

    @functools.cached_property
    def options(self) -> list[Option]:
        found, focus = options.comparable(self.setting), self.verdict.focus
        own = (a for a in found if focus and a.width_factor == focus.width_factor)
        base = next((arm for arm in own if arm.way is ways.OWN), None)
        return options.compare(found, base, self.question.metric) if base else []

    @property
    def base(self) -> Option | None:
        """The user's own training at the answer's width, or else at the widest."""
        return self.nearest(ways.OWN)

    def nearest(self, way: ways.Way) -> Option | None:
        """A way's option at the width nearest to the answer's."""
        factor = self.verdict.focus.width_factor if self.verdict.focus else 1
        own = [option for option in reversed(self.options) if option.arm.way is way]
        own.sort(key=lambda option: abs(math.log(option.arm.width_factor / factor)))
        return next(iter(own), None)

    @functools.cached_property
    def deficits(self) -> dict[Arm, Interval]:
        return options.deficits([option.arm for option in self.options], self.question.metric)

    @functools.cached_property
    def recommended(self) -> Option | None:
        compared = self.verdict.settled and len(self.deficits) > 1
        chosen = options.choose(self.deficits) if compared else None
        return next((option for option in self.options if option.arm is chosen), None)

    @functools.cached_property
    def over_alone(self) -> Interval | None:
        """What the recommendation gains over each client alone, on all clients' rows."""
        chosen, alone = self.recommended, self.nearest(ways.ALONE)
        if not (chosen and alone) or chosen is alone:
            return None
        tail = options.tail_for(len(self.options) - 1)
        return options.lead(chosen.arm, alone.arm, self.question.metric, "test", tail)

    @functools.cached_property
    def clients(self) -> list[ClientGain]:
        """Each client under the user's own training."""
        return self._against_alone(self.base)

    @functools.cached_property
    def recommended_clients(self) -> list[ClientGain]:
        """Each client under the recommendation, where that is a third way."""
        return [] if self.recommended is self.base else self._against_alone(self.recommended)

    def _against_alone(self, option: Option | None) -> list[ClientGain]:
        alone = self.nearest(ways.ALONE)
        if not (option and alone) or option is alone:
            return []
        return client_gains.compare(option.arm, alone.arm, self.question.metric)

    @property
    def passed_over(self) -> list[Gap]:
        """The widths to which a study gave one replicate, as more could not change its answer."""
        stored, named = self.setting.stored, self.verdict.measured
        if not (stored and stored.first_look and stored.complete and named):
            return []
        return [
            g for g in self.verdict.gaps if g.seeds == 1 and g.width_factor > named.width_factor
        ]

    @property
    def better_widths(self) -> list[Option]:
        """The wider widths that clearly beat the named one, and by more than the bound."""
        named = self.verdict.measured
        return [
            option
            for option in self.options
            if named and option.arm.way is ways.OWN
            if option.arm.width_factor > named.width_factor
            if option.gain.low > 0 and option.gain.value > self.question.max_gap
        ]

    @functools.cached_property
    def other_gaps(self) -> dict[Metric, Interval]:
        """The other scores whose gaps are clearly over the bound, where the judged one's is not.

        A loss's gap is relative, so no bound in points applies to it.
        """
        verdict, focus = self.verdict, self.verdict.focus
        if not focus or verdict.interval(focus).low > verdict.max_gap:
            return {}
        others = [
            metric
            for metric in metrics.for_task(focus.runs[0].settings["task"])
            if metric.higher_is_better
            if metric is not self.question.metric
        ]
        gaps = {metric: Gap.of(self.arm_of(focus), metric, metric.column()) for metric in others}
        found = {metric: verdict.interval(gap) for metric, gap in gaps.items() if gap.seeds}
        return {metric: gap for metric, gap in found.items() if gap.low > verdict.max_gap}

    @property
    def class_counts(self) -> np.ndarray | None:
        """The training rows of each class, where there are classes."""
        runs = (run for run in self.setting.runs if run.settings["task"] == "classification")
        return next((r.class_counts.sum(axis=0) for r in runs if r.class_counts is not None), None)

    @functools.cached_property
    def cautions(self) -> dict[Caution, list[Gap]]:
        """Each caution that applies, with the widths to which it does."""
        question, verdict, focus = self.question, self.verdict, self.verdict.focus
        judged = [gap for gap in verdict.finite if gap.seeds and gap not in self.passed_over]
        arms = {gap: self.arm_of(gap) for gap in judged if verdict.settled}
        searched = [gap for gap, arm in arms.items() if len(arm.rates) > 1]
        of_widths = {
            Caution.STILL_IMPROVING: [
                gap for gap in arms if convergence.still_improving(gap.runs, question)
            ],
            Caution.OVERFITTING: [g for g in arms if convergence.overfitting(g.runs, question)],
            Caution.RATE_NOT_SEARCHED: [gap for gap in arms if gap not in searched],
            Caution.RATE_AT_EDGE: [
                g for g in searched if arms[g].rate in (min(arms[g].rates), max(arms[g].rates))
            ],
            Caution.SMALL_TEST_SET: [
                gap
                for gap in arms
                if gap is focus and verdict.resolution(gap) > verdict.max_gap / 2
            ],
        }
        of_all = {
            Caution.UNFINISHED: not self.setting.complete,
            Caution.DATA_WARNING: self.setting.warnings,
            Caution.RARE_LABEL: question.metric is metrics.ACCURACY and is_rare(self.class_counts),
            Caution.METRICS_DISAGREE: self.other_gaps,
            Caution.WIDER_SCORES_BETTER: self.better_widths,
            Caution.CLIENT_HARMED: verdict.settled and any(c.gain.high < 0 for c in self.clients),
            Caution.MIRRORED_LABELS: any(run.config.mirrors_labels for run in self.setting.runs),
        }
        return {c: of_widths.get(c, []) for c in Caution if of_widths.get(c) or of_all.get(c)}
