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
from analysis.results.variants import RATES, SPLITS, split_title
from analysis.settings import Settings
from analysis.sweeps import grid as grids
from analysis.theory import limit
from tasks.source import Source
from tasks.task import Task, load_task
from tff_wide import fields
from tff_wide.errors import UserError
from tff_wide.settings import PERSONAL

WIDTHS = (1, 4, 16, math.inf)
FIRST_ROUNDS, MAX_ROUNDS = 100, 400
FEWEST_SEEDS, MOST_SEEDS = 3, 48
# Settings that a study would change, so that giving one at its default still fixes it.
DECIDED = {"width_factor", "rounds", "local_steps", "algorithm", "partition", "alpha"}
DECIDED |= {"validation_fraction", "eval_every", "test_fraction", "personalize_steps"}
DECIDED |= {"message", "message_size"}
_SEARCHED = (*RATES, *PERSONAL)
_FOLDS, _MOST_ROWS_FOR_FOLDS = 5, 10_000
_VALIDATION_ROWS, _FEW_VALIDATION_ROWS = 2000, 500
_MANY_ROWS = 10_000  # beyond which measuring costs as much as training


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """All that the policy knows of one non-IID setting before any run."""

    name: str  # in a report
    prefix: str  # of its cells' folder names
    settings: Settings  # what its cells share
    task: Task[Settings]  # the data of its first replicate
    question: Question
    fixed: frozenset[str]  # the names of the settings that the user gave
    allowed: Mapping[str, Sequence[Any]]  # the user's values of the settings that are searched
    widths: Sequence[float]  # the width factors to begin with, narrowest first
    seeds: Sequence[int]  # the user's, or none if the study decides how many
    lengths: Sequence[int]  # the rounds that it may choose, shortest first
    ways: Mapping[ways.Way, Mapping[str, object]]  # to try, each with the settings that it changes
    skipped: dict[str, str]  # by a way's id, the flag that rules it out
    no_limit: str  # why infinite width is left out, if it is
    search_replicates: Sequence[Replicate]  # they measure no gap, so no lucky run counts twice
    spacing: int  # the rounds between the measurements of those runs
    memo: dict = dataclasses.field(default_factory=dict, init=False)  # the cells made from it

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
    def first_look(self) -> int:
        """As a `Verdict` takes it: 0 if the user has fixed the seeds."""
        return 0 if self.seeds else self.looks[0]

    @property
    def second_look(self) -> int:
        return max(self.looks[:2])

    @property
    def names_runs(self) -> bool:
        """Whether the user named the widths or the seeds, so that each width gets them all."""
        return bool(self.seeds) or "width_factor" in self.fixed

    def replicates(self, count: int) -> list[Replicate]:
        """Returns each of the user's seeds on every fold, or else a new seed for each in turn."""
        if self.seeds:
            return [Replicate(s, fold) for s in self.seeds for fold in range(self.folds)][:count]
        return [Replicate(self.settings.seed + i, i % self.folds) for i in range(count)]

    def values_of(self, way: "ways.Way") -> dict[str, Sequence[object]]:
        """Returns the values to search beside a way's rate."""
        return {name: self.allowed.get(name, usual) for name, usual in way.values.items()}


