"""One call from a user's data to an answer: `study`."""

import dataclasses
import itertools
import logging
import math
import numbers
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tqdm

from analysis import ways
from analysis.reporting import publish
from analysis.reporting.page import Report, report
from analysis.reporting.text import of_study
from analysis.reporting.text.commands import as_flags
from analysis.results import question as questions
from analysis.results.question import Question
from analysis.results.study_file import RUNS, SEARCH, STUDY, StoredSetting, StoredStudy, read_study
from analysis.runs.infinite_width import CACHE
from analysis.settings import Settings
from analysis.studies import differences, policy
from analysis.studies.executor import Executor
from analysis.studies.forecast import Work, forecast
from analysis.studies.planned_arm import Cell
from analysis.studies.request import Given, Request
from analysis.sweeps import preflight
from analysis.sweeps.grid import Grid, idle_flags
from analysis.workers.pool import Sources, open_pool
from tasks.task import Task, load_task
from tff_wide import fields, machine, metrics
from tff_wide.errors import UserError
from tff_wide.storage import files
from tff_wide.storage.manifest import MANIFEST
from tff_wide.storage.run_folder import CONFIG

_LOG = logging.getLogger(__name__)
_MOST_WORKERS = 8
_BYTES_PER_WORKER = 2 * 10**9
_EARLIER = "earlier"  # holds the reports of calls with other flags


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
    progress: bool | None = None,
    max_rounds: int | None = None,
) -> Report:
    """Finds which model each client should use, and how much of the non-IID gap width removes.

    A complete study's answer depends on the data, the arguments and the seed, and not on `minutes`
    or `workers`. An unfinished one says so, and goes on when it is called again (docs/study.md).

    Args:
        settings: The data and the model. A setting that is not at its default is not searched.
        output_dir: Gets the runs, report.html and answer.json.
        max_gap: The gap that is acceptable, as a fraction: 0.01 is one point.
        minutes: The time for this call, its report included.
        metric: The score. Default: accuracy; AUC where a label is rare; the loss for regression.
        gap_of: Whose gap: aggregate, local or last_client.
        grid: Values for some settings, as in `sweep`. `{"rounds": [100]}` fixes a default.
        seeds: A fixed number of seeds, each on all folds. Default: as many as the answer needs.
        workers: Local processes. Default: one for each core, up to 8.
        scheduler: The address of a Dask scheduler, in place of local processes.
        progress: False is silent. By default there is a line for each stage, and in a terminal or
            a notebook a count of the runs.
        max_rounds: The longest runs that it may choose. Default: 400.

    Returns:
        The report, whose `answers` has an `Advice` for each non-IID setting.
    """
    deadline = time.monotonic() + _seconds_for_runs(minutes)
    given, root = Given(settings, grid or {}, seeds, max_rounds), fields.folder(output_dir)
    with open_pool(worker_count(workers, scheduler), scheduler) as pool:
        asked = ask(given, root, pool.sources, max_gap, metric, gap_of)
        machines = {k: v for k, v in {"workers": workers, "scheduler": scheduler}.items() if v}
        call = {"minutes": minutes, "output_dir": str(output_dir), "machines": as_flags(machines)}
        stored = dataclasses.replace(asked.stored, **call)  # type: ignore[arg-type]
        executor = Executor(root, pool, deadline)
        _conduct(asked._replace(stored=stored), root, executor, pool.size, progress)
    return report(output_dir)


class Asked(NamedTuple):
    """A study before any run: a request and its data for each setting, and its study.json."""

    requests: list[Request]
    tasks: list[Task[Settings]]
    stored: StoredStudy
    earlier: StoredStudy | None


def ask(
    given: Given, root: Path, sources: Sources, max_gap: float, metric: str | None, gap_of: str
) -> Asked:
    """Reads the data and refuses what cannot be studied. A stored study keeps folds and metric."""
    questions.check(math.nan if max_gap is None else max_gap, gap_of)
    earlier = _earlier_study(root)
    cells, tasks = zip(*given.tasks(sources.of, earlier.folds if earlier else None), strict=True)
    task = tasks[0].settings.task
    rare = any(questions.is_rare(own.class_counts.sum(axis=0)) for own in tasks)
    if metric is None and earlier and earlier.task == task:
        metric = earlier.metric
    elif metric is None and task == "classification" and gap_of == questions.AGGREGATE and rare:
        _LOG.warning(of_study.RARE_LABEL)
        metric = "auc"
    question = Question(max_gap, metrics.choose(metric, task), gap_of)
    requests = [given.request(*pair, question) for pair in zip(cells, tasks, strict=True)]
    sending = [] if "message" in requests[0].fixed else requests[0].ways.keys() & ways.MESSAGES
    for cell in (cell for cell in cells if sending and cell.anchors != "noise"):
        load_task(cell.replace(message="outputs"), sources.of(cell))  # refuses bad anchors at once
    for sentence in idle_flags([*cells, *(cells[0].replace(message=way.id) for way in sending)]):
        _LOG.warning(sentence)
    facts = max_gap, question.metric.name, gap_of, task, 0, given.flags(), given.grid_flags(), ""
    stored = StoredStudy(*facts, folds=max(request.folds for request in requests))
    return Asked(requests, list(tasks), stored, earlier)


