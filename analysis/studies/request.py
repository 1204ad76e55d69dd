"""What the user fixed, and what a study is left to decide."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from analysis import ways
from analysis.reporting.text.commands import as_flags, grid_flag
from analysis.results.load import Replicate
from analysis.results.question import Question
from analysis.results.variants import PERSONAL, RATES, SPLITS, split_title
from analysis.settings import NAMES, Settings
from analysis.sweeps import grid as grids
from analysis.sweeps.grid import Grid
from analysis.theory import limit
from analysis.ways import Way
from tasks.source import Source
from tasks.task import Task, load_task
from tff_wide import fields
from tff_wide.errors import UserError

WIDTHS = (1, 4, 16, math.inf)
FIRST_ROUNDS, MAX_ROUNDS = 100, 400
FEWEST_SEEDS, MOST_SEEDS = 3, 48
# Settings that a study would change, so that giving one at its default still fixes it.
DECIDED = {"width_factor", "rounds", "local_steps", "algorithm", "partition", "alpha"}
DECIDED |= {"validation_fraction", "eval_every", "test_fraction", "personalize_steps"}
DECIDED |= {"message", "message_size"}
_OWN_AXES = ("width_factor", "seed", *RATES)
_FOLDS, _MOST_ROWS_FOR_FOLDS = 5, 10_000
_VALIDATION_ROWS, _FEW_VALIDATION_ROWS = 2000, 500
_MANY_ROWS = 10_000  # beyond which measuring costs as much as training
_FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """All that the policy knows of one non-IID setting before any run.

    Attributes:
        name: Its name in a report.
        prefix: The start of its cells' folder names.
        settings: What its cells share.
        fixed: The names of the settings that the user gave.
        allowed: The user's values of the rates and of the other settings that are searched.
        widths: The width factors to begin with, narrowest first.
        seeds: The user's seeds, or none if the study decides how many.
        lengths: The rounds that it may choose, shortest first.
        ways: The other ways of training to try, each with the settings that it changes.
        skipped: By id, the flag that rules a way out.
        no_limit: Why infinite width is left out, if it is.
        search_replicates: Those that score a rate. They measure no gap, so that a lucky run
            cannot both win and be counted.
        spacing: The rounds between the measurements of those runs.
        memo: The cells that have been worked out from it already.
    """

    name: str
    prefix: str
    settings: Settings
    question: Question
    fixed: frozenset[str]
    allowed: Mapping[str, Sequence[Any]]
    widths: Sequence[float]
    seeds: Sequence[int]
    lengths: Sequence[int]
    ways: Mapping[Way, Mapping[str, object]]
    skipped: dict[str, str]
    no_limit: str
    search_replicates: Sequence[Replicate]
    spacing: int
    memo: dict = dataclasses.field(default_factory=dict, init=False)

    @property
    def folds(self) -> int:
        return self.settings.folds or 1

    @property
    def looks(self) -> list[int]:
        """The numbers of replicates at which results are judged. Each covers the folds evenly."""
        if self.seeds:
            return [len(self.seeds) * self.folds]
        first = self.folds * math.ceil(FEWEST_SEEDS / self.folds)
        return [first * 2**i for i in range(5) if i < 2 or first * 2**i <= MOST_SEEDS]

    @property
    def names_runs(self) -> bool:
        """Whether the user named the widths or the seeds, so that each width gets them all."""
        return bool(self.seeds) or "width_factor" in self.fixed

    @property
    def first_look(self) -> int:
        """As a `Verdict` takes it."""
        return 0 if self.seeds else self.looks[0]

    def replicates(self, count: int) -> list[Replicate]:
        """Each of the user's seeds on every fold, or else a new seed for each fold in turn."""
        if self.seeds:
            return [Replicate(s, fold) for s in self.seeds for fold in range(self.folds)][:count]
        return [Replicate(self.settings.seed + i, i % self.folds) for i in range(count)]


