"""Groups stored runs into sweeps, and reduces each finished run to one row."""

import dataclasses
import functools
import itertools
from collections.abc import Collection
from pathlib import PurePath

import numpy as np
import pandas as pd

from analysis.results.loading import Run
from tff_wide.settings import in_final_stretch

# The axes of every figure, and the settings that change no result.
_NOT_VARIANTS = {"width_factor", "partition", "alpha", "seed"}
_NOT_VARIANTS |= {"threads", "data_dir", "checkpoint_every"}
_SCORES = ("train_loss", "test_loss", "test_accuracy")
_LOCAL_SCORES = tuple(
    f"{who}_test_{what}" for who in ("local", "last_client") for what in ("loss", "accuracy")
)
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
    """The runs that share a folder. Runs are compared only within a variant and a split."""

    name: str
    runs: list[Run]

    @functools.cached_property
    def started(self) -> list[Run]:
        return [run for run in self.runs if len(run.metrics)]

    @functools.cached_property
    def finished(self) -> list[Run]:
        return [run for run in self.started if run.state == "finished"]

    @functools.cached_property
    def _varying(self) -> list[str]:
        table = pd.DataFrame([run.settings for run in self.started], dtype=object)
        varying = [k for k in table if k not in _NOT_VARIANTS and len(set(table[k])) > 1]
        if "dataset" not in varying and len({run.config.data_hash for run in self.started}) > 1:
            varying.append("data_hash")
        return varying

    def variant(self, run: Run, ignoring: Collection[str] = ()) -> str:
        """What sets a run apart in this section, besides its width, split and seed."""
        values = run.settings | {"data_hash": run.config.data_hash[:8]}
        names = [k for k in self._varying if k not in ignoring and values[k] is not None]
        return ", ".join(f"{name}={values[name]}" for name in names)

    def has(self, column: str) -> bool:
        return any(
            column in run.metrics and run.metrics[column].notna().any() for run in self.started
        )

    @property
    def width_factors(self) -> set[int]:
        return {run.settings["width_factor"] for run in self.started}

    @property
    def score(self) -> str:
        """The column by which runs are judged."""
        classes = all(run.settings["task"] == "classification" for run in self.started)
        return "test_accuracy" if classes else "test_loss"

    @functools.cached_property
    def summary(self) -> pd.DataFrame:
        """For each finished run: scores over the last 5% of rounds, costs, and largest values."""
        return pd.DataFrame([self._summarize(run) for run in self.finished])

    def _summarize(self, run: Run) -> dict[str, object]:
        metrics = run.metrics
        final = final_rows(metrics, run.settings["rounds"])
        return {
            "run": run.name,
            "variant": self.variant(run),
            "split": split_name(run),
            **{
                key: (run.settings | vars(run.config))[key]
                for key in ("algorithm", "width_factor", "width", "parameters", "seed")
            },
            **final.reindex(columns=_SCORES + _LOCAL_SCORES).mean(),
            **metrics[list(COSTS)].iloc[-1],
            **metrics.filter(items=list(QUANTITIES)).max(),
            "residual_decay": _residual_decay(run),
        }


def final_rows(metrics: pd.DataFrame, rounds: int) -> pd.DataFrame:
    return metrics[[in_final_stretch(round_, rounds) for round_ in metrics["round"]]]


def split_name(run: Run) -> str:
    partition = run.settings["partition"]
    if partition.startswith("dirichlet"):
        return f"{partition} α={run.settings['alpha']:g}"
    return "IID" if partition == "iid" else partition


def _residual_decay(run: Run) -> float:
    """−log q of Eq. 23: the rate per round of a fit ‖g‖ ∝ qᵗ, where ‖g‖² ∝ the MSE."""
    rows = run.metrics[run.metrics["train_loss"] > 0]
    if run.settings["loss"] != "mse" or len(rows) < 2:
        return np.nan
    return -np.polyfit(rows["round"], np.log(rows["train_loss"]) / 2, 1)[0]


def group(runs: list[Run]) -> list[Section]:
    def folder(run: Run) -> str:
        return "/".join(PurePath(run.name).parts[:-1])

    grouped = itertools.groupby(sorted(runs, key=folder), folder)
    return [Section(name, list(members)) for name, members in grouped]
