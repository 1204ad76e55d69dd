"""`study --dry_run`: times a few rounds in a scratch folder, and forecasts the whole study."""

import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from analysis import ways
from analysis.results.study_file import RUNS
from analysis.studies import rate_search
from analysis.studies.executor import Executor
from analysis.studies.forecast import Forecast, forecast
from analysis.studies.planned_arm import PlannedArm
from analysis.studies.request import Given
from analysis.studies.study import ask
from analysis.sweeps.dry_run import plan_runs
from analysis.workers.pool import open_pool

if TYPE_CHECKING:
    import pandas as pd

_ROUNDS = 20


class Rehearsal(NamedTuple):
    """`plan_runs` for the first runs, and the least, the most, and the most with wider widths."""

    first_runs: "pd.DataFrame"
    forecasts: list[Forecast]


def rehearse(
    given: Given, root: Path, workers: int, max_gap: float, metric: str | None, gap_of: str
) -> Rehearsal:
    with open_pool(1, None) as pool, tempfile.TemporaryDirectory() as scratch:
        requests = ask(given, root, pool.sources, max_gap, metric, gap_of).requests
        arms = []
        for request in requests:
            for factor in filter(math.isfinite, request.widths):
                arm = PlannedArm(request, ways.OWN, factor, request.lengths[0], count=1)
                start = rate_search.first_rate(request.settings)
                arms.append(arm.but(rate=request.allowed.get(arm.rate_flag, [start])[0]))
        table = plan_runs({c.name: c.settings for arm in arms for c in arm.cells()}, root / RUNS)
        if any(table["refusal"]):
            return Rehearsal(table, [])
        executor = Executor(Path(scratch), pool, math.inf)
        short = [c for arm in arms for c in arm.but(length=min(arm.length, _ROUNDS)).cells()]
        executor.run(executor.prepare(short), lambda: None)
    totals = []
    for most, wider in ((False, False), (True, False), (True, True)):
        each = [
            forecast(
                request,
                executor.pace,
                workers,
                request.lengths[-1 if most else 0],
                most=most,
                wider=wider,
            )
            for request in requests
        ]
        totals.append(Forecast(*map(sum, zip(*each, strict=True))))
    return Rehearsal(table, totals)