def _conduct(
    asked: Asked, root: Path, executor: Executor, workers: int, progress: bool | None
) -> None:
    """Follows the policy. The deadline only cuts the sequence of its cells short."""

    def advance() -> tuple[list[policy.Plan], dict[Cell, Settings]]:
        """Goes past the runs that are stored already."""
        while True:
            plans, known = (
                [policy.plan(r, executor.results) for r in requests],
                len(executor.results),
            )
            todo = executor.prepare([cell for plan in plans for cell in plan.cells])
            if len(executor.results) == known:
                return plans, todo

    requests = asked.requests
    plans, todo = advance()
    stored = {**preflight.stored_runs(root / SEARCH), **preflight.stored_runs(root / RUNS)}
    if any(config.has_earlier_rows for config in stored.values()) and _is_answered(asked):
        return  # it keeps its numbers
    preflight.require_same_rows(root, stored)
    executor.start(len(todo))
    facts = [_facts(task) for task in asked.tasks]
    with files.exclusive(root), _Progress(progress) as shown:
        (root / CACHE).mkdir(exist_ok=True)  # so that both sweeps share features
        if asked.earlier and asked.earlier.asked != asked.stored.asked:
            _keep_the_earlier_answer(root)
        while True:
            settings = [
                dataclasses.replace(_stored(request, plan, executor, workers), **own)
                for request, plan, own in zip(requests, plans, facts, strict=True)
            ]
            dataclasses.replace(asked.stored, settings=settings).write(root)
            if not (todo and executor.has_time):
                break
            shown.announce(list(todo))
            executor.run(todo, shown.update)
            plans, todo = advance()
    if executor.failures and not executor.results:
        raise UserError(next(iter(executor.failures.values())))


def _is_answered(asked: Asked) -> bool:
    earlier = asked.earlier
    if earlier is None or earlier.asked != asked.stored.asked:
        return False
    return all(setting.complete for setting in earlier.settings)


def _facts(task: Task[Settings]) -> dict:
    return {
        "data": [task.summary],
        "warnings": list(task.warnings),
        "differences": differences.measure(task),
    }


def _stored(request: Request, plan: policy.Plan, executor: Executor, workers: int) -> StoredSetting:
    """What the policy has decided, and if that is not all, what failed and how long is left."""
    if not plan.cells:
        return plan.decided
    pace, failures = executor.pace, executor.failures
    done = {(c.sweep, c.name): Work.of(c) for c in executor.results if c.arm.request is request}
    spent, due = (pace.seconds(w) / workers / 60 for w in (done.values(), map(Work.of, plan.cells)))
    length = plan.decided.rounds
    longest = length if plan.decided.settled else request.lengths[-1]
    whole = (
        forecast(request, pace, workers, r, most=m) for r, m in ((length, False), (longest, True))
    )
    return dataclasses.replace(
        plan.decided,
        failures={f"{c.sweep}/{c.name}": failures[c] for c in plan.cells if c in failures},
        minutes_left=[round(max(own.minutes - spent, due), 1) for own in whole],
    )


class _Progress(tqdm.tqdm):
    """A line for each stage, and in a terminal or a notebook a count of the runs."""

    def __init__(self, wanted: bool | None) -> None:
        live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._silent, self._said = wanted is False, {""}
        super().__init__(unit=" runs", leave=False, disable=self._silent or not live)

    def announce(self, cells: Sequence[Cell]) -> None:
        for line in map(_stage, cells):
            if line not in self._said and not self._silent:
                self.write(line, file=sys.stderr)
            self._said.add(line)


def _stage(cell: Cell) -> str:
    arm = cell.arm
    if arm.way is not ways.OWN:
        return of_study.trying(arm.way, cell.settings.method.title)
    if cell.sweep == SEARCH:
        free = len(arm.request.allowed.get(arm.rate_flag, ())) != 1
        return of_study.searching(arm.width_factor, cell.rounds, free)
    seeds = len({seed for seed, _ in arm.request.replicates(arm.count)})
    return of_study.measuring(arm.width_factor, cell.rounds, seeds)


def _seconds_for_runs(minutes: float) -> float:
    """The rest is left for the report."""
    if isinstance(minutes, bool) or not (
        isinstance(minutes, numbers.Real) and 0 < minutes < math.inf
    ):
        raise UserError(f"--minutes must be a finite number above 0, not {minutes!r}.")
    return 60 * minutes - min(10 + minutes, 24 * minutes, 180)


def worker_count(workers: int | None, scheduler: str | None) -> int:
    """The user's number of local processes, or one for each core as far as memory allows."""
    if workers is not None or scheduler:
        return 1 if workers is None else workers
    return max(min(machine.cores(), _MOST_WORKERS, machine.memory_limit() // _BYTES_PER_WORKER), 1)


def _earlier_study(root: Path) -> StoredStudy | None:
    for name, kind in ((CONFIG, "a single run"), (MANIFEST, "a sweep")):
        if (root / name).exists():
            raise UserError(f"--output_dir={root} holds {kind}. A study needs a folder of its own.")
    stored = read_study(root)
    if stored is None and (root / STUDY).exists() and not (root / SEARCH).is_dir():
        raise UserError(f"{root / STUDY} is not a study's. Choose another --output_dir.")
    return stored


def _keep_the_earlier_answer(root: Path) -> None:
    """Its runs stay where they are, so the earlier flags also bring it back."""
    if not publish.published(root):
        report(root)
    folder = next(
        path for i in itertools.count(1) if not (path := root / _EARLIER / str(i)).exists()
    )
    folder.mkdir(parents=True)
    for name in publish.published(root):
        shutil.copy(root / name, folder)
    _LOG.warning(of_study.kept(folder))
