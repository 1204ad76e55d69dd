"""Reads stored runs, finished or not, into pandas."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.settings import NAMES, Settings
from tff_wide.errors import NewerFormatError, UserError
from tff_wide.storage import files
from tff_wide.storage.config import RunConfig
from tff_wide.storage.manifest import MANIFEST, read_manifest
from tff_wide.storage.run_folder import CLIENT_METRICS, RunFolder, find_runs
from tff_wide.storage.status import State

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    name: str  # its path under the folder that was loaded
    path: Path
    state: State
    reason: str
    config: RunConfig
    metrics: pd.DataFrame

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The run's settings as plain, hashable values."""
        values = Settings().resolved() | dict(self.config.settings)
        return {k: ",".join(v) if isinstance(v := values[k], list) else v for k in NAMES}

    def curve(self, column: str) -> pd.Series:
        """A column of the metrics, indexed by round."""
        return self.metrics.set_index("round")[column].dropna()

    def prediction(self) -> pd.DataFrame | None:
        """The curves that `predict` left in the folder, if they are for this run's settings."""
        if not (self.path / "prediction.json").exists():
            return None
        if Settings(**files.read_json(self.path / "prediction.json")["settings"]).differences(
            self.config
        ):
            return None
        return pd.read_csv(self.path / "prediction.csv", index_col="round")


def load_runs(folder: str | Path) -> list[Run]:
    """Every run in or under a folder, and the cells of its sweeps that have not begun."""
    root = Path(folder)
    planned = {
        manifest.parent / name: settings
        for manifest in root.rglob(MANIFEST)
        for name, settings in read_manifest(manifest.parent).items()
    }
    runs = []
    for path in sorted({*find_runs(root), *planned}):
        stored = RunFolder(path)
        try:
            config = stored.config() or RunConfig(
                settings=planned[path], width=None, parameters=None, data_hash=""
            )
        except NewerFormatError:
            raise
        except UserError as error:
            _LOG.warning("%s It is left out.", error)
            continue
        name = str(path.relative_to(root)) if path != root else root.resolve().name
        state, _, reason = stored.outcome()
        runs.append(Run(name, path, state, reason, config, _metrics(stored)))
    if not runs:
        raise UserError(f"--output_dir={root} holds no runs.")
    return runs


def _metrics(folder: RunFolder) -> pd.DataFrame:
    metrics = pd.DataFrame(folder.rows(), dtype=float)
    if metrics.empty:
        return pd.DataFrame({"round": []})
    last = {row["round"]: row for row in folder.rows(CLIENT_METRICS)}  # clients are in order
    for name in ("test_accuracy", "test_loss"):
        values = {round_: row[name] for round_, row in last.items()}
        metrics[f"last_client_{name}"] = metrics["round"].map(values).astype(float)
    return metrics.astype({"round": int})


def tidy(runs: list[Run]) -> pd.DataFrame:
    rows = []
    for run in runs:
        facts = {key: getattr(run.config, key) for key in ("width", "parameters")}
        shared = {"run": run.name, "state": run.state, **run.settings, **facts}
        rows += [shared | row for row in run.metrics.to_dict("records") or [{}]]
    return pd.DataFrame(rows)


def load_sweep(output_dir: str | Path) -> pd.DataFrame:
    """A row for each run and evaluated round: `run`, `state`, every setting, and the metrics.

    A cell that has no metrics yet gets one row without them. Average only the rows whose `state`
    is finished.
    """
    return tidy(load_runs(output_dir))
