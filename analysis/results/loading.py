"""Reads stored runs, finished or not, into pandas."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.runs.workers import ERROR_FILE
from analysis.settings import NAMES, Settings
from tff_wide.errors import NewerFormatError, UserError
from tff_wide.storage import files
from tff_wide.storage.run_folder import CLIENT_METRICS, MANIFEST, RunFolder, require_known_format

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    name: str  # its path under the folder that was loaded
    path: Path
    state: str
    reason: str
    config: dict[str, Any]
    metrics: pd.DataFrame

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The run's settings as plain, hashable values."""
        values = Settings().resolved() | self.config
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


def run_state(folder: RunFolder) -> tuple[str, str]:
    """One of pending, running, finished, diverged, crashed and damaged, and the reason if any."""
    status, error = folder.status(), folder.path / ERROR_FILE
    if status["state"] == "diverged":
        return "diverged", status.get("message", "")
    if folder.is_whole():
        return "finished", ""
    if error.exists():
        return "crashed", error.read_text(errors="replace").partition("\n\n")[0].strip()
    if status["state"] == "finished":
        return "damaged", "Its results are incomplete. Run the same command again to restore them."
    if (folder.path / "config.json").exists():
        return "running", f"It has reached round {folder.reached()}."
    return "pending", "It has not started."


def read_manifest(folder: Path) -> dict[str, dict[str, Any]]:
    """The settings of every cell that was asked of a sweep, by folder name."""
    if not (folder / MANIFEST).exists():
        return {}
    manifest = files.read_json(folder / MANIFEST)
    require_known_format(folder / MANIFEST, manifest)
    return manifest["cells"]


def load_runs(folder: str | Path) -> list[Run]:
    """Every run in or under a folder, and the cells of its sweeps that have not begun."""
    root = Path(folder)
    planned = {
        manifest.parent / name: settings
        for manifest in root.rglob(MANIFEST)
        for name, settings in read_manifest(manifest.parent).items()
    }
    runs = []
    for path in sorted({config.parent for config in root.rglob("config.json")} | set(planned)):
        stored = RunFolder(path)
        try:
            config = stored.config() or planned[path]
        except NewerFormatError:
            raise
        except UserError as error:
            _LOG.warning("%s It is left out.", error)
            continue
        name = str(path.relative_to(root)) if path != root else root.resolve().name
        runs.append(Run(name, path, *run_state(stored), config, _metrics(stored)))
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
        facts = {key: run.config.get(key) for key in ("width", "parameters")}
        shared = {"run": run.name, "state": run.state, **run.settings, **facts}
        rows += [shared | row for row in run.metrics.to_dict("records") or [{}]]
    return pd.DataFrame(rows)


def load_sweep(output_dir: str | Path) -> pd.DataFrame:
    """A row for each run and evaluated round: `run`, `state`, every setting, and the metrics.

    A cell that has no metrics yet gets one row without them. Average only the rows whose `state`
    is finished.
    """
    return tidy(load_runs(output_dir))
