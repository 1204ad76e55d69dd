"""All that the runs of one problem show, as numbers: the verdict, the options and the clients."""

import dataclasses
import enum
import functools
import itertools
import math

import numpy as np

from analysis import ways
from analysis.inference import convergence, new_client, options, reliability
from analysis.inference.clients import ClientGain, client_gains
from analysis.inference.gaps import Gap
from analysis.inference.intervals import TAIL, Interval, mean_interval
from analysis.inference.options import Option
from analysis.inference.verdict import Reason, Verdict
from analysis.results.arms import Arm, Problem, problems_of
from analysis.results.group import Section
from analysis.results.load import Run
from analysis.results.question import AGGREGATE, Question, measures_of
from tff_wide import metrics
from tff_wide.errors import UserError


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
    DIVERGED = "diverged"


@dataclasses.dataclass(frozen=True, eq=False)
class Conclusions:
    """A problem, held against a question."""

    section: Section
    problem: Problem
    question: Question

    @functools.cached_property
    def verdict(self) -> Verdict:
        stored = self.problem.stored
        looks = (stored.first_look, stored.settled) if stored else (0, True)
        return Verdict.of(self.problem.widths, self.question, *looks)

    def arm_of(self, gap: Gap) -> Arm:
        arms = [arm for arm in self.problem.widths if arm.width_factor == gap.width_factor]
        return next((arm for arm in arms if set(gap.runs) & set(arm.runs)), arms[0])

    @property
    def runs(self) -> list[Run]:
        """Those that stand for the problem: of the answer's width, or else of a solved model."""
        if self.verdict.focus and not (self.base and self.base.arm.way.solves):
            return list(self.verdict.focus.runs)
        return self.base.arm.runs if self.base else []

    @property
    def constant(self) -> float:
        """The score of a constant guess."""
        scores = [convergence.constant_score(run, self.question.metric) for run in self.runs]
        return float(np.mean(scores)) if scores else math.nan

    @functools.cached_property
    def options(self) -> list[Option]:
        arms, focus = options.comparable(self.problem), self.verdict.focus
        at_focus = (arm for arm in arms if focus and arm.width_factor == focus.width_factor)
        rivals = [*at_focus, *(arm for arm in arms if arm.way.solves)]
        base = next((arm for way in self._bases for arm in rivals if arm.way is way), None)
        return options.compare(arms, base, self.question.metric) if base else []

    @property
    def _bases(self) -> tuple[ways.Way, ...]:
        """The ways against which gains are taken, in the order of preference."""
        return (ways.OWN, ways.SOLVED) if self.verdict.settled else (ways.SOLVED, ways.OWN)

    @property
    def base(self) -> Option | None:
        """The user's own training at the answer's width, or else at the widest.

        Until that has its rate and its seeds, it is the solved linear model.
        """
        return next(filter(None, map(self.nearest, self._bases)), None)

    @functools.cached_property
    def alone(self) -> Option | None:
        """The better way for clients to train alone, by the validation rows."""
        rivals = [o for o in map(self.nearest, (ways.SOLVED_ALONE, ways.ALONE)) if o]
        best = options.best(options.deficits([o.arm for o in rivals], self.question.metric))
        return next((o for o in rivals if o.arm is best), next(iter(rivals), None))

    def nearest(self, way: ways.Way) -> Option | None:
        """A way's option at the width nearest to the answer's."""
        factor = self.verdict.focus.width_factor if self.verdict.focus else 1
        tried = [option for option in reversed(self.options) if option.arm.way is way]
        tried.sort(key=lambda option: abs(math.log(option.arm.width_factor / factor)))
        return next(iter(tried), None)

    @functools.cached_property
    def deficits(self) -> dict[Arm, Interval]:
        return options.deficits([option.arm for option in self.options], self.question.metric)

    @functools.cached_property
    def recommended(self) -> Option | None:
        is_fair = self.verdict.settled or all(arm.way.solves for arm in self.deficits)
        compared = is_fair and len(self.deficits) > 1
        chosen = options.choose(self.deficits) if compared else None
        return next((option for option in self.options if option.arm is chosen), None)

    @property
    def delivered(self) -> Run | None:
        """The run that holds the recommended model. One with repeatable noise is not handed on."""
        if not (chosen := self.recommended):
            return None
        return chosen.arm.final or (None if chosen.arm.clip else chosen.arm.runs[0])

    @functools.cached_property
    def without_privacy(self) -> Option | None:
        """The recommendation with no budget, and its gain over that with one."""
        if not (self.recommended and (runs := self.problem.without_privacy)):
            return None
        arm, metric = self.recommended.arm, self.question.metric
        if not arm.final:
            return None  # the study made another choice, as under another --metric
        plain = Arm(arm.width_factor, runs[0].rate, runs, way=arm.way)
        return next((o for o in options.compare([plain, arm], arm, metric) if plain.runs), None)

    @property
    def reliability(self) -> reliability.Reliability | None:
        """Of the recommended model. Only a fit on all rows takes a fitted correction."""
        if not (self.recommended and self.delivered):
            return None
        arm, is_corrected = self.recommended.arm, bool(self.delivered.settings["calibration"])
        personal = arm.way.method is ways.Method.PERSONALIZED
        return reliability.assess(arm.runs, personal, may_fit=bool(arm.final) and is_corrected)

    @functools.cached_property
    def over_alone(self) -> Interval | None:
        """What the recommendation gains over each client alone, on all clients' rows."""
        chosen, alone = self.recommended, self.alone
        if not (chosen and alone) or chosen.arm.way.method is ways.Method.ALONE:
            return None
        tail = options.tail_for(len(self.options) - 1)
        return options.lead(chosen.arm, alone.arm, self.question.metric, "test", tail)

    @functools.cached_property
    def cost_of_apart(self) -> Interval | None:
        """The pooled trees' lead over the recommendation, if they clearly beat every option."""
        trees, chosen, metric = self.nearest(ways.TREES), self.recommended, self.question.metric
        if not (trees and chosen):
            return None
        tail = options.tail_for(len(self.options) - 1)
        leads = {
            arm: options.lead(trees.arm, arm, metric, "test", tail if arm is chosen.arm else TAIL)
            for arm in self.deficits
        }
        return leads[chosen.arm] if all(lead.low > 0 for lead in leads.values()) else None

    @functools.cached_property
    def new_client(self) -> Interval | None:
        runs, metric = self.problem.newcomers, self.question.metric
        return new_client.expected(runs, self.runs, metric) if runs and self.runs else None

    @functools.cached_property
    def clients(self) -> dict[Arm, list[ClientGain]]:
        """Each client against training alone: under `base`, and then under the recommendation."""
        alone, metric = self.alone, self.question.metric
        shown = (o.arm for o in (self.base, self.recommended) if o)
        arms = {arm: None for arm in shown if arm.way.method is not ways.Method.ALONE}
        gains = {arm: client_gains(arm, alone.arm, metric) for arm in arms if alone}
        return dict(itertools.takewhile(lambda item: item[1], gains.items()))

    @property
    def harmed(self) -> list[ClientGain]:
        """The clients that clearly do better alone than under the user's own training."""
        return [client for client in next(iter(self.clients.values()), []) if client.gain.high < 0]

    @property
    def passed_over(self) -> list[Gap]:
        """The widths to which a study gave one replicate, as more could not change its answer."""
        stored, named = self.problem.stored, self.verdict.measured
        if not (stored and stored.first_look and stored.complete and named):
            return []
        return [
            g for g in self.verdict.gaps if g.seeds == 1 and g.width_factor > named.width_factor
        ]

    @property
    def needs_rows(self) -> bool:
        """Whether the test rows leave the verdict open, and not the seeds."""
        verdict, gap, bound = self.verdict, self.verdict.subject, self.question.max_gap
        if verdict.reason is not Reason.TOO_NOISY or gap is None:
            return False
        of_rows = verdict.resolution(gap)
        of_seeds = mean_interval(gap.values, tail=verdict.tail(gap.seeds)).high - gap.mean
        # A study stops adding seeds where the rows would leave the verdict open anyway.
        slack = 3 if verdict.first_look and self.problem.complete else 1
        return of_rows >= min(bound, abs(bound - gap.mean)) and not of_seeds > slack * of_rows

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
    def other_gaps(self) -> dict[metrics.Metric, Interval]:
        """The other scores whose gaps are clearly over the bound, where the judged one's is not.

        A loss's gap is relative, so no bound in points applies to it.
        """
        verdict, focus = self.verdict, self.verdict.focus
        if not focus or verdict.interval(focus).low > verdict.max_gap:
            return {}
        gaps = {
            metric: verdict.interval(Gap.of(self.arm_of(focus), metric, metric.column()))
            for metric in metrics.for_task(focus.runs[0].settings["task"])
            if metric.higher_is_better and metric is not self.question.metric
        }
        return {metric: gap for metric, gap in gaps.items() if gap.low > verdict.max_gap}

    @property
    def class_counts(self) -> np.ndarray | None:
        """The training rows of each class, where there are classes."""
        runs = (run for run in self.problem.runs if run.settings["task"] == "classification")
        return next((r.class_counts.sum(axis=0) for r in runs if r.class_counts is not None), None)

    @functools.cached_property
    def cautions(self) -> dict[Caution, list[Gap]]:
        """Each caution that applies, with the widths to which it does."""
        question, verdict, focus = self.question, self.verdict, self.verdict.focus
        judged = [gap for gap in verdict.finite if gap.seeds and gap not in self.passed_over]
        arms = {gap: self.arm_of(gap) for gap in judged if verdict.settled}
        searched = [gap for gap, arm in arms.items() if len(arm.rates) > 1]
        at_edge = [g for g in searched if arms[g].rate in (min(arms[g].rates), max(arms[g].rates))]
        coarse = [g for g in arms if g is focus and verdict.resolution(g) > verdict.max_gap / 2]
        improving = [gap for gap in arms if convergence.still_improving(gap.runs, question)]
        of_widths = {
            Caution.STILL_IMPROVING: improving,
            Caution.OVERFITTING: [g for g in arms if convergence.overfitting(g.runs, question)],
            Caution.RATE_NOT_SEARCHED: [gap for gap in arms if gap not in searched],
            Caution.RATE_AT_EDGE: at_edge,
            Caution.SMALL_TEST_SET: coarse,
            Caution.DIVERGED: [gap for gap in verdict.gaps if gap.diverged],
        }
        of_all = {
            Caution.UNFINISHED: not self.problem.complete,
            Caution.DATA_WARNING: self.problem.warnings,
            Caution.RARE_LABEL: question.metric is metrics.ACCURACY
            and metrics.is_rare(self.class_counts),
            Caution.METRICS_DISAGREE: self.other_gaps,
            Caution.WIDER_SCORES_BETTER: self.better_widths,
            Caution.CLIENT_HARMED: verdict.settled and self.harmed,
            Caution.MIRRORED_LABELS: any(run.config.mirrors_labels for run in self.problem.runs),
        }
        return {c: of_widths.get(c, []) for c in Caution if of_widths.get(c) or of_all.get(c)}


def conclude(section: Section, max_gap: float | None, gap_of: str | None) -> list[Conclusions]:
    """Answers each problem of a section. Without `max_gap`, a sweep is asked nothing."""
    if study := section.study:
        max_gap = max_gap or study.max_gap
        if gap_of is None and study.gap_of in measures_of(section.metric):
            gap_of = study.gap_of
    if max_gap is None:
        return []
    question = Question(max_gap, section.metric, gap_of or AGGREGATE)
    problems = problems_of(section)
    judged = (run for p in problems for arm in p.widths for pair in arm.pairs for run in pair)
    unscored = [run for run in judged if math.isnan(run.score(question.column))]
    if unscored and question.gap_of != AGGREGATE:
        raise UserError(
            f"--gap_of={gap_of} needs the test scores of the clients' local models, and "
            f"{unscored[0].path} has none. Give --gap_of=aggregate, or train in a new folder with "
            "--score_local_models.",
            "local_models_not_scored",
        )
    return [Conclusions(section, problem, question) for problem in problems]
