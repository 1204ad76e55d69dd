"""Groups stored runs into sweeps and studies, and reduces each finished run to one row."""

import dataclasses
import functools
import logging
import math
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from analysis import ways
from analysis.results import variants
from analysis.results.load import Run, load_reference, load_runs, require_runs
from analysis.results.question import MEASURES
from analysis.results.study_file import REFERENCES, RUNS, SEARCH, STUDY, StoredStudy, read_study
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
        study: Its study.json, if it is a study.
        beside: The runs of a study's other ways of training.
    """

    name: str
    path: Path
    stored: list[Run]
    metric_name: str | None = None
    study: StoredStudy | None = None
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
            **({"fold": run.replicate.fold} if (run.settings["folds"] or 1) > 1 else {}),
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
    for path in sorted(root.rglob(STUDY)):
        if study := read_study(path.parent):
            studies.append(_study(root, path.parent, study, runs, metric))
        elif (path.parent / RUNS).is_dir() or (path.parent / SEARCH).is_dir():
            raise UserError(f"{path} is damaged. Run the same study again to restore it.")
    if not studies:
        require_runs(runs, root)
    taken = {study.path / name for study in studies for name in (SEARCH, RUNS)}
    return runs, studies + group([run for run in runs if run.path.parent not in taken], metric)


def _study(
    root: Path, path: Path, study: StoredStudy, runs: list[Run], metric: str | None
) -> Section:
    arms = [arm for setting in study.settings for arm in setting.arms]
    way_of = {path / RUNS / cell: arm.way for arm in arms for cell in arm.cells}
    widths = [run for run in runs if way_of.get(run.path) == ways.OWN.id]
    beside = [run for run in runs if way_of.get(run.path, ways.OWN.id) != ways.OWN.id]
    references = (cell for arm in arms if arm.way == ways.TREES.id for cell in arm.cells)
    beside += filter(None, (load_reference(path / REFERENCES / cell) for cell in references))
    name = "" if path == root else path.relative_to(root).as_posix()
    return Section(name, path, widths, metric, study, beside)


def group(runs: list[Run], metric: str | None = None) -> list[Section]:
    """A section for each folder that holds runs."""
    folders: dict[str, list[Run]] = {}
    for run in runs:
        folders.setdefault(run.name.rpartition("/")[0], []).append(run)
    return [
        Section(name, members[0].path.parent, members, metric)
        for name, members in sorted(folders.items())
    ]
