"""One call from a user's data to an answer: `study`."""

import logging
import math
import numbers
import time
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import tqdm

from analysis.reporting.page import Report, report
from analysis.results import question as questions
from analysis.results.question import Question
from analysis.results.study_file import RECORD, RUNS, SEARCH, Inquiry, StudyRecord, read_record
from analysis.settings import Settings
from analysis.studies import recipes
from analysis.studies.investigation import Investigation
from analysis.studies.lab import Lab
from analysis.studies.request import Given
from analysis.studies.tuning import first_rate
from analysis.sweeps.dry_run import plan_runs
from analysis.sweeps.grid import Grid, idle_flags
from analysis.workers.pool import Sources, open_pool
from tasks.task import load_task
from tff_wide import fields, machine, metrics
from tff_wide.errors import UserError
from tff_wide.storage import files
from tff_wide.storage.manifest import MANIFEST
from tff_wide.storage.run_folder import CONFIG

_LOG = logging.getLogger(__name__)
_MOST_WORKERS = 8
_BYTES_PER_WORKER = 2 * 10**9


class Options(NamedTuple):
    """The arguments of `study` of these names."""

    max_gap: float
    minutes: float
    metric: str | None
    gap_of: str
    workers: int | None
    scheduler: str | None
    progress: bool
    began: float  # the `time.monotonic()` from which the minutes count


def study(
    settings: Settings,
    output_dir: str | Path,
    *,
    max_gap: float = 0.01,
    minutes: float = 10,
    metric: str | None = None,
    gap_of: str = "aggregate",
    grid: Grid | None = None,
    seeds: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> Report:
    """Finds how much of the non-IID gap width removes, and what remains (docs/study.md).

    It searches each width's rate, trains until the curves are flat, runs the baselines, adds seeds
    and widths, and tries remedies, as far as its time allows. Called again, it goes on.

    Args:
        settings: The data and the model. A setting that is not at its default is not searched.
        output_dir: Gets the runs, report.html and answer.json.
        max_gap: The gap that is acceptable, as a fraction: 0.01 is one point.
        minutes: The time for this call, its report included.
        metric: The score. Default: accuracy, or the loss for regression.
        gap_of: Whose gap: aggregate, local or last_client.
        grid: Values for some settings, as in `sweep`. `{"rounds": [100]}` fixes a default.
        seeds: A fixed number of seeds. Default: as many as the answer needs.
        workers: Local processes. Default: one for each core, up to 8.
        scheduler: The address of a Dask scheduler, in place of local processes.
        progress: Whether to show a count of the runs.

    Returns:
        The report, whose `answers` has an `Advice` for each non-IID setting.
    """
    options = Options(
        max_gap, minutes, metric, gap_of, workers, scheduler, progress, time.monotonic()
    )
    conduct(Given(settings, grid or {}, seeds), output_dir, options)
    return report(output_dir)


def conduct(given: Given, output_dir: str | Path, options: Options) -> None:
    """`study` without its report, for which it leaves time."""
    max_gap, minutes, metric, gap_of, workers, scheduler, progress, began = options
    end, clocks = began + _seconds(minutes), (time.monotonic(), time.thread_time())
    questions.check(math.nan if max_gap is None else max_gap, gap_of)
    root = fields.folder(output_dir)
    earlier = _earlier_record(root)
    with (
        open_pool(worker_count(workers, scheduler), scheduler) as pool,
        tqdm.tqdm(unit=" runs", leave=False, disable=None if progress else True) as counter,
    ):
        lab = Lab(root, pool, end, counter)
        requests = given.requests(lab.source)
        tasks = {load_task(r.settings, lab.source(r.settings)).settings.task for r in requests}
        if len(tasks) > 1:
            raise UserError("--grid mixes classification and regression. Study each on its own.")
        question = Question(max_gap, metrics.choose(metric, task := tasks.pop()), gap_of)
        flags, grid = given.flags(), given.grid_flags()
        record = StudyRecord(
            max_gap, question.metric.name, gap_of, task, minutes, flags, grid, str(output_dir), []
        )
        kept = _still_holding(earlier, record)
        work = [Investigation(lab, r, question, kept.get(r.title)) for r in requests]
        for sentence in idle_flags([request.settings for request in requests]):
            _LOG.warning(sentence)

        def save() -> None:
            record.inquiries = [investigation.inquiry for investigation in work]
            record.write(root)

        end -= _kept_for_the_report(minutes, *clocks)
        with files.exclusive(root):
            save()
            for done, investigation in enumerate(work):
                lab.deadline = time.monotonic() + (end - time.monotonic()) / (len(work) - done)
                _LOG.info("%s: %s", investigation.inquiry.setting, investigation.inquiry.data[-1])
                investigation.run(save)


def plan(given: Given, output_dir: str | Path, workers: int) -> pd.DataFrame:
    """`plan_runs` for one seed of the first widths, at the first rate and length."""
    root = fields.folder(output_dir)
    cells: recipes.Cells = {}
    _earlier_record(root)
    for request in given.requests(Sources().of):
        settings = request.settings
        for factor in filter(math.isfinite, request.widths):
            recipe = recipes.width(request, factor)
            rate = (recipe.allowed_rates or [first_rate(settings)])[0]
            cells |= recipe.trial_cells(rate, settings.rounds, request.first_seeds(1)[0])
    share = machine.thread_share(workers)
    return plan_runs(
        {k: c.replace(threads=c.threads or share) for k, c in cells.items()}, root / RUNS
    )


def _seconds(minutes: float) -> float:
    if isinstance(minutes, bool) or not (
        isinstance(minutes, numbers.Real) and 0 < minutes < math.inf
    ):
        raise UserError(f"--minutes must be a finite number above 0, not {minutes!r}.")
    return 60 * float(minutes)


def _kept_for_the_report(minutes: float, wall: float, cpu: float) -> float:
    """Seconds. A busy machine gets more, judged by how the two clocks ran since these readings."""
    busy = (time.monotonic() - wall) / max(time.thread_time() - cpu, 1e-3)
    return min((6 + minutes) * min(max(busy, 1), 4), 0.4 * 60 * minutes, 180)


def worker_count(workers: int | None, scheduler: str | None) -> int:
    """The user's number of local processes, or one for each core as far as memory allows."""
    if workers is not None or scheduler:
        return 1 if workers is None else workers
    return max(min(machine.cores(), _MOST_WORKERS, machine.memory_limit() // _BYTES_PER_WORKER), 1)


def _earlier_record(root: Path) -> StudyRecord | None:
    for name, kind in ((CONFIG, "a single run"), (MANIFEST, "a sweep")):
        if (root / name).exists():
            raise UserError(f"--output_dir={root} holds {kind}. A study needs a folder of its own.")
    record = read_record(root)
    if record is None and (root / RECORD).exists() and not (root / SEARCH).is_dir():
        raise UserError(f"{root / RECORD} is not a study's. Choose another --output_dir.")
    return record


def _still_holding(earlier: StudyRecord | None, record: StudyRecord) -> dict[str, Inquiry]:
    """The earlier decisions by setting. Under other flags they are made anew."""
    names = ("metric", "flags", "grid")
    if earlier is None or any(getattr(earlier, name) != getattr(record, name) for name in names):
        return {}
    return {inquiry.setting: inquiry for inquiry in earlier.inquiries}
