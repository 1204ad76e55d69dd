"""FedAvg beside centralized training and beside the kernel's prediction (Fig. 5)."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis.results.group import Section
from analysis.results.load import Run
from analysis.results.variants import split_name
from analysis.settings import effective
from tff_wide.algorithms import FEDAVG
from tff_wide.errors import DamagedError
from tff_wide.storage import csv_files, files
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import FINAL_WEIGHTS

_HASHES = ("data_hash", "model_hash")
_LOSSES = ("train_loss", "test_loss")


class Beside(NamedTuple):
    """A FedAvg run, with its centralized twin and its predicted curves where they exist."""

    label: str
    fedavg: Run
    centralized: Run | None
    prediction: pd.DataFrame | None  # indexed by round

    def parameter_distance(self) -> float:
        """‖θ − θ_cen‖ at the end (Eq. 42), or NaN if the weights cannot be read."""
        assert self.centralized
        own, pooled = (run.arrays(FINAL_WEIGHTS) for run in (self.fedavg, self.centralized))
        if not (own and pooled):
            return math.nan
        names = [f"arr_{i}" for i in self.fedavg.config.trainable_arrays or range(len(own))]
        return math.hypot(*(np.linalg.norm(own[k] - pooled[k].astype(float)) for k in names))


def prediction_of(run: Run) -> pd.DataFrame | None:
    """The curves that `predict` left in a run's folder, if they are whole and are this run's.

    A prediction of format 1 has no hashes. Its losses at round 0, which must be the run's, show
    that it had the same data and network.
    """
    try:
        stored = files.read_json(run.path / "prediction.json")
    except (FileNotFoundError, DamagedError):
        return None
    table = pd.DataFrame(csv_files.read_rows(run.path / "prediction.csv"), dtype=float)
    columns = [f"{who}_{loss}" for who in ("fedavg", "flow") for loss in _LOSSES]
    if not ({"round", *columns} <= set(table) and isinstance(stored.get("settings"), dict)):
        return None
    if any(stored[key] != getattr(run.config, key) for key in _HASHES if key in stored):
        return None
    predicted = RunConfig(**vars(run.config) | {"settings": stored["settings"]})
    if effective(predicted) | {"rounds": 0} != effective(run.config) | {"rounds": 0}:
        return None
    initial = [(table[f"fedavg_{loss}"][0], run.metrics[loss].iloc[0]) for loss in _LOSSES]
    alike = all(math.isclose(theirs, ours, rel_tol=1e-4) for theirs, ours in initial)
    return table.set_index("round") if alike else None


def beside_centralized(section: Section) -> Iterator[Beside]:
    """Each finished FedAvg run that has a centralized twin or a prediction."""

    def label(run: Run) -> str:
        size = run.config.limit_kernel or f"n = {run.config.width}"
        return ", ".join(filter(None, (size, section.variant(run, ["algorithm"]), split_name(run))))

    def key(run: Run) -> tuple[float, tuple[int, int], str]:
        return run.width_factor, run.replicate, label(run)

    runs = sorted(section.finished, key=key)
    pooled = {key(run): run for run in runs if run.method.pools}
    for run in (run for run in runs if run.method is FEDAVG):
        twin, prediction = pooled.get(key(run)), prediction_of(run)
        if twin or prediction is not None:
            yield Beside(label(run), run, twin, prediction)


def centralized_table(section: Section) -> pd.DataFrame:
    """Final losses of each pair, and the distance between their weights (Eq. 42)."""
    rows = []
    for pair in beside_centralized(section):
        label, fedavg, centralized, prediction = pair
        last = fedavg.metrics.iloc[-1]
        row = {"setting": label, "seed": fedavg.seed, "round": int(last["round"])}
        for part in _LOSSES:
            row[f"fedavg_{part}"] = last[part]
            if centralized:
                row[f"centralized_{part}"] = centralized.metrics[part].iloc[-1]
            if prediction is not None:
                curve = prediction[f"fedavg_{part}"]
                row[f"predicted_{part}"] = curve.get(row["round"], np.nan)
        if centralized:
            row["parameter_distance"] = pair.parameter_distance()
        rows.append(row | {"parameter_drift": last["parameter_drift"]})
    return pd.DataFrame(rows)
