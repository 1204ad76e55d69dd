"""Reads stored runs, finished or not, into pandas."""

import dataclasses
import functools
import logging
import math
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from analysis.settings import NAMES, Settings
from tff_wide import fields, metrics
from tff_wide.errors import DamagedError, NewerFormatError, UserError
from tff_wide.fields import Stored
from tff_wide.losses import Loss
from tff_wide.metrics import Metric
from tff_wide.settings import in_final_stretch
from tff_wide.storage import files, run_folder
from tff_wide.storage.config import RunConfig
from tff_wide.storage.manifest import MANIFEST, read_manifest
from tff_wide.storage.run_folder import OUTPUTS, RunFolder, State, find_runs

_LOG = logging.getLogger(__name__)
_DEFAULTS = Settings().resolved()
REFERENCE = "reference.json"  # in place of config.json, for a model that is no run


class Replicate(NamedTuple):
    """One repeat of an arm."""

    seed: int
    fold: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Outputs:
    """The test rows or the validation rows of a run, each by the model that its client would use.

    Attributes:
        outputs, targets: [rows, outputs].
        clients: Each row's client.
        blocks: For each row its group or its stretch of time, or None where rows are independent.
        key: Equal for runs that hold out the same rows.
        memo: What has been worked out from them already.
    """

    outputs: np.ndarray
    targets: np.ndarray
    clients: np.ndarray
    blocks: np.ndarray | None
    loss: Loss
    key: Hashable = None
    memo: dict = dataclasses.field(default_factory=dict, init=False)

    def score(self, metric: Metric) -> float:
        if metric not in self.memo:
            self.memo[metric] = metric.score(self.outputs, self.targets, self.loss)
        return self.memo[metric]

    def of(self, client: int) -> "Outputs":
        """One client's rows."""
        if client not in self.memo:
            rows = self.clients == client
            blocks = None if self.blocks is None else self.blocks[rows]
            arrays = self.outputs[rows], self.targets[rows], self.clients[rows], blocks
            self.memo[client] = Outputs(*arrays, self.loss, self.key)
        return self.memo[client]


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """A stored run.

    Attributes:
        name: Its path under the folder that was loaded.
        reason: Why it is not finished.
        metrics: A row for each evaluated round.
        code: For a crashed run, that of the notice with which it was refused.
        memo: What has been read or worked out from it already.
    """

    name: str
    path: Path
    state: State
    reason: str
    config: RunConfig
    metrics: pd.DataFrame = dataclasses.field(default_factory=lambda: pd.DataFrame({"round": []}))
    code: str = ""
    memo: dict = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The run's settings as plain, hashable values."""
        values = _DEFAULTS | dict(self.config.settings)
        plain = {name: hashable(values[name]) for name in NAMES}
        return plain | {"width_factor": math.inf} if plain["width_factor"] == "inf" else plain

    @property
    def finished(self) -> bool:
        return self.state is State.FINISHED

    @property
    def ended(self) -> bool:
        """Whether it is a result. A crash is none."""
        return self.state in (State.FINISHED, State.DIVERGED)

    @functools.cached_property
    def replicate(self) -> Replicate:
        return Replicate(self.seed, self.settings["fold"])

    @property
    def folds(self) -> int:
        return 1 if self.settings["folds"] is None else self.settings["folds"]

    @property
    def validation_rows(self) -> int:
        share = self.settings["validation_fraction"]
        return round((self.config.train_examples or 0) * share / (1 - share))

    @property
    def width_factor(self) -> float:
        return self.settings["width_factor"]

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def algorithm(self) -> str:
        return self.settings["algorithm"]

    @property
    def solved(self) -> bool:
        return self.settings["solver"] == "newton"

    @property
    def federates(self) -> bool:
        """Whether several clients train one model. The other runs are baselines."""
        return self.algorithm not in ("centralized", "local")

    @property
    def rate(self) -> float:
        """The value of --eta0 or of --learning_rate, whichever the run has. A solved one has 0."""
        return self.settings["eta0"] or self.settings["learning_rate"] or 0

    @property
    def is_control(self) -> bool:
        """Whether its clients hold identically distributed data."""
        return self.settings["shuffle_clients"] or self.settings["partition"] == "iid"

    def final_rows(self, rounds: int) -> pd.DataFrame:
        """The rows of metrics in the final stretch of the first `rounds`."""
        protocol, numbers = self.settings["protocol"], self.metrics["round"]
        return self.metrics.loc[
            [r <= rounds and in_final_stretch(r, rounds, protocol) for r in numbers]
        ]

    @functools.cached_property
    def final(self) -> dict[str, float]:
        """The mean of each column over the final stretch."""
        return self.final_rows(self.settings["rounds"]).mean().to_dict()

    def score(self, column: str) -> float:
        """A column's mean over the final stretch, or NaN if the run lacks it."""
        return float(self.final.get(column, math.nan))

    def cost(self, column: str) -> float:
        """A column's last value, or NaN if the run lacks it."""
        return float(self.metrics[column].iloc[-1]) if column in self.metrics else math.nan

    def curve(self, column: str) -> pd.Series:
        """A column of the metrics, indexed by round. It is empty if the run lacks it."""
        if column not in self.metrics:
            return pd.Series(dtype=float)
        return pd.Series(self.metrics[column].to_numpy(), self.metrics["round"]).dropna()

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        """The arrays of one of its archives, or none if that is missing or damaged."""
        try:
            return files.read_arrays(self.path / name)
        except (FileNotFoundError, DamagedError):
            return {}

    def outputs(self, part: str = "test", personal: bool = False) -> Outputs | None:
        """The final model, or the personal ones, on the test or validation rows, if it has them."""
        if (part, personal) not in self.memo:
            stored, held = self.arrays(OUTPUTS[part]), None
            if (name := "personal_outputs" if personal else "outputs") in stored:
                key = self.config.test_hash if part == "test" else bytes(stored.get("rows", 0))
                rows = stored["targets"], stored["client_test"], stored.get("blocks")
                held = Outputs(stored[name], *rows, self.config.criterion, key)
            self.memo[part, personal] = held
        return self.memo[part, personal]

    @functools.cached_property
    def class_counts(self) -> np.ndarray | None:
        """Training examples as [client, class]."""
        return self.arrays(run_folder.PARTITION).get("class_counts")


