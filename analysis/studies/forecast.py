"""How many runs a study takes, and roughly how long. No decision rests on it."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from analysis import ways
from analysis.results.load import Run
from analysis.studies.planned_arm import PlannedArm
from analysis.studies.request import Request
from tasks.settings import CLIENT_GROUPS

_GROWTH = 1.5  # of a round's time with the width, as an exponent
# Until runs have been timed here: a round at width factor 1, a run's set-up, and a new trace.
_ROUND_SECONDS, _SET_UP_SECONDS, _TRACE_SECONDS = 0.003, 0.4, 3.0


class Pace:
    """The seconds that runs take on this machine."""

    def __init__(self) -> None:
        self._per_round: dict[float, float] = {}  # by width factor
        self._beside_rounds: list[float] = []

    def observe(self, run: Run, seconds: float) -> None:
        """Takes a run's time. `seconds` are those of its whole job, if it ran in this call."""
        curve = run.curve("train_seconds").iloc[1:]  # the first rounds include compiling
        if len(curve) > 1 and not run.solved and math.isfinite(run.width_factor):
            per_round = (curve.iloc[-1] - curve.iloc[0]) / (curve.index[-1] - curve.index[0])
            self._per_round.setdefault(run.width_factor, per_round)
            if seconds > (in_rounds := per_round * curve.index[-1]):
                self._beside_rounds.append(seconds - in_rounds)

    def minutes(self, runs: Iterable[PlannedArm], workers: int, traces: float = 0) -> float:
        """Returns the time for one run of each of these arms, and for each worker's traces."""
        set_up, traced = _SET_UP_SECONDS, _SET_UP_SECONDS + _TRACE_SECONDS
        if len(self._beside_rounds) > 1:
            set_up, traced = np.quantile(self._beside_rounds, [0.25, 0.75])
        seconds = sum(set_up + self._training(arm) for arm in runs)
        return float(seconds / workers + traces * (traced - set_up)) / 60

    def _training(self, arm: PlannedArm) -> float:
        """Measured, or else scaled from the widest that is. The limit is taken to cost as much."""
        if arm.way in (ways.PERSONAL, ways.TREES) or arm.way.solves:
            return 0
        widest, seconds = max(self._per_round.items(), default=(1, _ROUND_SECONDS))
        growth = 1 if math.isinf(arm.width_factor) else (arm.width_factor / widest) ** _GROWTH
        return arm.rounds * self._per_round.get(arm.width_factor, seconds * max(growth, 0.25))


def forecast(
    request: Request, pace: Pace, workers: int, length: int, most: bool
) -> tuple[int, float]:
    """Returns the runs and the minutes that a study of this length takes, at least or at most."""
    runs, traces = list(_outline(request, length, most)), len(request.ways) + len(request.widths)
    return len(runs), pace.minutes(runs, workers, traces if most else traces / workers)


def _outline(request: Request, length: int, most: bool) -> Iterator[PlannedArm]:
    """The arm of each run, without the wider widths that the study may add."""
    finite, first = [k for k in request.widths if math.isfinite(k)], request.looks[0]
    for factor in request.widths:
        arm = PlannedArm(request, ways.OWN, factor, length)
        if most:
            count = (
                first if math.isinf(factor) else request.looks[-1] + request.lengths.index(length)
            )
        else:
            count = request.second_look if factor == finite[0] else first * request.names_runs
        yield from [arm] * (_searches(arm, most) + 2 * max(count, 1))
    usual = PlannedArm(request, ways.OWN, finite[-1 if most else 0], length)
    left_out = {ways.OWN, *(() if most and finite[1:] else ways.MESSAGES)}
    if not most:
        left_out |= {*ways.REMEDIES, ways.KERNEL_PERSONAL}
        left_out |= {ways.PERSONAL} if ways.SOLVED_PERSONAL in request.ways else set()
    yield from [usual] * (1 + CLIENT_GROUPS * most)  # the final fit, and new clients
    for way in request.ways.keys() - left_out:
        factor = 1 if way is ways.LINEAR else usual.width_factor
        arm = usual.but(way=way, width_factor=factor, base=usual if way is ways.PERSONAL else None)
        yield from [arm] * (_searches(arm, most) + (request.second_look if most else first))


def _searches(arm: PlannedArm, most: bool) -> int:
    """The runs of its search: 3 rates on one replicate, or 5 on all, and its other values."""
    rates = len(arm.given_rates) or (5 if most else 3)
    values, apart = arm.searched
    tried = rates + sum((len(v) - 1) * (rates if k == apart else 1) for k, v in values.items())
    if arm.way is ways.TREES or arm.way.solves or tried == len(arm.request.lengths) == 1:
        return 0
    return tried * (len(arm.search_cells()) if most else 1)
