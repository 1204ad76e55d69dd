"""How many runs a study takes, and roughly how long. No decision rests on it."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from analysis import ways
from analysis.results.load import Run
from analysis.studies import looks, rate_search
from analysis.studies.planned_arm import Cell, PlannedArm
from analysis.studies.request import Request

_FEWEST_RATES, _USUAL_RATES = 3, 5
_GROWTH = 1.5  # of a round's time with the width, as an exponent
# Until runs have been timed here: a round at width factor 1, a run's set-up, and a new trace.
_GUESSED_SECONDS = 0.003, 0.4, 3.0


class Work(NamedTuple):
    """Some runs that are alike."""

    width_factor: float
    rounds: int
    runs: int

    @classmethod
    def of(cls, cell: Cell) -> "Work":
        trains = cell.arm.way not in (ways.PERSONAL, ways.TREES)
        return cls(cell.arm.width_factor, cell.rounds * trains, 1)


@dataclasses.dataclass
class Pace:
    """The seconds that runs take on this machine."""

    _per_round: dict[float, float] = dataclasses.field(default_factory=dict)
    _beside_rounds: list[float] = dataclasses.field(default_factory=list)

    def observe(self, run: Run, seconds: float | None) -> None:
        """`seconds` are those of the whole job, if it ran in this call."""
        curve = run.curve("train_seconds").iloc[1:]  # the first rounds include compiling
        if len(curve) > 1:
            per_round = (curve.iloc[-1] - curve.iloc[0]) / (curve.index[-1] - curve.index[0])
            self._per_round.setdefault(run.width_factor, per_round)
            if seconds and seconds > (in_rounds := per_round * curve.index[-1]):
                self._beside_rounds.append(seconds - in_rounds)

    def seconds(self, work: Iterable[Work]) -> float:
        """On one worker that has traced them already."""
        set_up, _ = self._overheads()
        return sum(runs * (set_up + rounds * self._round(k)) for k, rounds, runs in work)

    @property
    def trace(self) -> float:
        return self._overheads()[1]

    def _overheads(self) -> tuple[float, float]:
        if len(self._beside_rounds) < 2:
            return _GUESSED_SECONDS[1:]
        usual = statistics.median_low(self._beside_rounds)
        slow = [seconds for seconds in self._beside_rounds if seconds >= 2 * usual]
        return usual, statistics.median_low(slow) - usual if slow else 0.0

    def _round(self, factor: float) -> float:
        """Measured, or else scaled from the widest that is. The limit is taken to cost as much."""
        known = {k: s for k, s in self._per_round.items() if math.isfinite(k)}
        widest, seconds = max(known.items(), default=(1, _GUESSED_SECONDS[0]))
        growth = 1 if math.isinf(factor) else (factor / widest) ** _GROWTH
        return self._per_round.get(factor, seconds * max(growth, 0.25))


class Forecast(NamedTuple):
    """A whole study's runs and minutes."""

    runs: int
    minutes: float


def forecast(
    request: Request, pace: Pace, workers: int, length: int, *, most: bool, wider: bool = False
) -> Forecast:
    """The least that a study of runs of this length takes, or the most.

    The most is without the wider widths that it may add, unless `wider` asks for them too.
    """
    work = list(_outline(request, length, most, wider))
    traces = len(request.ways) + len(request.widths) + 4  # personal parts, and starting up
    seconds = pace.seconds(work) / workers + traces * pace.trace * (1 if most else 1 / workers)
    return Forecast(sum(runs for _, _, runs in work), seconds / 60)


def _outline(request: Request, length: int, most: bool, wider: bool) -> Iterator[Work]:
    finite = [factor for factor in request.widths if math.isfinite(factor)]
    first, second = request.looks[0], max(request.looks[:2])
    doublings = request.lengths.index(length)

    def searches(arm: PlannedArm) -> int:
        free = _USUAL_RATES + doublings * (arm.way is ways.OWN) if most else _FEWEST_RATES
        rates = len(request.allowed.get(arm.rate_flag, ())) or free
        values = rate_search.values_of(arm)
        rates *= len(values.pop(arm.way.own_rates or "", [None]))
        count = rates + sum(len(own) - 1 for own in values.values())
        idle = arm.way is ways.TREES or (count == 1 and len(request.lengths) == 1)
        raced = not most and arm.way is not ways.OWN  # the first replicate may decide
        return 0 if idle else count * (1 if raced else len(arm.search_cells()))

    added = [finite[-1] * 4 ** (i + 1) for i in range(looks.MOST_NEW_WIDTHS)]
    for factor in (
        *request.widths,
        *(added if wider and "width_factor" not in request.fixed else []),
    ):
        arm = PlannedArm(request, ways.OWN, factor, length, 1)
        count = request.looks[-1] if most else second if factor == finite[0] else first
        count = first if math.isinf(factor) else count
        lone = not (most or factor == finite[0] or request.names_runs)
        yield Work(factor, length, searches(arm) + 2 * (1 if lone else count))
    yield from (Work(k, request.lengths[0], 2) for k in finite if most and doublings)
    own = PlannedArm(request, ways.OWN, finite[-1 if most else 0], length, 1)
    yield Work(finite[0], request.lengths[0], 2 * most)
    left_out = (ways.OWN, *(() if most and finite[1:] else ways.MESSAGES))
    for way in (way for way in request.ways if way not in left_out):
        factor = 1 if way is ways.LINEAR else own.width_factor
        arm = own.but(way=way, width_factor=factor, base=own if way is ways.PERSONAL else None)
        runs = searches(arm) + (second if most or way is ways.ALONE else first)
        yield Work.of(arm.search_cells()[0])._replace(runs=runs)
