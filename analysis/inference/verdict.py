"""From each width's gap to a verdict. docs/method.md gives the method and its limits."""

import dataclasses
import enum
import functools
import math
from collections.abc import Sequence

import numpy as np

from analysis.inference import intervals
from analysis.inference.gaps import Gap, rise
from analysis.inference.intervals import Interval
from analysis.results.arms import Arm
from analysis.results.question import Question

FARTHEST = 32  # times the widest width tried; a power law is not to be trusted beyond
_FALSE_MEASURED = 0.04  # under the promised 5%, as a study also chooses which widths to add
_FEWEST_WIDTHS = 3


class Kind(enum.StrEnum):
    MEASURED = "measured"
    EXTRAPOLATED = "extrapolated"
    UNSUPPORTED = "unsupported"


class Reason(enum.StrEnum):
    NOT_LEARNED = "not_learned"
    DIVERGED = "diverged"
    GAP_GROWS = "gap_grows"
    GAP_REMAINS = "gap_remains"
    TOO_NOISY = "too_noisy"
    TOO_FEW_RUNS = "too_few_runs"
    UNFINISHED = "unfinished"


@dataclasses.dataclass(frozen=True, eq=False)
class Verdict:
    """What the gaps of one problem allow, held against a bound.

    Attributes:
        gaps: Those with any result, narrowest first. An infinite width's has no say.
        first_look: Seeds were added from this many, by doubling, until the answer was clear. It
            is 0 where their number was fixed.
        settled: False while the rates or the length of the runs may still change.
    """

    gaps: Sequence[Gap]
    max_gap: float
    first_look: int = 0
    settled: bool = True

    @classmethod
    def of(
        cls, widths: Sequence[Arm], question: Question, first_look: int = 0, settled: bool = True
    ) -> "Verdict":
        ended = []
        for arm in widths:
            gap = Gap.of(arm, question.metric, question.column)
            if arm.lacks_a_fold(widths):
                gap = dataclasses.replace(gap, score=math.nan, control_score=math.nan)
            if gap.seeds or gap.diverged:
                ended.append(gap)
        return cls(ended, question.max_gap, first_look, settled)

    @functools.cached_property
    def finite(self) -> list[Gap]:
        return [gap for gap in self.gaps if math.isfinite(gap.width_factor)]

    @property
    def _tail(self) -> float:
        """Any width could give a false `measured`, so they share its chance (Bonferroni)."""
        return min(intervals.TAIL, _FALSE_MEASURED / max(len(self.finite), 1))

    def tail(self, seeds: int) -> float:
        """The chance of a miss on each side. Successive looks get ½, ¼, ⅛, ... of a width's."""
        if not self.first_look:  # the seeds were fixed, so there is one look
            return self._tail
        return self._tail * (self.first_look / (2 * max(seeds, self.first_look)))

    def resolution(self, gap: Gap) -> float:
        """The half-width of a gap's interval that no number of seeds would remove.

        All looks have the same test rows, which count once.
        """
        return gap.noise.margin(self._tail)

    def interval(self, gap: Gap) -> Interval:
        """The mean gap, with the noise of the seeds and of the test rows."""
        tail, shared = self.tail(gap.seeds), self.resolution(gap)
        interval = intervals.mean_interval(gap.values, tail=tail, shared=shared, skewed=True)
        return interval.within(gap.limits)

    def passes(self, gap: Gap) -> bool:
        """Whether a width meets the bound on its own evidence."""
        return gap.sound and gap.learned and self.interval(gap).high < self.max_gap

    @functools.cached_property
    def measured(self) -> Gap | None:
        """The narrowest that passes, with no wider finite width's mean over the bound."""
        for i, gap in enumerate(self.finite if self.settled else []):
            if self.passes(gap) and not any(w.mean > self.max_gap for w in self.finite[i + 1 :]):
                return gap
        return None

    @property
    def uncertain_narrower(self) -> list[Gap]:
        """The widths under the measured one whose mean gap meets the bound, unlike its interval."""
        named = self.measured.width_factor if self.measured else 0
        narrower = (gap for gap in self.finite if gap.width_factor < named and gap.sound)
        return [gap for gap in narrower if gap.mean < self.max_gap <= self.interval(gap).high]

    @property
    def kind(self) -> Kind:
        if self.reason:
            return Kind.UNSUPPORTED
        return Kind.MEASURED if self.measured else Kind.EXTRAPOLATED

    @property
    def reason(self) -> Reason | None:
        """Why it is unsupported, if it is."""
        return self._grounds[0]

    @property
    def subject(self) -> Gap | None:
        """The gap that it rests on: the measured one, or else the one to blame."""
        return self._grounds[1]

    @property
    def crossing(self) -> Interval | None:
        """The extrapolated width factor."""
        return self._fit if self.kind is Kind.EXTRAPOLATED else None

    @property
    def focus(self) -> Gap | None:
        """The width to use for now: the measured one, or else the widest with a sound gap."""
        ran = [gap for gap in self.finite if gap.seeds]
        return self.measured or next(reversed([gap for gap in ran if gap.sound] or ran), None)

    @property
    def smallest_bound(self) -> float:
        """The smallest resolvable bound that some width meets, rounded up to two digits; or 0."""
        floor = self.resolution(self.subject) if self.subject else 0.0
        gaps = [gap for gap in self.finite if gap.seeds]
        bounds = [
            max(self.interval(gap).high, floor, *(wider.mean for wider in gaps[i:]))
            for i, gap in enumerate(gaps)
            if gap.sound and gap.learned
        ]
        if (bound := min(bounds, default=0)) <= 0:
            return 0
        unit = 10 ** (math.floor(math.log10(bound)) - 1)
        return (math.floor(bound / unit) + 1) * unit

    @functools.cached_property
    def _grounds(self) -> tuple[Reason | None, Gap | None]:
        last, sound = next(reversed(self.finite), None), [g for g in self.finite if g.sound]
        if not self.settled:
            return Reason.UNFINISHED, None
        if self.measured:
            return None, self.measured
        if last is None:
            return Reason.TOO_FEW_RUNS, None
        if last.diverged:
            return Reason.DIVERGED, last
        if not (last.learned or last.control_learned):
            return Reason.NOT_LEARNED, last
        if not sound or (not last.sound and any(map(self.passes, sound))):
            return Reason.TOO_FEW_RUNS, last
        widest = sound[-1]
        if widest.mean > self.max_gap:
            if any(rise(other, widest).low > 0 for other in sound[:-1] if other.learned):
                return Reason.GAP_GROWS, widest
            if self._fit:
                return None, widest
        if self.interval(widest).low > self.max_gap:
            return Reason.GAP_REMAINS, widest
        return Reason.TOO_NOISY if widest.learned else Reason.NOT_LEARNED, widest

    @functools.cached_property
    def _fit(self) -> Interval | None:
        gaps = [gap for gap in self.finite if gap.sound and gap.learned]
        if len(gaps) < _FEWEST_WIDTHS:
            return None
        seeds = sorted(set.intersection(*(set(gap.by_seed) for gap in gaps)))
        if len(seeds) < 2:
            return None
        factors = [gap.width_factor for gap in gaps]
        values = [[gap.by_seed[seed] for gap in gaps] for seed in seeds]
        margins = np.array([gap.noise.margin() for gap in gaps])
        variances = np.square(margins / intervals.Noise(1).margin())
        factor = intervals.crossing(factors, values, self.max_gap, variances)
        widest, farthest = factors[-1], FARTHEST * factors[-1]
        if not (factor and widest < factor.value <= farthest):
            return None
        says_nothing = factor.low < widest and factor.high > farthest
        return None if says_nothing else factor