class Given:
    """The user's settings, grid and seeds. A setting that is not at its default counts as given."""

    def __init__(
        self, settings: Settings, grid: Grid, seeds: int | None, max_rounds: int | None = None
    ) -> None:
        self._axes = grids.checked_axes(
            settings, grid, 1 if seeds is None else fields.count("seeds", seeds)
        )
        if seeds is None and "seed" not in grid:
            del self._axes["seed"]
        self._settings, self._seeds = settings, seeds
        self._max_rounds = None if max_rounds is None else fields.count("max_rounds", max_rounds)
        self._changed = {
            name: value
            for name, value in vars(settings).items()
            if value != _FIELDS[name].default and name not in grid
        }
        self._fixed = frozenset({*self._axes, *self._changed})
        if "fold" in self._fixed:
            raise UserError("A study runs all of its --folds, so it takes no --fold.")
        if self._max_rounds and "rounds" in self._fixed:
            raise UserError("--rounds fixes the length that --max_rounds would cap. Give one.")

    def flags(self) -> list[str]:
        """The settings as flags, without the grid."""
        single = {k: values[0] for k, values in self._axes.items() if len(values) == 1}
        values = {k: v for k, v in single.items() if k != "seed"} | self._changed
        return as_flags({name: values[name] for name in NAMES if name in values})

    def grid_flags(self) -> list[str]:
        axes = {name: values for name, values in self._axes.items() if len(values) > 1}
        if self._seeds is None and "seed" in self._axes:
            axes["seed"] = self._axes["seed"]
        elif self._seeds:
            axes.pop("seed", None)
        counts = {"seeds": self._seeds, "max_rounds": self._max_rounds}
        counted = as_flags({name: count for name, count in counts.items() if count})
        return [grid_flag(name, values) for name, values in axes.items()] + counted

    def tasks(
        self, read: Callable[[Settings], Source], folds: int | None
    ) -> list[tuple[Settings, Task[Settings]]]:
        """Each non-IID setting of the grid, as its cells share it and as its data decides it.

        Args:
            read: Gives a setting's data.
            folds: Those that a stored study began with.
        """
        if math.isinf(self._widths[0]):
            raise UserError("A study needs a finite --width_factor, as it never recommends inf.")
        base = self._settings.replace(
            width_factor=self._widths[0], **{name: _FIELDS[name].default for name in PERSONAL}
        )
        if "partition" not in self._fixed:
            base = base.replace(partition="dirichlet")
        found = [
            self._completed(cell, read(cell), folds)
            for cell in grids.expand(base, self._other_axes, 1).values()
            if not (cell.partition == "iid" or cell.shuffle_clients) and cell.method.federates
        ]
        if not found:
            raise UserError(
                "A study needs a non-IID --partition and a federated --algorithm, without "
                "--shuffle_clients. It adds the IID control and the baselines itself."
            )
        if len({grids.name_of(self._own(cell)) for cell, _ in found}) < len(found):
            raise UserError("--grid has two objects of one name. Study each in its own folder.")
        if len({task.settings.task for _, task in found}) > 1:
            raise UserError("--grid mixes classification and regression. Study each on its own.")
        return found

    def request(self, cell: Settings, task: Task[Settings], question: Question) -> Request:
        """The request for one of `tasks`."""
        data, own, seeds = task.data, self._own(cell), list(dict.fromkeys(self._values("seed")))
        seeds = seeds if "seed" in self._axes else []
        if data.x_validation is None:
            raise UserError(
                "A study chooses rates and rounds on validation rows, and "
                f"--validation_fraction={cell.validation_fraction:g} leaves none. Raise it."
            )
        widths: list[float] = [1] if cell.model == "linear" else self._widths
        no_limit = limit.obstacle(cell) if math.inf in widths else None
        if no_limit and "width_factor" in self._fixed:
            raise UserError(f"--width_factor=inf cannot be trained: {no_limit}.")
        named = [f"{k}={v}" for k, v in own.items() if k not in SPLITS and v is not None]
        searched = (*RATES, *PERSONAL)
        first = next(s for s in range(cell.seed + 1000, 2**63) if s > max(seeds, default=0))
        searches = FEWEST_SEEDS if len(data.x_validation) < _FEW_VALIDATION_ROWS else 1
        tried, skipped = self._ways(cell, task)
        return Request(
            name=", ".join([*named, split_title(vars(cell))]),
            prefix=grids.name_of(own),
            settings=cell,
            question=question,
            fixed=self._fixed,
            allowed={k: sorted(v) for k in searched if (v := set(self._values(k)) - {"none"})},
            widths=[k for k in widths if not (no_limit and math.isinf(k))],
            seeds=seeds,
            lengths=[cell.rounds] if "rounds" in self._fixed else self._lengths,
            ways=tried,
            skipped=skipped,
            no_limit=no_limit or "",
            search_replicates=[
                Replicate(first + i, i % (cell.folds or 1)) for i in range(searches)
            ],
            spacing=20 if len(data.x_train) + len(data.x_test) > _MANY_ROWS else 10,
        )

    @property
    def _widths(self) -> list[float]:
        return sorted(set(self._values("width_factor") or WIDTHS))

    @property
    def _lengths(self) -> list[int]:
        most = self._max_rounds or MAX_ROUNDS
        return sorted({min(FIRST_ROUNDS * 2**i, most) for i in range(most.bit_length())})

    @property
    def _other_axes(self) -> Grid:
        return {k: v for k, v in self._axes.items() if k not in (*_OWN_AXES, *PERSONAL)}

    def _own(self, cell: Settings) -> dict[str, object]:
        """What sets a setting apart from the grid's others."""
        varied = [name for name, values in self._other_axes.items() if len(values) > 1]
        return {name: getattr(cell, name) for name in varied if name not in cell.ignored()}

    def _values(self, name: str) -> list[Any]:
        return self._axes.get(name) or ([self._changed[name]] if name in self._changed else [])

    def _completed(
        self, cell: Settings, source: Source, folds: int | None
    ) -> tuple[Settings, Task[Settings]]:
        """With the default split, the same test rows for all seeds, and rows for validation.

        Sums depend on the threads, so their number follows neither the cores nor the workers.
        """
        changes: dict[str, object] = {"threads": cell.threads or 1}
        has_ids = source.client_train is not None and cell.clients in (None, source.default_clients)
        if has_ids and not self._fixed & {"partition", "alpha"}:
            changes["partition"] = "natural"
        if cell.test_seed is None and (source.x_test is None or cell.test_per_class):
            changes["test_seed"] = cell.seed
        rows = len(source.x_train)
        if "validation_fraction" not in self._fixed:
            share = _VALIDATION_ROWS / (_VALIDATION_ROWS if cell.train_per_class else rows)
            changes["validation_fraction"] = min(max(round(share, 2), 0.05), 0.2)
        cell = cell.replace(**changes)
        chosen = self._fixed & {"folds", "test_fraction", "time_column", "test_per_class"}
        if not chosen and source.x_test is None and rows < _MOST_ROWS_FOR_FOLDS and folds != 1:
            with contextlib.suppress(UserError):  # such as too few groups
                folded = cell.replace(folds=folds or _FOLDS)
                return folded, load_task(folded, source)
        return cell, load_task(cell, source)

    def _ways(
        self, cell: Settings, task: Task[Settings]
    ) -> tuple[dict[Way, Mapping[str, object]], dict[str, str]]:
        unseen = "group_column" if (task.data.test_owners < 0).all() else None
        declined = "personalize" if self._values("personalize") == ["none"] else None
        causes = {ways.ALONE: unseen, ways.PERSONAL: unseen or declined}
        tried, skipped = {}, {}
        for way in ways.WAYS.values():
            changes = way.changes(cell, task.data.clients)
            if cause := causes.get(way) or min(self._fixed & {*way.ruled_out_by}, default=None):
                skipped[way.id] = cause
            elif way is ways.TREES and len(task.data.input_shape) > 1:
                continue
            elif not (way is ways.LINEAR and cell.model == "linear"):
                with contextlib.suppress(UserError):  # it does not suit the user's optimizer
                    cell.replace(**changes)
                    tried[way] = changes
        return tried, skipped