class Given:
    """The user's settings, grid and seeds. A setting that is not at its default counts as given."""

    def __init__(
        self, settings: Settings, grid: grids.Grid, seeds: int | None, max_rounds: int | None = None
    ) -> None:
        counts = {"seeds": seeds, "max_rounds": max_rounds}
        self._counts = {
            k: fields.count(k, count) for k, count in counts.items() if count is not None
        }
        axes = grids.checked_axes(settings, grid, self._counts.get("seeds", 1))
        if seeds is None and "seed" not in grid:
            del axes["seed"]
        changed = {k: [v] for k, v in vars(settings).items() if v != grids.DEFAULTS[k]}
        self._settings, self._axes, self._values = settings, axes, changed | axes
        self._fixed = frozenset(self._values)
        self._widths = sorted(set(self._values.get("width_factor", WIDTHS)))
        # Each of their combinations is a setting, and gets an answer.
        self._others = {k: axes[k] for k in axes if k not in ("width_factor", "seed", *_SEARCHED)}
        if "fold" in self._fixed:
            raise UserError("A study runs all of its --folds, so it takes no --fold.")
        if max_rounds and "rounds" in self._fixed:
            raise UserError("--rounds fixes the length that --max_rounds would cap. Give one.")
        if math.isinf(self._widths[0]):
            raise UserError("A study needs a finite --width_factor, as it never recommends inf.")

    def flags(self) -> list[str]:
        """Returns the settings that have one value, as flags."""
        first_seed = (
            self._settings.seed if "seeds" in self._counts or "seed" not in self._axes else 0
        )
        values = self._values | {"seed": [first_seed] if first_seed else []}
        return as_flags({k: values[k][0] for k in grids.DEFAULTS if len(values.get(k, ())) == 1})

    def grid_flags(self) -> list[str]:
        """Returns the --grid, --seeds and --max_rounds that ask for the rest."""
        axes = {
            k: v for k, v in self._axes.items() if v[1:] or k not in grids.DEFAULTS or k == "seed"
        }
        if "seeds" in self._counts:
            del axes["seed"]
        return [grid_flag(name, values) for name, values in axes.items()] + as_flags(self._counts)

    def tasks(
        self, read: Callable[[Settings], Source], folds: int | None
    ) -> list[tuple[Settings, Task[Settings]]]:
        """Returns each non-IID setting of the grid, as its cells share it, and its data.

        Args:
            read: Gives a setting's data.
            folds: Those that a stored study began with.
        """
        split = {} if "partition" in self._fixed else {"partition": "dirichlet"}
        shared = {name: grids.DEFAULTS[name] for name in PERSONAL} | split
        base = self._settings.replace(width_factor=self._widths[0], **shared)
        tasks = [
            self._completed(cell, read(cell), folds)
            for cell in grids.expand(base, self._others, 1).values()
            if not (cell.partition == "iid" or cell.shuffle_clients) and cell.method.federates
        ]
        if not tasks:
            raise UserError(
                "A study needs a non-IID --partition and a federated --algorithm, without "
                "--shuffle_clients. It adds the IID control and the baselines itself."
            )
        if len({task.settings.task for _, task in tasks}) > 1:
            raise UserError("--grid mixes classification and regression. Study each on its own.")
        return tasks

    def request(self, cell: Settings, task: Task[Settings], question: Question) -> Request:
        """Returns the request for one of `tasks`."""
        data, seeds = task.data, list(dict.fromkeys(self._axes.get("seed", ())))
        if data.x_validation is None:
            raise UserError(
                "A study chooses rates and rounds on validation rows, and "
                f"--validation_fraction={cell.validation_fraction:g} leaves none. Raise it."
            )
        widths = [1] if cell.model == "linear" else self._widths
        no_limit = limit.obstacle(cell) if math.inf in widths else None
        if no_limit and "width_factor" in self._fixed:
            raise UserError(f"--width_factor=inf cannot be trained: {no_limit}.")
        varied = {k: v for k, v in self._others.items() if v[1:] and k not in cell.ignored()}
        labels = grids.labels(cell, varied)  # what sets it apart from the grid's other settings
        named = [f"{k}={v}" for k, v in labels.items() if k not in SPLITS and v is not None]
        first = max(cell.seed + 1000, max(seeds, default=0) + 1)
        searches = FEWEST_SEEDS if len(data.x_validation) < _FEW_VALIDATION_ROWS else 1
        most = self._counts.get("max_rounds", MAX_ROUNDS)
        lengths = sorted({min(FIRST_ROUNDS * 2**i, most) for i in range(most.bit_length())})
        tried, skipped = self._ways(cell, task)
        allowed = {name: sorted({*self._values.get(name, ())} - {"none"}) for name in _SEARCHED}
        return Request(
            name=", ".join([*named, split_title(vars(cell) | labels)]),
            prefix=grids.name_of(labels),
            settings=cell,
            task=task,
            question=question,
            fixed=self._fixed,
            allowed={name: values for name, values in allowed.items() if values},
            widths=[k for k in widths if not (no_limit and math.isinf(k))],
            seeds=seeds,
            lengths=[cell.rounds] if "rounds" in self._fixed else lengths,
            ways=tried,
            skipped=skipped,
            no_limit=no_limit or "",
            search_replicates=[
                Replicate(first + i, i % (cell.folds or 1)) for i in range(searches)
            ],
            spacing=20 if len(data.x_train) + len(data.x_test) > _MANY_ROWS else 10,
        )

    def _completed(
        self, cell: Settings, source: Source, folds: int | None
    ) -> tuple[Settings, Task[Settings]]:
        """With the default split, the same test rows for all seeds, and rows for validation."""
        # Sums depend on the threads, so their number follows neither the cores nor the workers.
        changes: dict[str, object] = {"threads": cell.threads or 1}
        has_ids = source.client_train is not None and cell.clients in (None, source.default_clients)
        if has_ids and not self._fixed & {"partition", "alpha"}:
            changes["partition"] = "natural"
        if cell.test_seed is None and (source.x_test is None or cell.test_per_class):
            changes["test_seed"] = cell.seed
        rows = len(source.x_train)
        if "validation_fraction" not in self._fixed:
            share = 1 if cell.train_per_class else round(_VALIDATION_ROWS / rows, 2)
            changes["validation_fraction"] = min(max(share, 0.05), 0.2)
        cell = cell.replace(**changes)
        chosen = self._fixed & {"folds", "test_fraction", "time_column", "test_per_class"}
        if not chosen and source.x_test is None and rows < _MOST_ROWS_FOR_FOLDS and folds != 1:
            with contextlib.suppress(UserError):  # such as too few groups
                folded = cell.replace(folds=folds or _FOLDS)
                return folded, load_task(folded, source)
        return cell, load_task(cell, source)

    def _ways(
        self, cell: Settings, task: Task[Settings]
    ) -> tuple[dict[ways.Way, Mapping[str, object]], dict[str, str]]:
        """The ways to try with their changes, and by id the flag that rules each other out."""
        unseen = "group_column" if (task.data.test_owners < 0).all() else None
        declined = "personalize" if self._values.get("personalize") == ["none"] else None
        causes = {ways.ALONE: unseen, ways.PERSONAL: unseen or declined}
        pointless = {
            ways.TREES: len(task.data.input_shape) > 1,
            ways.LINEAR: cell.model == "linear",
        }
        tried, skipped = {}, {}
        for way in ways.WAYS.values():
            changes = way.changes(cell, task.data.clients)
            if cause := causes.get(way) or min(self._fixed & {*way.ruled_out_by}, default=None):
                skipped[way.id] = cause
            elif not pointless.get(way):
                with contextlib.suppress(UserError):  # it does not suit the user's optimizer
                    cell.replace(**changes)
                    tried[way] = changes
        return tried, skipped
