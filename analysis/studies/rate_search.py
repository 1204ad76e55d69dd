"""Searches an arm's rate, and its way's other values, on the validation rows of the split."""

import math
from collections.abc import Iterable, Sequence

from analysis import ways
from analysis.inference import constant_guess
from analysis.results import rate_choice
from analysis.results.rate_choice import Merit
from analysis.settings import Settings
from analysis.studies.planned_arm import PlannedArm
from analysis.studies.waiting import Results, each, need

LADDER = [float(f"{digit}e{power}") for power in range(-9, 7) for digit in (1, 3)]
_MOST_RATES = 14


def neighbours(rate: float, reach: int) -> list[float]:
    """The ladder's nearest rate, and `reach` more on each side of it."""
    index = min(range(len(LADDER)), key=lambda i: abs(math.log(LADDER[i] / rate)))
    return LADDER[max(index - reach, 0) : index + reach + 1]


def first_rate(settings: Settings) -> float:
    """The default rate, less what momentum adds to it."""
    default = settings.replace(eta0=None, learning_rate=None).rate(width=1)
    return neighbours(default * (1 - settings.momentum), 0)[0]


def values_of(arm: PlannedArm) -> dict[str, Sequence[object]]:
    return {name: arm.request.allowed.get(name, own) for name, own in arm.way.values.items()}


def search(arm: PlannedArm, start: float, results: Results) -> PlannedArm:
    """The arm at its best rate and values. Where every rate diverges, it has the lowest."""
    values, apart = values_of(arm), arm.way.own_rates
    arm = arm.but(values=arm.values | {name: own[0] for name, own in values.items()})

    def varied(arm: PlannedArm, name: str) -> list[PlannedArm]:
        return [arm.but(values=arm.values | {name: value}) for value in values[name]]

    rates = arm.request.allowed.get(arm.rate_flag, ())
    sets_length = arm.way is ways.OWN and len(arm.request.lengths) > 1
    if all(len(own) == 1 for own in (rates, *values.values())) and not sets_length:
        return arm.but(rate=rates[0])
    found = each(lambda own: _climb(own, start, results), varied(arm, apart) if apart else [arm])
    arm = _best(found, results) or found[0]
    for name in values:
        if name != apart:
            rivals = varied(arm, name)
            arm = _best(rivals, results, held=rivals[0]) or arm
    return arm


def lower(arm: PlannedArm, results: Results) -> PlannedArm | None:
    """The arm at the best rate under its own, at which a later seed has diverged."""
    rates = arm.request.allowed.get(arm.rate_flag, LADDER)
    under = [rate for rate in rates if rate < (arm.rate or 0)]
    if not (under and any(score is not None for _, score in arm.tried)):
        return None
    found = _climb(arm, under[-1], results, ceiling=under[-1])
    failed = [(rate, None) for rate, _ in arm.tried if rate > under[-1]]
    return found.but(tried=[*found.tried, *failed]) if _best([found], results) else None


def _climb(
    arm: PlannedArm, start: float, results: Results, ceiling: float = math.inf
) -> PlannedArm:
    """Tries the user's rates, or else the ladder's until the best has a tried one on each side.

    It leaves a rate only for a better one: on a plateau it would otherwise wander. Personal
    models do wander, as they cost little, and a bias may need a thousand times the shared rate.
    """
    allowed = arm.request.allowed.get(arm.rate_flag)
    tried: dict[float, PlannedArm] = {}
    near, held = allowed or neighbours(start, 1), None if allowed else neighbours(start, 0)[0]
    while wanted := {rate for rate in near if rate <= ceiling} - tried.keys():
        tried = {rate: tried.get(rate) or arm.but(rate=rate) for rate in sorted({*tried, *wanted})}
        best = _best(list(tried.values()), results, None if arm.base else tried.get(held or 0))
        held = best.rate if best else None
        if allowed or len(tried) >= _MOST_RATES:
            break
        if best is None or held is None:
            near = neighbours(min(tried), 2)[:2]
        elif _has_learned(best, results):
            near = neighbours(held, 1)
        else:  # the scores point nowhere
            near, held = neighbours(start, 3) + neighbours(held, 1), None
    merits = zip(tried, _merits(tried.values(), results, 1), strict=True)
    scores = [(rate, m.score if m and math.isfinite(m.score) else None) for rate, m in merits]
    return (best or tried[min(tried)]).but(tried=scores)


def merit(arm: PlannedArm, results: Results, replicates: int | None = None) -> Merit | None:
    """On the first few of the search's replicates, or on all."""
    runs = need(arm.search_cells()[:replicates], results)
    return rate_choice.merit(runs, arm.request.question.metric, arm.rounds)


def _merits(arms: Iterable[PlannedArm], results: Results, replicates: int) -> list[Merit | None]:
    return each(lambda arm: merit(arm, results, replicates), arms)


def _best(
    arms: Sequence[PlannedArm], results: Results, held: PlannedArm | None = None
) -> PlannedArm | None:
    """A race. The next replicate goes only to the arms that are level with the leader in score or
    in loss, and to none if `held` is level in both, or if no other is left."""
    metric, left, leader = arms[0].request.question.metric, arms, None
    for count in range(1, len(arms[0].search_cells()) + 1):
        merits = dict(zip(left, _merits(left, results, count), strict=True))
        leader = rate_choice.best(merits, metric)
        if leader is None or (top := merits[leader]) is None:  # all that were left have diverged
            others = [arm for arm in arms if arm not in left]
            return _best(others, results) if others else None
        behind = {arm: rate_choice.shortfalls(own, top, metric) for arm, own in merits.items()}
        if held in behind and not behind[held]:
            return held
        left = [arm for arm in left if behind[arm] < 2]
        if len(left) == 1:
            break
    return leader


def _has_learned(arm: PlannedArm, results: Results) -> bool:
    metric, own = arm.request.question.metric, merit(arm, results, 1)
    constant = constant_guess.constant_score(results[arm.search_cells()[0]], metric)
    assert own
    return not (own.score <= constant if metric.higher_is_better else own.score >= constant)
