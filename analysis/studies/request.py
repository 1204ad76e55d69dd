"""What the user fixed, and what a study is left to decide."""

import contextlib
import math
import re
from collections.abc import Callable, Mapping, Sequence

from analysis import ways
from analysis.reporting.text.commands import as_flags, grid_flag
from analysis.results.load import Replicate
from analysis.results.question import AGGREGATE, Question
from analysis.results.variants import RATES, SPLITS, split_title
from analysis.settings import Settings
from analysis.sweeps import grid as grids
from analysis.theory import limit
from tasks.source import Source
from tasks.task import Task, default_scaling, load_task
from tff_wide import fields
from tff_wide.errors import UserError
from tff_wide.settings import PERSONAL
from tff_wide.solver.design import Design
from tff_wide.storage.config import RunConfig

WIDTHS = (1, 4, 16, math.inf)
FIRST_ROUNDS, MAX_ROUNDS = 100, 400
FEWEST_SEEDS, MOST_SEEDS = 3, 48
# Settings that a study would change, so that giving one at its default still fixes it.
DECIDED = {"width_factor", "rounds", "local_steps", "algorithm", "partition", "alpha"}
DECIDED |= {"validation_fraction", "eval_every", "test_fraction", "personalize_steps"}
DECIDED |= {"message", "message_size", "solver", "kernel_rank", "privacy_clip"}
_SEARCHED = (*RATES, *PERSONAL)
_FOLDS, _MOST_ROWS_FOR_FOLDS = 5, 10_000
_VALIDATION_ROWS, _FEW_VALIDATION_ROWS = 2000, 500
_MANY_ROWS = 10_000  # beyond which measuring costs as much as training
_LIMIT_RANK = 256
_CLIPS = (1.0, 0.2, 5.0)
_MOST_WORK = 5 * 10**9  # multiplications in a round of the solver, which take about a second


