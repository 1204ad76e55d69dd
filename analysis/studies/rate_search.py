"""Searches an arm's rate, and its way's other values, on the validation rows of the split."""

import math
from collections.abc import Sequence
from typing import Any

from analysis import ways
from analysis.inference import convergence
from analysis.results import rate_choice
from analysis.settings import Settings
from analysis.studies.planned_arm import PlannedArm, Results, each, need

LADDER = [float(f"{digit}e{power}") for power in range(-9, 7) for digit in (1, 3)]
_MOST_RATES = 14


def neighbours(rate: float, reach: int) -> list[float]:
    """Returns the ladder's nearest rate, and `reach` more on each side of it."""
    index = min(range(len(LADDER)), key=lambda i: abs(math.log(LADDER[i] / rate)))
    return LADDER[max(index - reach, 0) : index + reach + 1]


def first_rate(settings: Settings) -> float:
    """Returns the default rate, less what momentum adds to it."""
    default = settings.replace(eta0=None, learning_rate=None).rate(width=1)
    return neighbours(default * (1 - settings.momentum), 0)[0]


def search(arm: PlannedArm, start: float, results: Results) -> PlannedArm:
    """Returns the arm at its best rate and values. Where every rate diverges, it has the lowest."""
    values, apart = arm.searched
    arm = arm.but(values=arm.values | {name: options[0] for name, options in values.items()})

    def varied(arm: PlannedArm, name: str) -> list[PlannedArm]:
        return [arm.but(values=arm.values | {name: value}) for value in values[name]]

    sets_length = arm.way is ways.OWN and len(arm.request.lengths) > 1
    if not sets_length and all(len(one) == 1 for one in (arm.given_rates, *values.values())):
        return arm.but(rate=arm.given_rates[0])

    def climb(one: PlannedArm) -> PlannedArm:
        """A step's size is about the rate times the clip."""
        clip: Any = one.values["privacy_clip"] if apart == "privacy_clip" else 1
        return _climb(one, start / clip, results)

    tuned = each(climb, varied(arm, apart) if apart else [arm])
    arm = _race(tuned, results) or tuned[0]
    for name in (name for name in values if name != apart):
        rivals = varied(arm, name)
        arm = _race(rivals, results, held=rivals[0]) or arm
    return arm


def lower(arm: PlannedArm, results: Results) -> PlannedArm | None:
    """Returns the arm at the best rate under its own, at which a later seed has diverged."""
    under = [rate for rate in arm.given_rates or LADDER if rate < (arm.rate or 0)]
    if not (under and any(score is not None for _, score in arm.tried)):
        return None
    lowered = _climb(arm, under[-1], results, ceiling=under[-1])
    failed = [(rate, None) for rate, _ in arm.tried if rate > under[-1]]
    return lowered.but(tried=[*lowered.tried, *failed]) if _race([lowered], results) else None


def merit(arm: PlannedArm, results: Results, count: int | None = None) -> rate_choice.Merit | None:
    """Returns how the arm did on the first `count` of the search's replicates, or on all."""
    runs = need(arm.search_cells()[:count], results)
    return rate_choice.merit(runs, arm.request.question.metric, arm.rounds)


def _climb(
    arm: PlannedArm, start: float, results: Results, ceiling: float = math.inf
) -> PlannedArm:
    """Tries the user's rates, or else the ladder's until the best has a tried one on each side.

    It leaves a rate only for a better one: on a plateau it would otherwise wander. Personal
    models do wander, as they cost little, and a bias may need a thousand times the shared rate.
    """
    tried: dict[float, PlannedArm] = {}
    near = arm.given_rates or neighbours(start, 1)
    held = None if arm.given_rates else neighbours(start, 0)[0]
    while wanted := {rate for rate in near if rate <= ceiling} - tried.keys():
        tried = {rate: arm.but(rate=rate) for rate in sorted({*tried, *wanted})}
        best = _race(list(tried.values()), results, None if arm.base else tried.get(held or 0))
        held = best.rate if best else None
        if arm.given_rates or len(tried) >= _MOST_RATES:
            break
        if best is None or held is None:  # all have diverged
            near = neighbours(min(tried), 2)[:2]
        elif _has_learned(best, results):
            near = neighbours(held, 1)
        else:  # the scores point nowhere
            near, held = neighbours(start, 3) + neighbours(held, 1), None
    merits = {rate: merit(rival, results, 1) for rate, rival in tried.items()}
    scores = [(r, m.score if m and math.isfinite(m.score) else None) for r, m in merits.items()]
    return (best or tried[min(tried)]).but(tried=scores)


def _race(
    arms: Sequence[PlannedArm], results: Results, held: PlannedArm | None = None
) -> PlannedArm | None:
    """Returns the best arm, or `held` once that is level with the leader in score and in loss.

    The next replicate goes only to the arms that are level with the leader in one of those.
    """
    metric, left, leader = arms[0].request.question.metric, arms, None
    for count in range(1, len(arms[0].search_cells()) + 1):
        need([cell for arm in left for cell in arm.search_cells()[:count]], results)
        merits = {arm: merit(arm, results, count) for arm in left}
        leader = rate_choice.best(merits, metric)
        if leader is None or (top := merits[leader]) is None:  # all that were left have diverged
            others = [arm for arm in arms if arm not in left]
            return _race(others, results) if others else None
        behind = {arm: rate_choice.shortfalls(merits[arm], top, metric) for arm in left}
        if held in behind and not behind[held]:
            return held
        left = [arm for arm in left if behind[arm] < 2]
        if len(left) == 1:
            break
    return leader


def _has_learned(arm: PlannedArm, results: Results) -> bool:
    metric, first = arm.request.question.metric, merit(arm, results, 1)
    constant = convergence.constant_score(results[arm.search_cells()[0]], metric)
    assert first
    return not (first.score <= constant if metric.higher_is_better else first.score >= constant)
