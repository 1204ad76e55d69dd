"""Compares cells with the runs that are stored, before any of them runs. It writes nothing."""

import collections
import contextlib
import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from analysis.runs import identity
from analysis.settings import Settings, place_of
from analysis.sweeps import grid
from analysis.workers import jobs
from analysis.workers.pool import Pool
from tasks.settings import READER_SETTINGS
from tasks.source import Source
from tasks.task import load_task
from tff_wide.errors import UserError
from tff_wide.fields import stored
from tff_wide.methods import OPTION_NAMES
from tff_wide.notices import Notice
from tff_wide.settings import FAMILIES, PERSONAL
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import CONFIG, RunFolder, State

ENDED = (State.FINISHED, State.DIVERGED)
# What a report compares. Another value of these adds cells, where any other setting is refused.
_COMPARED = {"width_factor", "partition", "alpha", "classes_per_client", "shuffle_clients"}
_COMPARED |= {"algorithm", *OPTION_NAMES, "fold"}


class Likeness(NamedTuple):
    """How a cell's model stands to a run's."""

    computes_alike: bool
    same_code: bool  # so also at other widths, and in its initial weights


Cells = Mapping[str, Settings]  # by the name of their folder
Runs = Mapping[Path, RunConfig]


def stored_runs(root: Path) -> Runs:
    """Returns the runs in a sweep's folder whose settings can be read."""
    if (root / CONFIG).exists():
        raise UserError(
            f"--output_dir={root} holds a single run. A sweep needs a folder of its own."
        )
    runs = {}
    for path in sorted(root.glob("[!.]*")):
        with contextlib.suppress(UserError, OSError):  # it matters only if it is a cell's
            if config := RunFolder(path).config():
                runs[path] = config
    return runs


class Checks:
    """The comparisons of one sweep or study. It reads each data set and each own part once."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._hashes: dict[object, identity.Hashes] = {}
        self._first_hashes: dict[object, str | None] = {}
        self._models: dict[object, Likeness] = {}

    def hashes(self, cell: Settings) -> identity.Hashes:
        """Returns by flag the hash of what a cell points to, as it was when first asked for."""
        if (key := _pointers(cell)) not in self._hashes:
            hashes = dict(identity.hashes(cell, self.pool.sources.of(cell)))
            for part in cell.own_parts.items():
                hashes[part[0]] = self._first_hashes.setdefault(part, hashes[part[0]])
            self._hashes[key] = hashes
        return self._hashes[key]

    def state(self, cell: Settings, path: Path) -> State:
        """Returns the state of a cell, or refuses a folder that holds another run."""
        config = identity.check_resumable(cell, folder := RunFolder(path))
        identity.require_same_hashes(folder, config, cell, self.hashes(cell))
        if config and not self._has("model", cell, path, config):
            raise identity.changed("model", folder, config, cell)
        state = folder.outcome(cell.rounds).state
        if state in ENDED and not config:
            return State.DAMAGED  # its settings are lost
        has_more_to_do = state is State.FINISHED and not folder.is_done(cell)
        return State.RUNNING if has_more_to_do else state

    def require_one_version(
        self, cells: Iterable[Settings], root: Path, runs: Runs, adds_runs: bool
    ) -> None:
        """Refuses to add cells beside a run whose files or objects have been edited since.

        Objects may share a name, so a run passes if any cell that names the same has its content.
        """
        kinds = {_pointers(cell): cell for cell in cells}.values()
        for path, config in runs.items():
            parts = config.parts if config.parts and RunFolder(path).keeps_rounds() else ()
            for flag in ("dataset", *["anchors"] * bool(config.anchors_hash), "model", *parts):
                alike = [cell for cell in kinds if self._names_same(flag, cell, config)]
                if alike and not any(self._has(flag, cell, path, config) for cell in alike):
                    raise identity.changed(flag, RunFolder(path), config, alike[0])
                if flag == "model" and alike and adds_runs:
                    self._require_same_code(alike, path, config)
            identity.require_same_rows(root, config)

    def _require_same_code(self, cells: list[Settings], path: Path, config: RunConfig) -> None:
        if not any(self._likeness(cell, path, config).same_code for cell in cells):
            raise UserError(
                f"The code of --model={cells[0].model} has changed since {path} was started, or "
                "another version of tff-wide or Python read it. New runs could be of another "
                "model. Restore it, or choose another --output_dir.",
                "changed",
            )

    def sweep(self, cells: Cells, root: Path) -> dict[str, tuple[Settings, State]]:
        """Returns each cell and its state by folder name, or refuses the sweep."""
        runs = stored_runs(root)
        cells = {name: cell.repeatable().beside(runs.values()) for name, cell in cells.items()}
        placed = self._place(cells, root, runs)
        checked = {name: (cell, self.state(cell, root / name)) for name, cell in placed.items()}
        if any(state not in ENDED for _, state in checked.values()):
            adds_runs = any(root / name not in runs for name in placed)
            self.require_one_version(placed.values(), root, runs, adds_runs)
        if not any(root / name in runs for name in placed):
            self._require_some_task(placed.values())
        if any(root / name not in runs for name in placed):
            self.require_growth(placed.values())
        return checked

    def require_growth(self, cells: Iterable[Settings]) -> None:
        """Refuses a user's model that these cells have at several widths, if it does not grow."""
        families = collections.defaultdict(list)
        for cell in (cell for cell in cells if cell.model not in FAMILIES and not cell.infinite):
            families[cell.model, cell.model_args].append(cell)
        for members in families.values():
            narrowest = min(members, key=lambda cell: cell.width_factor)
            if (widest := max(cell.width_factor for cell in members)) > narrowest.width_factor:
                work = functools.partial(_refusal_of_growth, widest=widest)
                job = jobs.pack(work, self.pool.sources.of(narrowest), narrowest, Path())
                ((_, refusal, _),) = self.pool.as_completed({"growth": job})
                if isinstance(refusal, Notice):
                    raise UserError(refusal.text, refusal.code, refusal.fix)

    def _place(self, cells: Cells, root: Path, runs: Runs) -> Cells:
        """A cell that is stored already keeps its folder, whatever its name."""
        alike = collections.defaultdict(list)
        for path, config in runs.items():
            alike[config.settings.get("seed"), config.settings.get("width_factor")].append(path)
        # A run takes other personal models, unless the grid compares them.
        in_grid = len({tuple(getattr(cell, k) for k in PERSONAL) for cell in cells.values()}) > 1
        homes = {}
        for name, cell in cells.items():
            paths = alike[cell.seed, stored(cell.width_factor)]
            matches = (
                path.name
                for path in sorted(paths, key=lambda path: path.name != name)
                if path.name == name or not in_grid or _has_personal_models(cell, runs[path])
                if not cell.changes(runs[path])
                if all(self._has(f, cell, path, runs[path]) for f in (*self.hashes(cell), "model"))
            )
            homes[name] = next(matches, "")
        taken = set(homes.values())
        return {homes[n] or self._free_name(n, c, root, runs, taken): c for n, c in cells.items()}

    def _free_name(self, name: str, cell: Settings, root: Path, runs: Runs, taken: set[str]) -> str:
        """The name, with what sets this cell apart from a run that has it."""
        while config := runs.get(root / name):
            others = tuple(f for f in cell.own_parts if not self._names_same(f, cell, config))
            changes = cell.changes(config) | identity.spelled_otherwise(cell, config, others)
            if changes and changes.keys() <= _COMPARED:
                shown = {key: here for key, (here, _) in changes.items() if here is not None}
                name = grid.joined(grid.name_of(shown), name)
            elif name in taken:  # by another object of the same name
                name = grid.joined(name, "other")
            else:
                break  # `state` says what the conflict is
        return name

    def _has(self, flag: str, cell: Settings, path: Path, config: RunConfig) -> bool:
        """Whether a flag points to the data or the code that the run had."""
        if flag != "model":
            return self.hashes(cell).get(flag) == identity.stored_hashes(config).get(flag)
        return self._likeness(cell, path, config).computes_alike

    def _likeness(self, cell: Settings, path: Path, config: RunConfig) -> Likeness:
        if cell.model in FAMILIES:
            return Likeness(True, True)  # its settings say all
        if (key := (cell.model, config.model_hash)) not in self._models:
            job = jobs.pack(_builds_same_model, self.pool.sources.of(cell), cell, path)
            ((_, same, _),) = self.pool.as_completed({path.name: job})
            if isinstance(same, jobs.Lost):
                why = same.reason.partition("\n")[0]
                raise UserError(f"--model={cell.model} cannot be compared with {path}: {why}")
            assert isinstance(same, Likeness)
            self._models[key] = same
        return self._models[key]

    def _names_same(self, flag: str, cell: Settings, config: RunConfig) -> bool:
        """Whether a flag names the file or the object that it named for the run."""
        names = READER_SETTINGS if flag == "dataset" else (flag,)
        return bool(flag == "model" or self.hashes(cell).get(flag)) and all(
            name in (flag, "test_dataset") and _places(here) == _places(there)
            for name, (here, there) in identity.spelled_otherwise(cell, config, names).items()
        )

    def _require_some_task(self, cells: Iterable[Settings]) -> None:
        """A mistake in the data settings of every cell is said once, and nothing is written."""
        refusals = []
        for cell in cells:
            try:
                load_task(cell, self.pool.sources.of(cell))
                return
            except UserError as error:
                refusals.append(error)
        raise refusals[0]


