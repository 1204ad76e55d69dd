"""Where more seeds or another width could change a verdict."""

import math

from analysis.inference.verdict import FIRST_SEEDS, Evidence, Judgement, Kind

MOST_SEEDS = 48
MOST_NEW_WIDTHS = 2


def more_seeds(judgement: Judgement) -> dict[float, int]:
    """By width factor, the seeds to have at the next look, for the widths that are still open."""
    verdict = judgement.verdict
    widths = [width for width in judgement.finite if width.sound]
    if verdict.kind is Kind.MEASURED and verdict.width:
        widths = widths[: widths.index(verdict.width)]
    return {
        width.width_factor: _next_look(len(width.gaps))
        for width in widths
        if judgement.adaptive and len(width.gaps) < MOST_SEEDS and _is_open(judgement, width)
    }


def _next_look(seeds: int) -> int:
    look = FIRST_SEEDS
    while look <= seeds:
        look *= 2
    return look


def _is_open(judgement: Judgement, width: Evidence) -> bool:
    """Whether the interval holds the bound, and more seeds would shrink it or settle it."""
    gap, floor = judgement.interval(width), judgement.resolution(width)
    half, distance = gap.high - gap.value, abs(gap.value - judgement.max_gap)
    return distance < half and (half > 1.15 * floor or distance > floor)


def new_width(judgement: Judgement) -> int | None:
    """A wider width where the gap is falling but still over the bound, or one between two."""
    verdict = judgement.verdict
    widths = [width for width in judgement.finite if width.sound and width.learned]
    if verdict.kind is Kind.MEASURED and verdict.width:
        return _between(judgement, widths[: widths.index(verdict.width) + 1])
    if not widths or widths[-1] is not judgement.finite[-1]:
        return None
    widest = widths[-1]
    falling = len(widths) == 1 or widest.mean < widths[0].mean
    resolvable = judgement.resolution(widest) < judgement.max_gap
    if not (falling and resolvable and widest.mean > judgement.max_gap):
        return None
    unsure = len(widest.gaps) <= FIRST_SEEDS and widest.width_factor in more_seeds(judgement)
    return None if unsure else int(4 * widest.width_factor)


def _between(judgement: Judgement, widths: list[Evidence]) -> int | None:
    """The middle of the last two widths, if a gap halfway between theirs would meet the bound."""
    if len(widths) < 2 or widths[-1].width_factor < 4 * widths[-2].width_factor:
        return None
    narrow, wide = widths[-2:]
    half = judgement.interval(wide).high - wide.mean
    worst = max((narrow.mean + wide.mean) / 2, wide.mean) + 1.2 * half  # one more width widens it
    if worst > judgement.max_gap:
        return None
    return round(math.sqrt(narrow.width_factor * wide.width_factor))
