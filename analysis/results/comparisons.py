"""The tables of a report: gaps, width exponents, costs, and FedAvg against centralized training."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis.results import stats
from analysis.results.loading import Run
from analysis.results.sections import COSTS, QUANTITIES, Section, final_rows, split_name

MEASURES = {"aggregate": "", "local": "local_", "last_client": "last_client_"}
BUDGETS = {"rounds": "round", "bytes": "bytes_communicated", "compute": "train_flops"}
_RATES = ("learning_rate", "eta0")


def interval_columns(name: str, interval: stats.Interval) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))


def interval_of(row: pd.Series, name: str) -> stats.Interval:
    return stats.Interval(row[name], row[f"{name}_low"], row[f"{name}_high"])


def paired_gaps(section: Section) -> pd.DataFrame:
    """For each seed, the IID run against each non-IID run with the same other settings.

    The gap is the fall in test accuracy; for regression, the relative rise in test loss.
    """
    if not section.finished:
        return pd.DataFrame()
    runs = section.summary[section.summary["algorithm"] != "centralized"]
    is_iid, keys = runs["split"] == "IID", ["variant", "width_factor", "seed"]
    pairs = runs[~is_iid].merge(runs[is_iid].drop_duplicates(keys), on=keys, suffixes=("", "_iid"))
    tables = []
    for measure, prefix in MEASURES.items():
        iid, other = pairs[f"{prefix}{section.score}_iid"], pairs[prefix + section.score]
        if section.score == "test_accuracy":
            gap, relative = iid - other, 1 - other / iid
        else:
            gap = relative = other / iid - 1
        shared = pairs[[*keys, "split", "width", "parameters", *COSTS]]
        tables.append(
            shared.assign(measure=measure, iid=iid, non_iid=other, gap=gap, relative=relative)
        )
    return pd.concat(tables, ignore_index=True)


def gap_table(section: Section) -> pd.DataFrame:
    paired = paired_gaps(section)
    if paired.empty:
        return paired
    keys = ["variant", "split", "measure", "width_factor", "width"]
    return pd.DataFrame(
        {
            **dict(zip(keys, key, strict=True)),
            "seeds": len(seeds),
            **seeds[["iid", "non_iid"]].mean(),
            **interval_columns("gap", stats.mean_interval(seeds["gap"])),
            **interval_columns("relative", stats.mean_interval(seeds["relative"])),
        }
        for key, seeds in paired.groupby(keys)
    )


def by_seed_and_width(runs: pd.DataFrame, column: str) -> pd.DataFrame:
    """values[seed, n] for the seeds that have the value at every width."""
    return runs.pivot_table(column, index="seed", columns="width", dropna=True).dropna()


def slope_table(section: Section) -> pd.DataFrame:
    """Log-log slopes against n of each quantity's largest value, where there are three widths."""
    if not (section.finished and (section.has("ntk_drift") or section.has("linearization_gap"))):
        return pd.DataFrame()
    rows = []
    for (variant, split), runs in section.summary.groupby(["variant", "split"]):
        for quantity in [name for name in (*QUANTITIES, "residual_decay") if name in runs]:
            values = by_seed_and_width(runs[runs[quantity] > 0], quantity)
            if len(values) and values.shape[1] >= 3:
                slope = stats.log_log_slope(values.columns.to_numpy(), values.to_numpy())
                narrowest, widest = np.exp(np.log(values).mean()).iloc[[0, -1]]
                rows.append(
                    {"variant": variant, "split": split, "quantity": quantity, "seeds": len(values)}
                    | interval_columns("slope", slope)
                    | {"narrowest": narrowest, "widest": widest}
                )
    return pd.DataFrame(rows)


class Contender(NamedTuple):
    """A width and an algorithm on one split, with the runs of its best learning rate."""

    split: str
    variant: str
    width_factor: int
    rate: float
    runs: list[Run]


def contenders(section: Section) -> list[Contender]:
    """Of searched rates, the best has the most finished seeds, then the lowest train loss."""
    searches: dict[tuple[str, str, int], dict[float, list[Run]]] = {}
    for run in section.finished:
        if run.settings["algorithm"] != "centralized":
            key = split_name(run), section.variant(run, _RATES), run.settings["width_factor"]
            rate = run.settings["eta0"] or run.settings["learning_rate"]
            searches.setdefault(key, {}).setdefault(rate, []).append(run)
    if len({key[1:] for key in searches}) < 2:
        return []
    losses = section.summary.set_index("run")["train_loss"]

    def rank(item: tuple[float, list[Run]]) -> tuple[int, float]:
        return -len(item[1]), losses[[run.name for run in item[1]]].mean()

    return [
        Contender(*key, *min(rates.items(), key=rank)) for key, rates in sorted(searches.items())
    ]


def cost_table(section: Section) -> pd.DataFrame:
    """Each contender's score within the largest budget that all of them reached.

    The score is the mean over the rows in the last 5% of the rounds that the budget pays for,
    and NaN if it pays for no row after round 0.
    """
    entries, rows = contenders(section), []
    for entry in entries:
        rivals = [run for other in entries if other.split == entry.split for run in other.runs]
        row = {name: getattr(entry, name) for name in ("split", "variant", "width_factor", "rate")}
        row["seeds"] = len(entry.runs)
        for name, column in BUDGETS.items():
            budget = min(run.metrics[column].iloc[-1] for run in rivals)
            paid = [run.metrics[run.metrics[column] <= budget] for run in entry.runs]
            scores = [final_rows(m, m["round"].max())[section.score].mean() for m in paid]
            row |= {f"{name}_budget": budget, f"{name}_round": min(m["round"].max() for m in paid)}
            row |= interval_columns(f"equal_{name}", stats.mean_interval(scores))
        rows.append(row)
    return pd.DataFrame(rows)


class Twins(NamedTuple):
    """A FedAvg run, with its centralized twin and its predicted curves where they exist."""

    label: str
    fedavg: Run
    centralized: Run | None
    prediction: pd.DataFrame | None  # indexed by round

    def parameter_distance(self) -> float:
        """‖θ − θ_cen‖ at the end (Eq. 42)."""
        assert self.centralized
        paths = (run.path / "final_weights.npz" for run in (self.fedavg, self.centralized))
        with np.load(next(paths)) as own, np.load(next(paths)) as pooled:
            names = [f"arr_{i}" for i in self.fedavg.config.trainable_arrays or range(len(own))]
            return math.hypot(*(np.linalg.norm(own[k] - pooled[k].astype(float)) for k in names))


def twins(section: Section) -> Iterator[Twins]:
    def label(run: Run) -> str:
        parts = f"n = {run.config.width}", section.variant(run, ["algorithm"]), split_name(run)
        return ", ".join(filter(None, parts))

    def key(run: Run) -> tuple[int, int, str]:
        return run.settings["width_factor"], run.settings["seed"], label(run)

    runs = sorted(section.finished, key=key)
    pooled = {key(run): run for run in runs if run.settings["algorithm"] == "centralized"}
    for run in (run for run in runs if run.settings["algorithm"] == "fedavg"):
        twin, prediction = pooled.get(key(run)), run.prediction()
        if twin or prediction is not None:
            yield Twins(label(run), run, twin, prediction)


def centralized_table(section: Section) -> pd.DataFrame:
    """Final losses of each pair, and the distance between their weights (Eq. 42)."""
    rows = []
    for pair in twins(section):
        label, fedavg, centralized, prediction = pair
        last = fedavg.metrics.iloc[-1]
        row = {"setting": label, "seed": fedavg.settings["seed"], "round": int(last["round"])}
        for part in ("train_loss", "test_loss"):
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
