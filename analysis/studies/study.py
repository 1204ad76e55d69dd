"""One call from a user's data to an answer: `study`."""

import dataclasses
import itertools
import logging
import math
import numbers
import shutil
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from analysis import ways
from analysis.reporting.page import Report, report
from analysis.reporting.text import phrases
from analysis.reporting.text.commands import as_flags
from analysis.results import question as questions
from analysis.results.publish import published
from analysis.results.study_file import RUNS, SEARCH, STUDY, StoredProblem, StoredStudy, read_study
from analysis.runs import identity
from analysis.runs.infinite_width import CACHE
from analysis.settings import Settings
from analysis.studies import differences, policy, rate_search
from analysis.studies.executor import Executor
from analysis.studies.forecast import forecast
from analysis.studies.planned_arm import Cell, PlannedArm
from analysis.studies.progress import Progress
from analysis.studies.request import Given, Request
from analysis.sweeps import dry_run, preflight
from analysis.sweeps.grid import Grid, warn_of_idle_flags
from analysis.workers.jobs import Sources
from analysis.workers.pool import open_pool
from tasks.task import load_task
from tff_wide import fields, machine, metrics
from tff_wide.data import cohort_size
from tff_wide.errors import UserError
from tff_wide.storage import files
from tff_wide.storage.manifest import MANIFEST
from tff_wide.storage.run_folder import CONFIG, RunFolder, find_runs

_LOG = logging.getLogger(__name__)
_MOST_WORKERS, _BYTES_PER_WORKER = 8, 2 * 10**9
_REHEARSED_ROUNDS = 20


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
        metric: The score. Default: accuracy; AUC where a label is rare; R² for regression.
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
    is_number = isinstance(minutes, numbers.Real) and not isinstance(minutes, bool)
    if not (is_number and 0 < minutes < math.inf):
        raise UserError(f"--minutes must be a finite number above 0, not {minutes!r}.")
    for_the_report = min(10 + minutes, 24 * minutes, 180)
    deadline = time.monotonic() + 60 * minutes - for_the_report
    given, root = Given(settings, grid or {}, seeds, max_rounds), fields.folder(output_dir)
    with open_pool(worker_count(workers, scheduler), scheduler) as pool:
        asked = ask(given, root, pool.sources, max_gap, metric, gap_of)
        machines = {k: v for k, v in {"workers": workers, "scheduler": scheduler}.items() if v}
        stored = dataclasses.replace(
            asked.stored, minutes=minutes, output_dir=str(output_dir), machines=as_flags(machines)
        )
        _conduct(asked._replace(stored=stored), root, preflight.Checks(pool), deadline, progress)
    return report(output_dir)


