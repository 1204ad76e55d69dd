"""From each width's gaps to a verdict. docs/study.md gives the method and its limits."""

import dataclasses
import enum
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from analysis.inference import intervals
from analysis.inference.intervals import Interval

FIRST_SEEDS = 3  # a study looks at its results at this many seeds, and at each doubling
_FALSE_MEASURED = 0.04  # under the promised 5%, as a study also chooses which widths to add
_FEWEST_WIDTHS = 3
FARTHEST = 32  # times the widest width tried; a power law is not to be trusted beyond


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


@dataclasses.dataclass(frozen=True, eq=False)
class Evidence:
    """What the runs of one width show.

    Attributes:
        gaps: By seed, for the seeds whose two runs finished.
        test_variance: The variance that the test set's rows give to the mean gap.
        diverged: The number of seeds that diverged.
        learned, control_learned: Whether those runs clearly beat a constant guess.
    """

    width_factor: float
    gaps: Mapping[int, float]
    test_variance: float
    diverged: int = 0
    learned: bool = True
    control_learned: bool = True

    @property
    def mean(self) -> float:
        return float(np.mean(list(self.gaps.values()))) if self.gaps else math.nan

    @property
    def sound(self) -> bool:
        """Whether its gap has an interval and a meaning."""
        return len(self.gaps) > 1 and not self.diverged and (self.learned or self.control_learned)


class Verdict(NamedTuple):
    """A verdict.

    Attributes:
        width: The width that it rests on: the measured one, or else the one to blame.
        crossing: The extrapolated width factor.
    """

    kind: Kind
    reason: Reason | None = None
    width: Evidence | None = None
    crossing: Interval | None = None


@dataclasses.dataclass(frozen=True)
class Judgement:
    """The widths of one setting, held against a bound.

    Attributes:
        widths: Narrowest first. An infinite one gets an interval, and has no say.
        adaptive: Whether seeds were added until the answer was clear.
    """

    widths: Sequence[Evidence]
    max_gap: float
    adaptive: bool = False

    @property
    def finite(self) -> list[Evidence]:
        """The finite widths that have any result."""
        ended = (width for width in self.widths if width.gaps or width.diverged)
        return [width for width in ended if math.isfinite(width.width_factor)]

    @property
    def _tail(self) -> float:
        """Any width could give a false `measured`, so they share its chance (Bonferroni)."""
        return min(intervals.TAIL, _FALSE_MEASURED / max(len(self.finite), 1))

    def resolution(self, width: Evidence) -> float:
        """The half-width of a gap's interval that no number of seeds would remove."""
        return intervals.margin_of_rows(width.test_variance, self._tail)

    def interval(self, width: Evidence) -> Interval:
        """The mean gap, with the noise of the seeds and of the test set.

        Each look at more seeds is another chance to err, so the looks at 3, 6, 12, ... seeds get
        ½, ¼, ⅛, ... of the width's share. All looks have the same test rows, which count once.
        """
        gaps = list(width.gaps.values())
        share = FIRST_SEEDS / (2 * max(len(gaps), FIRST_SEEDS)) if self.adaptive else 1
        return intervals.mean_interval(gaps, tail=share * self._tail, shared=self.resolution(width))

    def passes(self, width: Evidence) -> bool:
        """Whether a width meets the bound on its own evidence."""
        return width.sound and width.learned and self.interval(width).high < self.max_gap

    def wider_over(self, width: Evidence) -> list[Evidence]:
        """The wider finite widths whose mean gap is over the bound."""
        wider = (other for other in self.finite if other.width_factor > width.width_factor)
        return [other for other in wider if other.mean > self.max_gap]

    @functools.cached_property
    def verdict(self) -> Verdict:
        for width in self.finite:
            if self.passes(width) and not self.wider_over(width):
                return Verdict(Kind.MEASURED, width=width)
        if not self.finite:
            return Verdict(Kind.UNSUPPORTED, Reason.TOO_FEW_RUNS)
        last = self.finite[-1]
        if last.diverged:
            return Verdict(Kind.UNSUPPORTED, Reason.DIVERGED, last)
        if not (last.learned or last.control_learned):
            return Verdict(Kind.UNSUPPORTED, Reason.NOT_LEARNED, last)
        sound = [width for width in self.finite if width.sound]
        if not sound or (not last.sound and any(map(self.passes, sound))):
            return Verdict(Kind.UNSUPPORTED, Reason.TOO_FEW_RUNS, last)
        return self._beyond(sound)

    def _beyond(self, sound: list[Evidence]) -> Verdict:
        """The verdict where some widths have an interval, and none is measured."""
        widest = sound[-1]
        if widest.mean > self.max_gap:
            if any(rise(other, widest).low > 0 for other in sound[:-1] if other.learned):
                return Verdict(Kind.UNSUPPORTED, Reason.GAP_GROWS, widest)
            if crossing := self._crossing([width for width in sound if width.learned]):
                return Verdict(Kind.EXTRAPOLATED, width=widest, crossing=crossing)
        if self.interval(widest).low > self.max_gap:
            return Verdict(Kind.UNSUPPORTED, Reason.GAP_REMAINS, widest)
        reason = Reason.TOO_NOISY if widest.learned else Reason.NOT_LEARNED
        return Verdict(Kind.UNSUPPORTED, reason, widest)

    def _crossing(self, widths: list[Evidence]) -> Interval | None:
        if len(widths) < _FEWEST_WIDTHS:
            return None
        seeds = sorted(set.intersection(*(set(width.gaps) for width in widths)))
        if len(seeds) < 2:
            return None
        factors = [width.width_factor for width in widths]
        gaps = [[width.gaps[seed] for width in widths] for seed in seeds]
        variances = np.array([width.test_variance for width in widths])
        found = intervals.crossing(factors, gaps, self.max_gap, variances)
        widest, farthest = factors[-1], FARTHEST * factors[-1]
        if not (found and widest < found.value <= farthest):
            return None
        says_nothing = found.low < widest and found.high > farthest
        return None if says_nothing else found


def rise(first: Evidence, second: Evidence) -> Interval:
    """The second width's gap minus the first's, paired by seed, with its 95% interval.

    Both are scored on the same rows, so the difference is given the larger of their test noises.
    """
    changes = [second.gaps[seed] - gap for seed, gap in first.gaps.items() if seed in second.gaps]
    margin = intervals.margin_of_rows(max(first.test_variance, second.test_variance))
    return intervals.mean_interval(changes, shared=margin)
