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
    arm = arm.but(values={name: own[0] for name, own in values.items()})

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
            arm = _best(varied(arm, name), results) or arm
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
    """Tries the user's rates, or else the ladder's until the best has a tried one on each side."""
    metric, allowed = arm.request.question.metric, arm.request.allowed.get(arm.rate_flag)
    merits: dict[float, Merit | None] = {}
    near, best = allowed or neighbours(start, 1), None
    while wanted := sorted({rate for rate in near if rate <= ceiling} - merits.keys()):
        merits |= zip(wanted, _merits([arm.but(rate=r) for r in wanted], results), strict=True)
        best = rate_choice.best(merits, metric)
        if allowed or len(merits) >= _MOST_RATES:
            break
        if best is None:
            near = neighbours(min(merits), 2)[:2]
        elif _has_learned(arm.but(rate=best), results):
            near = neighbours(best, 1)
        else:  # the scores point nowhere
            near = neighbours(start, 3) + neighbours(best, 1)
    scores = {rate: merit.score if merit else math.nan for rate, merit in sorted(merits.items())}
    tried = [(rate, None if math.isnan(score) else score) for rate, score in scores.items()]
    return arm.but(rate=best or min(merits), tried=tried)


def _merits(arms: Iterable[PlannedArm], results: Results) -> list[Merit | None]:
    def of(arm: PlannedArm) -> Merit | None:
        runs = need(arm.search_cells(), results)
        return rate_choice.merit(runs, arm.request.question.metric, arm.rounds)

    return each(of, arms)


def _best(arms: Sequence[PlannedArm], results: Results) -> PlannedArm | None:
    merits = dict(zip(arms, _merits(arms, results), strict=True))
    return rate_choice.best(merits, arms[0].request.question.metric)


def _has_learned(arm: PlannedArm, results: Results) -> bool:
    metric, (merit,) = arm.request.question.metric, _merits([arm], results)
    constant = constant_guess.constant_score(results[arm.search_cells()[0]], metric)
    assert merit
    return not (merit.score <= constant if metric.higher_is_better else merit.score >= constant)
