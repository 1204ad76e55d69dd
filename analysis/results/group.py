"""Groups stored runs into sections: a sweep, a study, or any folder that holds runs."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from analysis import ways
from analysis.results.load import Run, load_reference, load_runs, require_runs
from analysis.results.study_file import (
    FINAL,
    REFERENCES,
    RUNS,
    SEARCH,
    STUDY,
    StoredStudy,
    read_study,
)
from analysis.results.variants import RATES, SPACINGS, Key, Variants
from tff_wide import metrics
from tff_wide.errors import UserError
from tff_wide.storage.run_folder import State

_LOG = logging.getLogger(__name__)
_Key = TypeVar("_Key", bound=Hashable)


def grouped(runs: Iterable[Run], key: Callable[[Run], _Key]) -> dict[_Key, list[Run]]:
    """The runs by key, in the order of the keys."""
    groups: dict[_Key, list[Run]] = {}
    for run in sorted(runs, key=key):  # type: ignore[arg-type]
        groups.setdefault(key(run), []).append(run)
    return groups


def folds_of(runs: Iterable[Run]) -> set[int]:
    return {run.replicate.fold for run in runs}


def on_shared_folds(groups: Mapping[_Key, Sequence[Run]]) -> dict[_Key, list[Run]]:
    """Without the finished runs of folds that some group lacks. Folds differ in how hard they are.

    Groups with no fold in common keep all their runs.
    """
    folds = [folds_of(run for run in runs if run.finished) for runs in groups.values()]
    shared = set.intersection(*[own for own in folds if own] or [set()])
    return {
        key: [run for run in runs if run.replicate.fold in shared or not (shared and run.finished)]
        for key, runs in groups.items()
    }


@dataclasses.dataclass(frozen=True, eq=False)
class Section:
    """The runs that share a folder. Runs are averaged only with those of the same key.

    Attributes:
        name: The folder's path under the one that was loaded.
        stored: Its runs, copies included. Of a study, only the widths at their chosen rates.
        metric_name: The value of --metric.
        study: Its study.json, if it is a study.
        beside: The runs of a study's other ways of training.
        may_choose: Whether nothing that is asked rules out AUC as the default for a rare label.
    """

    name: str
    path: Path
    stored: list[Run]
    metric_name: str | None = None
    study: StoredStudy | None = None
    beside: list[Run] = dataclasses.field(default_factory=list)
    may_choose: bool = False

    @functools.cached_property
    def variants(self) -> Variants:
        return Variants(self.stored)

    @functools.cached_property
    def runs(self) -> list[Run]:
        """Each run once, however many folders hold it."""
        kept: dict[object, Run] = {}
        order = {State.DIVERGED: 0, State.FINISHED: 1}
        for run in sorted(self.stored, key=lambda run: order.get(run.state, 2)):
            identity = (self.variants.key(run), run.replicate) if run.config.data_hash else run
            if (first := kept.setdefault(identity, run)) is not run:
                _LOG.warning("%s is the same run as %s, and counts once.", run.name, first.name)
        return sorted(kept.values(), key=lambda run: run.name)

    @functools.cached_property
    def started(self) -> list[Run]:
        return [run for run in self.runs if len(run.metrics)]

    @functools.cached_property
    def finished(self) -> list[Run]:
        return [run for run in self.started if run.finished]

    @property
    def only_run(self) -> Run | None:
        """Its finished run, if it is no study and has no other."""
        return (
            self.finished[0]
            if len(self.runs) == len(self.finished) == 1 and not self.study
            else None
        )

    def key(self, run: Run, ignoring: Collection[str] = ()) -> Key:
        """What sets a run apart in this section, besides its replicate and `ignoring`."""
        follow_the_width = (*RATES, *SPACINGS) if self.study else ()
        return self.variants.key(run, (*ignoring, *follow_the_width))

    def has(self, column: str) -> bool:
        return any(len(run.curve(column)) for run in self.started)

    @functools.cached_property
    def metric(self) -> metrics.Metric:
        """The score by which runs are judged."""
        tasks = {self.study.task} if self.study else {run.settings["task"] for run in self.started}
        name = self.metric_name or (self.study.metric if self.study else None)
        if not tasks and name in metrics.METRICS:  # nothing has begun, so the task is open
            return metrics.METRICS[name]
        metric = metrics.choose(name, "regression" if "regression" in tasks else "classification")
        if self.may_choose and not name and metric is metrics.ACCURACY and self._has_rare_label:
            return metrics.METRICS["auc"]
        lacking = [run for run in self.finished if math.isnan(run.score(metric.column()))]
        if name and lacking:
            raise UserError(
                f"--metric={name} is not among the scores of {lacking[0].path}. Choose another. "
                "A test set of one class has no AUC.",
                "metric_not_stored",
            )
        return metric

    @property
    def _has_rare_label(self) -> bool:
        counts = [run.class_counts for run in self.finished if run.class_counts is not None]
        has_auc = all(r.config.checked and r.score("test_auc") >= 0 for r in self.finished)
        return has_auc and any(metrics.is_rare(count.sum(axis=0)) for count in counts)


def sections(
    folder: str | Path, metric: str | None = None, may_choose: bool = False
) -> tuple[list[Run], list[Section]]:
    """Returns all the runs in or under a folder, and its sections, with the studies first."""
    root = Path(folder).expanduser()
    runs, studies = load_runs(root), []
    for path in sorted(file.parent for file in root.rglob(STUDY)):
        if study := read_study(path):
            name = "" if path == root else path.relative_to(root).as_posix()
            studies.append(_study(name, path, study, runs, metric))
        elif (path / RUNS).is_dir() or (path / SEARCH).is_dir():
            raise UserError(f"{path / STUDY} is damaged. Run the same study again to restore it.")
    if not studies:
        require_runs(runs, root)
    taken = {study.path / name for study in studies for name in (SEARCH, RUNS)}
    finals = {study.path / FINAL for study in studies}
    others = (r for r in runs if r.path.parent not in taken and finals.isdisjoint(r.path.parents))
    folders = grouped(others, lambda run: run.name.rpartition("/")[0]).items()
    return runs, studies + [
        Section(n, held[0].path.parent, held, metric, may_choose=may_choose) for n, held in folders
    ]


def _study(
    name: str, path: Path, study: StoredStudy, runs: list[Run], metric: str | None
) -> Section:
    arms = [arm for problem in study.settings for arm in problem.arms]
    way_of = {path / RUNS / cell: arm.way for arm in arms for cell in arm.cells}
    apart = (cell for p in study.settings for cell in (*p.newcomers, *p.without_privacy))
    way_of |= {path / RUNS / cell: "" for cell in apart}
    way_of |= {path / FINAL / arm.final: "" for arm in arms if arm.final}
    widths = [run for run in runs if way_of.get(run.path) == ways.OWN.id]
    beside = [run for run in runs if way_of.get(run.path, ways.OWN.id) != ways.OWN.id]
    references = (cell for arm in arms if arm.way == ways.TREES.id for cell in arm.cells)
    beside += filter(None, (load_reference(path / REFERENCES / cell) for cell in references))
    return Section(name, path, widths, metric, study, beside)