def hashable(value: Stored) -> object:
    return ",".join(value) if isinstance(value, list) else value


def load_runs(folder: str | Path) -> list[Run]:
    """Every run in or under a folder, and the cells of its sweeps that have not begun."""
    root = Path(folder).expanduser()
    planned = {
        manifest.parent / name: settings
        for manifest in root.rglob(MANIFEST)
        for name, settings in read_manifest(manifest.parent).items()
    }
    runs = []
    for path in sorted({*find_runs(root), *planned}):
        name = path.relative_to(root).as_posix() if path != root else root.resolve().name
        try:
            runs.append(load_run(path, name, planned.get(path)))
        except NewerFormatError:
            raise
        except UserError as error:
            _LOG.warning("%s It is left out.", error)
    return runs


def require_runs(runs: list[Run], folder: str | Path) -> list[Run]:
    if not runs:
        raise UserError(f"--output_dir={folder} holds no runs.")
    return runs


def load_run(path: Path, name: str, planned: Mapping[str, Stored] | None) -> Run:
    """The run in a folder. `planned` holds the settings that its sweep asked for, if any."""
    folder = RunFolder(path)
    try:
        config = folder.config()
    except DamagedError as error:
        if planned is None:
            raise
        return Run(name, path, State.DAMAGED, str(error), _planned(planned))
    config = config or _planned(planned or _DEFAULTS)
    if unknown := _unknown(config):
        known = {name: value for name, value in config.settings.items() if name not in unknown}
        reason = f"This version of tff-wide cannot read its settings. {' '.join(unknown.values())}"
        return Run(name, path, State.DAMAGED, reason, _planned(known))
    rounds = int(str(planned["rounds"])) if planned else config.rounds
    state, reached, reason, code = folder.outcome(rounds)
    if state is State.DIVERGED and reached > config.rounds:  # in its extension
        config = dataclasses.replace(config, settings={**config.settings, "rounds": rounds})
    return Run(name, path, state, reason, config, _metrics(folder), code)


def load_reference(path: Path) -> Run | None:
    """A model that has outputs and no rounds, or None if it is not whole."""
    try:
        config = RunConfig.from_json(path, files.read_json(path / REFERENCE))
    except (FileNotFoundError, DamagedError):
        return None
    run = Run(path.name, path, State.FINISHED, "", config)
    return run if all(map(run.outputs, OUTPUTS)) else None


def _unknown(config: RunConfig) -> dict[str, str]:
    """What is wrong with each setting that is of another type, or none of today's choices."""
    faults = {}
    for field in dataclasses.fields(Settings):
        if (value := config.settings.get(field.name, field.default)) != field.default:
            try:
                fields.converted(field, value)
            except UserError as error:
                faults[field.name] = str(error)
    return faults


def _planned(settings: Mapping[str, Stored]) -> RunConfig:
    return RunConfig(settings=settings, width=None, parameters=None, data_hash="")


def _metrics(folder: RunFolder) -> pd.DataFrame:
    rows = [row for row in folder.rows() if row.get("round") is not None]
    if not rows:
        return pd.DataFrame({"round": []})
    columns = {name: np.array([row[name] for row in rows], float) for name in rows[0]}
    of_clients = folder.rows(run_folder.CLIENT_METRICS)
    last = {row.get("round"): row for row in of_clients}  # clients are in order
    for metric in reversed(metrics.OF_LOCAL_MODELS):
        values = [last.get(row["round"], {}).get(metric.column()) for row in rows]
        columns[metric.column("last_client_test")] = np.array(values, float)
    return pd.DataFrame(columns | {"round": columns["round"].astype(int)})


def tidy(runs: list[Run]) -> pd.DataFrame:
    """Returns the table of `load_sweep`."""
    heads = pd.DataFrame(
        {"run": run.name, "state": run.state.value, **run.settings}
        | {"width": run.config.width, "parameters": run.config.parameters}
        for run in runs
    )
    records = [run.metrics.to_dict("records") or [{}] for run in runs]
    repeated = heads.loc[heads.index.repeat(list(map(len, records)))].reset_index(drop=True)
    # A user's probe may name a column as a setting is named.
    return repeated.join(pd.DataFrame(row for rows in records for row in rows), rsuffix="_probe")


def load_sweep(output_dir: str | Path) -> pd.DataFrame:
    """A row for each run and evaluated round: `run`, `state`, every setting, and the metrics.

    A cell that has no metrics yet gets one row without them. Average only the rows whose `state`
    is finished.

    Args:
        output_dir: A run, a sweep, a study or a folder of them.
    """
    return tidy(require_runs(load_runs(output_dir), output_dir))