class Request:
    """All that the policy knows of one non-IID setting before any run."""

    def __init__(self, given: "Given", cell: Settings, task: Task[Settings], question: Question):
        if question.gap_of != AGGREGATE:
            cell = cell.replace(score_local_models=True)
        self.settings, self.task, self.question = cell, task, question  # that its cells share
        self.fixed, self.lengths = given.fixed, given.lengths
        if cell.epsilon and "rounds" not in self.fixed:  # more rounds need more noise
            self.lengths = self.lengths[:1]
        self.memo: dict = {}  # the cells that have been made from it
        data = task.data
        if data.x_validation is None:
            raise UserError(
                "A study chooses rates and rounds on validation rows, and "
                f"--validation_fraction={cell.validation_fraction:g} leaves none. Raise it."
            )

        # Its name in a report, and the start of its folders' names, tell it from the grid's others.
        varied = {k: v for k, v in given.others.items() if v[1:] and k not in cell.ignored()}
        labels = grids.labels(cell, varied)
        named = [f"{k}={v}" for k, v in labels.items() if k not in SPLITS and v is not None]
        self.name = ", ".join([*named, split_title(vars(cell) | labels)])
        self.prefix = grids.name_of(labels)

        widths = [1] if cell.model == "linear" else given.widths
        self.no_limit = (limit.obstacle(cell) or "") if math.inf in widths else ""
        if self.no_limit and "width_factor" in self.fixed:
            raise UserError(f"--width_factor=inf cannot be trained: {self.no_limit}.")
        self.widths = [k for k in widths if math.isfinite(k) or not self.no_limit]

        # The user's seeds, if any, and their values of the settings that are searched.
        self.seeds = list(dict.fromkeys(given.axes.get("seed", ())))
        allowed = {name: sorted({*given.values.get(name, ())} - {"none"}) for name in _SEARCHED}
        self.allowed = {name: values for name, values in allowed.items() if values}

        # The replicates that score a rate measure no gap, so that no lucky run counts twice.
        first = max(cell.seed + 1000, max(self.seeds, default=0) + 1)
        count = FEWEST_SEEDS if len(data.x_validation) < _FEW_VALIDATION_ROWS else 1
        self.search_replicates = [Replicate(first + i, i % self.folds) for i in range(count)]
        self.search_spacing = 20 if len(data.x_train) + len(data.x_test) > _MANY_ROWS else 10

        self.ways: dict[ways.Way, Mapping[str, object]] = {}  # to try, with what each changes
        self.skipped: dict[str, str] = {}  # by a way's id, the flag that rules it out
        self.unsolved: dict[ways.Way, str] = {}  # why the solver cannot take a way
        for way in sorted(ways.WAYS.values(), key=lambda way: not way.solves):
            if cause := self._cause_against(way, given):
                self.skipped[way.id] = cause
            elif not self._is_pointless(way):
                try:
                    self.ways[way] = self._changes(way)
                except UserError as error:  # or a remedy does not suit the user's optimizer
                    self.unsolved |= {way: str(error)} if way.solves else {}

    def _cause_against(self, way: ways.Way, given: "Given") -> str | None:
        """The flag that rules a way out, if any does."""
        is_personal = way.method is ways.Method.PERSONALIZED
        if (is_personal or way.method is ways.Method.ALONE) and not self.has_known_clients:
            return "group_column"
        if way is ways.PERSONAL and self.settings.epsilon:
            return "epsilon"
        if is_personal and given.values.get("personalize") == ["none"]:
            return "personalize"
        return min(self.fixed & {*way.ruled_out_by}, default=None)

    def _is_pointless(self, way: ways.Way) -> bool:
        cell = self.settings
        if way is ways.LINEAR:
            is_solved = ways.SOLVED in self.ways and "algorithm" not in cell.own_parts
            return cell.model == "linear" or is_solved
        if way in ways.KERNELS:
            return math.inf not in self.widths or not cell.has_analytic_kernel
        return way is ways.TREES and bool(len(self.task.data.input_shape) > 1 or cell.epsilon)

    def _changes(self, way: ways.Way) -> dict[str, object]:
        """What a way changes of these settings. It is refused if it does not go with them."""
        cell, data, changes = self.settings, self.task.data, dict(way.changes)
        if way is ways.POOLED and not cell.local_epochs:  # a step sees what all clients' do
            changes["batch_size"] = cell.batch_size * (cell.clients_per_round or data.clients)
        if way.solves:
            return changes | self._affordable(self.task.settings.replace(**changes))
        cell.replace(**changes)
        return changes

    def _affordable(self, settings: Settings) -> dict[str, str]:
        """The largest part for each client, if it has one, with which a round is quick."""
        data = self.task.data
        parts = ["bias"] if self.allowed.get("personalize") == ["bias"] else ["all", "bias"]
        for own in [{"personalize": part} for part in parts] if settings.personalizes else [{}]:
            with contextlib.suppress(UserError):
                design = Design.of(settings.replace(**own), data)
                if design.work(data, settings.method.isolates) <= _MOST_WORK:
                    return own
        raise UserError("There are too many inputs, classes and rows to solve for in seconds.")

    @property
    def limit_rank(self) -> int | None:
        """Few features for infinite width by descent, where the solver has its score."""
        is_asked_for = self.fixed & {"kernel_rank", "width_factor"}
        return _LIMIT_RANK if ways.KERNEL in self.ways and not is_asked_for else None

    @property
    def has_known_clients(self) -> bool:
        """Whether any test row is of a client that trains."""
        return bool((self.task.data.test_owners >= 0).any())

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

    def values_of(self, way: ways.Way) -> dict[str, Sequence[object]]:
        """Returns the values to search beside a way's rate."""
        values = {name: self.allowed.get(name, usual) for name, usual in way.values.items()}
        searches_clip = self.settings.epsilon and "privacy_clip" not in self.fixed
        return values | ({"privacy_clip": _CLIPS} if searches_clip else {})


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
        self._settings, self.axes, self.values = settings, axes, changed | axes
        self.fixed = frozenset(self.values)
        self.widths = sorted(set(self.values.get("width_factor", WIDTHS)))
        most = self._counts.get("max_rounds", MAX_ROUNDS)
        doubled = {min(FIRST_ROUNDS * 2**i, most) for i in range(most.bit_length())}
        self.lengths = sorted(self.values.get("rounds", doubled))  # among which it chooses
        # Each of their combinations is a setting, and gets an answer.
        self.others = {k: axes[k] for k in axes if k not in ("width_factor", "seed", *_SEARCHED)}
        if "newton" in self.values.get("solver", ()):
            raise UserError("A study tries --solver=newton by itself. Leave the flag out.")
        if "new_clients" in self.fixed:
            raise UserError("A study scores new clients by itself, so it takes no --new_clients.")
        if any(self.values.get("epsilon", ())) and {*self.values.get("personalize", ())} - {"none"}:
            raise UserError(
                "--personalize takes no noise, so a study with --epsilon cannot use it."
            )
        if "calibration" in self.fixed:
            raise UserError(
                "A study corrects probabilities by itself, so it takes no --calibration."
            )
        if 0 in self.values.get("test_fraction", ()):
            raise UserError("A study needs test rows, and ends with a fit on all rows by itself.")
        if "fold" in self.fixed:
            raise UserError("A study runs all of its --folds, so it takes no --fold.")
        if max_rounds and "rounds" in self.fixed:
            raise UserError("--rounds fixes the length that --max_rounds would cap. Give one.")
        if math.isinf(self.widths[0]):
            raise UserError("A study needs a finite --width_factor to measure a gap at.")

    def flags(self) -> list[str]:
        """Returns the settings that have one value, as flags."""
        first_seed = (
            self._settings.seed if "seeds" in self._counts or "seed" not in self.axes else 0
        )
        values = self.values | {"seed": [first_seed] if first_seed else []}
        return as_flags({k: values[k][0] for k in grids.DEFAULTS if len(values.get(k, ())) == 1})

    def grid_flags(self) -> list[str]:
        """Returns the --grid, --seeds and --max_rounds that ask for the rest."""
        axes = {
            k: v for k, v in self.axes.items() if v[1:] or k not in grids.DEFAULTS or k == "seed"
        }
        if "seeds" in self._counts:
            del axes["seed"]
        if "model_args" in axes:
            axes["model_args"] = [
                re.sub(r",(?=\w+:)", "+", str(text)) for text in axes["model_args"]
            ]
        return [grid_flag(name, values) for name, values in axes.items()] + as_flags(self._counts)

    def tasks(
        self,
        read: Callable[[Settings], Source],
        folds: int | None,
        begun: Sequence[RunConfig | None] = (),
    ) -> list[tuple[Settings, Task[Settings]]]:
        """Returns each non-IID setting of the grid, as its cells share it, and its data.

        Args:
            read: Gives a setting's data.
            folds: Those that a stored study began with.
            begun: Some of its runs, whose defaults it keeps.
        """
        split = {} if "partition" in self.fixed else {"partition": "dirichlet"}
        shared = {name: grids.DEFAULTS[name] for name in PERSONAL} | split
        base = self._settings.replace(width_factor=self.widths[0], **shared).beside(begun)
        tasks = [
            self._completed(cell, read(cell), folds)
            for cell in grids.expand(base, self.others, 1).values()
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

    def _completed(
        self, cell: Settings, source: Source, folds: int | None
    ) -> tuple[Settings, Task[Settings]]:
        """With the default split, the same test rows for all seeds, and rows for validation."""
        # Sums depend on the threads, so their number follows neither the cores nor the workers.
        changes: dict[str, object] = {"threads": cell.threads or 1}
        has_ids = source.client_train is not None and cell.clients in (None, source.default_clients)
        if has_ids and not self.fixed & {"partition", "alpha"}:
            changes["partition"] = "natural"
        if cell.test_seed is None and (source.x_test is None or cell.test_per_class):
            changes["test_seed"] = cell.seed
        rows = len(source.x_train)
        if "validation_fraction" not in self.fixed:
            share = 1 if cell.train_per_class else round(_VALIDATION_ROWS / rows, 2)
            changes["validation_fraction"] = min(max(share, 0.05), 0.2)
        if cell.epsilon:  # the runs without it are to have the same inputs
            changes["input_scaling"] = cell.input_scaling or default_scaling(cell, source)
        cell = cell.replace(**changes)
        chosen = self.fixed & {"folds", "test_fraction", "time_column", "test_per_class"}
        if not chosen and source.x_test is None and rows < _MOST_ROWS_FOR_FOLDS and folds != 1:
            with contextlib.suppress(UserError):  # such as too few groups
                folded = cell.replace(folds=folds or _FOLDS)
                return folded, load_task(folded, source)
        return cell, load_task(cell, source)
