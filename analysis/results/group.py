"""Groups stored runs into sweeps and studies, and reduces each finished run to one row."""

import dataclasses
import functools
import logging
import math
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from analysis.results import variants
from analysis.results.load import Run, load_runs, require_runs
from analysis.results.question import MEASURES
from analysis.results.study_file import RECORD, RUNS, SEARCH, Role, StudyRecord, read_record
from tff_wide import metrics
from tff_wide.errors import UserError
from tff_wide.metrics import Metric
from tff_wide.storage.status import State

_LOG = logging.getLogger(__name__)
COSTS = ("bytes_communicated", "train_flops", "train_seconds")

# The quantities that Theorems 1 and 2 bound, and their companions.
QUANTITIES = {
    "model_divergence": "model divergence",
    "parameter_drift": "parameter drift",
    "client_disagreement": "client disagreement in outputs",
    "ntk_drift_absolute": "global NTK drift, absolute",
    "ntk_drift": "global NTK drift, relative",
    "local_ntk_drift_absolute": "local NTK drift, absolute",
    "local_ntk_drift": "local NTK drift, relative",
    "linearization_gap": "linearization gap",
    "local_linearization_gap": "local linearization gap",
    "width_error": "width error",
    "local_step_error": "local-step error",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Section:
    """The runs that share a folder. Runs are compared only within a variant and a split.

    Attributes:
        name: The folder's path under the one that was loaded.
        stored: Its runs, copies included. Of a study, only the widths at their chosen rates.
        metric_name: The value of --metric.
        study: The record of the study, if it is one.
        beside: A study's baselines and remedies.
    """

    name: str
    path: Path
    stored: list[Run]
    metric_name: str | None = None
    study: StudyRecord | None = None
    beside: list[Run] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def _variants(self) -> variants.Variants:
        return variants.Variants(self.stored)

    @functools.cached_property
    def runs(self) -> list[Run]:
        """Each run once, however many folders hold it."""
        kept: dict[object, Run] = {}
        order = {State.DIVERGED: 0, State.FINISHED: 1}
        for run in sorted(self.stored, key=lambda run: order.get(run.state, 2)):
            if (first := kept.setdefault(self._variants.identity(run), run)) is not run:
                _LOG.warning("%s is the same run as %s, and counts once.", run.name, first.name)
        return sorted(kept.values(), key=lambda run: run.name)

    @functools.cached_property
    def started(self) -> list[Run]:
        return [run for run in self.runs if len(run.metrics)]

    @functools.cached_property
    def finished(self) -> list[Run]:
        return [run for run in self.started if run.finished]

    def variant(self, run: Run, ignoring: Collection[str] = ()) -> str:
        """What sets a run apart in this section, besides its width, split and seed."""
        if self.study:  # there the rate follows from the width
            ignoring = (*ignoring, *variants.RATES, *variants.SPACINGS)
        return self._variants.name(run, ignoring)

    def has(self, column: str) -> bool:
        return any(
            column in run.metrics and run.metrics[column].notna().any() for run in self.started
        )

    @property
    def width_factors(self) -> set[float]:
        return {run.width_factor for run in self.started}

    @functools.cached_property
    def metric(self) -> Metric:
        """The score by which runs are judged."""
        tasks = {run.settings["task"] for run in self.started}
        if self.study:
            tasks = {self.study.task}
        task = "regression" if "regression" in tasks else "classification"
        name = self.metric_name or (self.study.metric if self.study else None)
        if not tasks and name in metrics.METRICS:  # nothing has begun, so the task is open
            return metrics.METRICS[name]
        metric = metrics.choose(name, task)
        lacking = [run for run in self.finished if math.isnan(run.score(metric.column()))]
        if name and lacking:
            raise UserError(
                f"--metric={name} is not among the scores of {lacking[0].path}. Older runs lack "
                "it, and a test set of one class has no AUC. Choose another, or train anew."
            )
        return metric

    @functools.cached_property
    def summary(self) -> pd.DataFrame:
        """For each finished run: scores over the last 5% of rounds, costs, and largest values."""
        return pd.DataFrame([self._summarize(run) for run in self.finished])

    def _summarize(self, run: Run) -> dict[str, object]:
        scores = ["train_loss"]
        scores += [m.column(part) for part in MEASURES.values() for m in metrics.OF_LOCAL_MODELS]
        scores += [name for name in run.metrics if name.startswith(("test_", "validation_"))]
        return {
            "run": run.name,
            "variant": self.variant(run),
            "split": variants.split_name(run),
            "algorithm": run.settings["algorithm"],
            "width_factor": run.width_factor,
            "width": run.config.width,
            "parameters": run.config.parameters,
            "seed": run.seed,
            **{column: run.score(column) for column in scores},
            **{column: run.cost(column) for column in COSTS},
            **{name: run.metrics[name].max() for name in QUANTITIES if name in run.metrics},
            "residual_decay": _residual_decay(run),
        }


def _residual_decay(run: Run) -> float:
    """−log q of Eq. 23: the rate per round of a fit ‖g‖ ∝ qᵗ, where ‖g‖² ∝ the MSE."""
    if not run.loss.quadratic:
        return math.nan
    losses = run.curve("train_loss")
    losses = losses[losses > 0]
    return -np.polyfit(losses.index, np.log(losses) / 2, 1)[0] if len(losses) > 1 else math.nan


def sections(folder: str | Path, metric: str | None = None) -> tuple[list[Run], list[Section]]:
    """All the runs in or under a folder, and its sections, with the studies first."""
    root = Path(folder).expanduser()
    runs, studies = load_runs(root), []
    for path in sorted(root.rglob(RECORD)):
        if record := read_record(path.parent):
            studies.append(_study(root, path.parent, record, runs, metric))
        elif (path.parent / RUNS).is_dir() or (path.parent / SEARCH).is_dir():
            raise UserError(f"{path} is damaged. Run the same study again to restore it.")
    if not studies:
        require_runs(runs, root)
    taken = {study.path / name for study in studies for name in (SEARCH, RUNS)}
    return runs, studies + group([run for run in runs if run.path.parent not in taken], metric)


def _study(
    root: Path, path: Path, record: StudyRecord, runs: list[Run], metric: str | None
) -> Section:
    roles = {
        path / RUNS / cell: entry.role
        for inquiry in record.inquiries
        for entry in inquiry.entries
        for cell in entry.cells
    }
    widths = [run for run in runs if roles.get(run.path) is Role.WIDTH]
    beside = [run for run in runs if roles.get(run.path, Role.WIDTH) is not Role.WIDTH]
    name = "" if path == root else path.relative_to(root).as_posix()
    return Section(name, path, widths, metric, record, beside)


def group(runs: list[Run], metric: str | None = None) -> list[Section]:
    """A section for each folder that holds runs."""
    folders: dict[str, list[Run]] = {}
    for run in runs:
        folders.setdefault(run.name.rpartition("/")[0], []).append(run)
    return [
        Section(name, members[0].path.parent, members, metric)
        for name, members in sorted(folders.items())
    ]
