"""Where another look, at more seeds or at another width, could change a verdict."""

import dataclasses
import math

import numpy as np

from analysis.inference import intervals
from analysis.inference.gaps import Gap
from analysis.inference.verdict import Verdict

MOST_NEW_WIDTHS = 2
_DRIFT = 0.15  # the chance that a mean moves farther than is allowed for


def open_gaps(verdict: Verdict, most_seeds: int) -> list[Gap]:
    """Returns the gaps that more seeds could settle, and so the verdict, narrowest first."""
    gaps = [gap for gap in verdict.finite if gap.sound]
    if verdict.measured:
        gaps = gaps[: gaps.index(verdict.measured)]
    wanting = (gap for gap in gaps if verdict.first_look and gap.seeds < most_seeds)
    return [gap for gap in wanting if _is_open(verdict, gap, most_seeds)]


def _is_open(verdict: Verdict, gap: Gap, most_seeds: int) -> bool:
    bound, interval = verdict.max_gap, verdict.interval(gap)
    if not interval.low <= bound <= interval.high:
        return False
    drift = gap.mean - intervals.mean_interval(gap.values, tail=_DRIFT).low

    def at_most_seeds(shift: float) -> intervals.Interval:
        values = dict(enumerate(np.resize(gap.values, most_seeds) + shift))
        return verdict.interval(dataclasses.replace(gap, by_seed=values))

    narrower = verdict.finite[: verdict.finite.index(gap)]
    may_pass = gap.learned and at_most_seeds(-drift).high < bound
    may_remain = gap is verdict.finite[-1] and at_most_seeds(drift).low > bound
    may_stop_vetoing = gap.mean - drift < bound < gap.mean and any(map(verdict.passes, narrower))
    return may_pass or may_remain or may_stop_vetoing


def new_width(verdict: Verdict, most_seeds: int) -> int | None:
    """Returns a wider width where the gap is falling but over the bound, or one between two."""
    gaps = [gap for gap in verdict.finite if gap.sound and gap.learned]
    if verdict.measured:
        return _between(verdict, gaps[: gaps.index(verdict.measured) + 1])
    if not gaps or gaps[-1] is not verdict.finite[-1]:
        return None
    widest = gaps[-1]
    falling = len(gaps) == 1 or widest.mean < gaps[0].mean
    resolvable = verdict.resolution(widest) < verdict.max_gap
    if not (falling and resolvable and widest.mean > verdict.max_gap):
        return None
    unsure = widest.seeds <= verdict.first_look and widest in open_gaps(verdict, most_seeds)
    return None if unsure else int(4 * widest.width_factor)


def _between(verdict: Verdict, gaps: list[Gap]) -> int | None:
    """The middle of the last two widths, if a gap halfway between theirs would meet the bound."""
    if len(gaps) < 2 or gaps[-1].width_factor < 4 * gaps[-2].width_factor:
        return None
    narrow, wide = gaps[-2:]
    half = verdict.interval(wide).high - wide.mean
    worst = max((narrow.mean + wide.mean) / 2, wide.mean) + 1.2 * half  # one more width widens it
    if worst > verdict.max_gap:
        return None
    return round(math.sqrt(narrow.width_factor * wide.width_factor))