def worker_count(workers: int | None, scheduler: str | None) -> int:
    """Returns the user's number of local processes, or one for each core as memory allows."""
    if workers is not None or scheduler:
        return 1 if workers is None else workers
    return max(min(machine.cores(), _MOST_WORKERS, machine.memory_limit() // _BYTES_PER_WORKER), 1)


class Asked(NamedTuple):
    """A study before any run."""

    requests: list[Request]  # one for each non-IID setting
    kinds: list[Settings]  # between them, they point to all the data and code that it uses
    stored: StoredStudy  # its study.json
    earlier: StoredStudy | None  # the one that the folder holds


def ask(
    given: Given, root: Path, sources: Sources, max_gap: float, metric: str | None, gap_of: str
) -> Asked:
    """Reads the data and refuses what cannot be studied. A stored study keeps folds and metric."""
    questions.check(math.nan if max_gap is None else max_gap, gap_of)
    earlier = _earlier_study(root)
    begun = map(
        identity.stored_config,
        map(RunFolder, [*find_runs(root / SEARCH), *find_runs(root / RUNS)][:1]),
    )
    tasks = given.tasks(sources.of, earlier.folds if earlier else None, list(begun))
    scored = all(c.scores_local_models(cohort_size(task.data, c)) for c, task in tasks)
    if earlier and earlier.gap_of == questions.AGGREGATE != gap_of and not scored:
        raise UserError(
            f"--gap_of={gap_of} needs the scores of the local models, which the study in {root} "
            "did not take. Choose another --output_dir.",
            "local_models_not_scored",
        )
    kind = tasks[0][1].settings.task
    if metric is None and earlier and earlier.task == kind:
        metric = earlier.metric
    elif metric is None and gap_of == questions.AGGREGATE:
        counts = (task.class_counts.sum(axis=0) for _, task in tasks)
        metric = metrics.leading(kind, max(counts, key=lambda c: c.max() / c.sum())).name
        _LOG.info("The study judges by --metric=%s.", metric)
    question = questions.Question(max_gap, metrics.choose(metric, kind), gap_of)
    requests = [Request(given, cell, task, question) for cell, task in tasks]
    kinds = [request.settings for request in requests]
    kinds += [
        r.settings.replace(**r.ways[w]) for r in requests for w in r.ways if w in ways.MESSAGES
    ]
    for cell in kinds:
        if cell.sends_outputs and cell.anchors != "noise":
            load_task(cell, sources.of(cell))  # refuses bad anchors at once
    warn_of_idle_flags(kinds)
    facts = max_gap, question.metric.name, gap_of, kind, 0, given.flags(), given.grid_flags(), ""
    stored = StoredStudy(*facts, folds=max(request.folds for request in requests))
    return Asked(requests, kinds, stored, earlier)


def rehearse(
    given: Given, root: Path, workers: int, max_gap: float, metric: str | None, gap_of: str
) -> tuple[list[dry_run.Row], str]:
    """Returns a dry run of the first gaps, and a forecast from a few rounds in a scratch folder."""
    with open_pool(1, None) as pool, tempfile.TemporaryDirectory() as scratch:
        requests, arms = ask(given, root, pool.sources, max_gap, metric, gap_of).requests, []
        for request in requests:
            for factor in filter(math.isfinite, request.widths):
                arm = PlannedArm(request, ways.OWN, factor, request.lengths[0], count=1)
                rates = arm.given_rates or [rate_search.first_rate(request.settings)]
                arms.append(arm.but(rate=rates[0]))
        cells = {cell.name: cell.settings for arm in arms for cell in arm.cells()}
        rows = dry_run.plan_runs(cells, root / RUNS)
        if any(row.refusal for row in rows):
            return rows, ""
        executor = Executor(Path(scratch), preflight.Checks(pool), math.inf)
        short = [arm.but(length=min(arm.length, _REHEARSED_ROUNDS)) for arm in arms]
        executor.run([cell for arm in short for cell in arm.cells()], lambda: None)
    totals = []
    for end, most in ((0, False), (-1, True)):
        each = (forecast(r, executor.pace, workers, r.lengths[end], most) for r in requests)
        runs, minutes = map(sum, zip(*each, strict=True))
        totals.append(f"{runs:,} runs in {phrases.duration(minutes)}")
    text = f"The whole study takes at least {totals[0]} here, and at most {totals[1]}."
    if "width_factor" not in requests[0].fixed:
        text += " If the gap is still falling it adds up to two wider widths, which take longer."
    return rows, text


def _conduct(
    asked: Asked, root: Path, checks: preflight.Checks, deadline: float, progress: bool | None
) -> None:
    """Follows the policy. The deadline only cuts the sequence of its cells short."""
    requests, earlier, executor = asked.requests, asked.earlier, Executor(root, checks, deadline)

    def advance() -> tuple[list[policy.Plan], list[Cell]]:
        """Goes past the runs that are stored already."""
        while True:
            known = len(executor.results)
            plans = [policy.plan(r, executor.results) for r in requests]
            todo = executor.load([cell for plan in plans for cell in plan.cells])
            if len(executor.results) == known:
                return plans, todo

    plans, todo = advance()
    runs = {**preflight.stored_runs(root / SEARCH), **preflight.stored_runs(root / RUNS)}
    same_question = earlier and earlier.asked == asked.stored.asked
    answered = earlier and same_question and all(setting.complete for setting in earlier.settings)
    if answered and any(config.obstacle for config in runs.values()):
        return  # it cannot go on, and keeps its numbers
    checks.require_one_version(asked.kinds, root, runs, adds_runs=bool(todo))
    checks.pool.start(len(todo) if executor.has_time else 0)
    if todo and not runs:
        finite = ((r, factor) for r in requests for factor in r.widths if math.isfinite(factor))
        checks.require_growth(r.settings.replace(width_factor=factor) for r, factor in finite)
    measured = [differences.measure(request.task) for request in requests]
    with files.exclusive(root), Progress(progress) as shown:
        (root / CACHE).mkdir(exist_ok=True)  # so that both sweeps share features
        if earlier and not same_question:
            _keep_the_earlier_answer(root)
        while True:
            settings = [
                dataclasses.replace(_stored(r, plan, executor, checks.pool.size), differences=d)
                for r, plan, d in zip(requests, plans, measured, strict=True)
            ]
            (study := dataclasses.replace(asked.stored, settings=settings)).write(root)
            if not (todo and executor.has_time):
                break
            shown.recommend(study, executor.results)
            shown.announce(todo)
            executor.run(todo, shown.update)
            plans, todo = advance()
    if executor.failures and all(cell.arm.way.solves for cell in executor.results):
        raise UserError(next(iter(executor.failures.values())))


def _stored(request: Request, plan: policy.Plan, executor: Executor, workers: int) -> StoredProblem:
    """What the policy has decided, and if that is not all, what failed and how long is left."""
    if not plan.cells:
        return plan.decided
    pace, failures, length = executor.pace, executor.failures, plan.decided.rounds
    done = {(c.sweep, c.name): c.arm for c in executor.results if c.arm.request is request}
    spent = pace.minutes(done.values(), workers)
    due = pace.minutes((cell.arm for cell in plan.cells), workers)
    ends = (length, False), (length if plan.decided.settled else request.lengths[-1], True)
    totals = (forecast(request, pace, workers, *end)[1] for end in ends)
    return dataclasses.replace(
        plan.decided,
        failures={f"{c.sweep}/{c.name}": failures[c] for c in plan.cells if c in failures},
        minutes_left=[round(max(minutes - spent, due), 1) for minutes in totals],
    )


def _earlier_study(root: Path) -> StoredStudy | None:
    for name, kind in ((CONFIG, "a single run"), (MANIFEST, "a sweep")):
        if (root / name).exists():
            raise UserError(f"--output_dir={root} holds {kind}. A study needs a folder of its own.")
    stored, has_begun = read_study(root), (root / CACHE).is_dir()
    if stored is None and (root / STUDY).exists() and not has_begun:
        raise UserError(f"{root / STUDY} is not a study's. Choose another --output_dir.")
    return stored


def _keep_the_earlier_answer(root: Path) -> None:
    """Copies its report. Its runs stay where they are, so the earlier flags also bring it back."""
    if not published(root):
        report(root)
    folder = next(p for i in itertools.count(1) if not (p := root / "earlier" / str(i)).exists())
    folder.mkdir(parents=True)
    for name in published(root):
        shutil.copy(root / name, folder)
    _LOG.warning(
        "This folder's study had other flags. Its answer and report are kept in %s.", folder
    )