def _builds_same_model(source: Source, cell: Settings, path: Path) -> Likeness | jobs.Lost:
    """Whether the cell's function builds the run's model. It may crash, so a worker calls this."""
    from tff_wide.models import assembly

    config = RunFolder(path).config()
    assert config
    try:
        settings, shape, outputs = cell.as_in(config), config.example_shape, config.outputs
        if not (shape and outputs):
            data = load_task(settings, source).data
            shape, outputs = data.input_shape, data.outputs
        assembly.stored_model(settings.at_finite_width(), tuple(shape), outputs, config)
    except UserError as error:
        is_other = error.notice.code == "model_changed"
        return Likeness(False, False) if is_other else jobs.Lost(error.notice.text)
    return Likeness(True, assembly.family_hash_of(settings) == config.family_hash)


def _refusal_of_growth(source: Source, cell: Settings, _: Path, widest: int) -> Notice | None:
    """Any other fault of the model is left to its runs, as some widths may be sound."""
    from tff_wide.models import growth

    try:
        data = load_task(cell, source).data
        growth.require_growth(cell, widest, data.input_shape, data.outputs)
    except UserError as error:
        return error.notice if error.notice.code in growth.CODES else None
    return None


def _pointers(cell: Settings) -> tuple[object, ...]:
    files = (getattr(cell, name) for name in (*READER_SETTINGS, "model"))
    return *files, cell.has_pool and cell.anchors, *cell.own_parts.items()


def _places(value: object) -> set[str]:
    return set(map(place_of, value if isinstance(value, list) else [str(value)]))


def _has_personal_models(cell: Settings, config: RunConfig) -> bool:
    asked = cell.resolved()
    return all(asked[k] == config.settings.get(k, getattr(Settings, k)) for k in PERSONAL)
