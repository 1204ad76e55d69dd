"""The tables of a report: gaps, width exponents, costs, and the rounds to reach a score."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis.inference import intervals
from analysis.inference.gaps import mean_cost
from analysis.results import arms
from analysis.results.arms import Arm
from analysis.results.group import QUANTITIES, Section
from analysis.results.load import Run
from analysis.results.question import MEASURES, measures_of
from analysis.results.variants import RATES, split_name
from tff_wide import authors, metrics
from tff_wide.errors import UserError

BUDGETS = {"rounds": "round", "bytes": "bytes_communicated", "compute": "train_flops"}


def interval_columns(name: str, interval: intervals.Interval) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))


def interval_of(row: pd.Series, name: str) -> intervals.Interval:
    return intervals.Interval(row[name], row[f"{name}_low"], row[f"{name}_high"])


def gap_table(section: Section) -> pd.DataFrame:
    """Each non-IID setting against its control, with Student's intervals over the paired seeds."""
    metric, rows = section.metric, []
    for (variant, split, factor), arm in arms.arms_of(section).items():
        for measure in measures_of(metric):
            column = metric.column(MEASURES[measure])
            sides = [
                {run.replicate: run.score(column) for run in s}
                for s in zip(*arm.pairs, strict=True)
            ]
            if not sides or np.isnan([list(side.values()) for side in sides]).any():
                continue
            control, other = (np.array(list(arms.by_seed(side).values())) for side in sides)
            with np.errstate(all="ignore"):  # a control's score may be zero
                gap = metric.gap(control, other)
                relative = gap / control if metric.higher_is_better else gap
                rows.append(
                    {"variant": variant, "split": split, "measure": measure}
                    | {"width_factor": factor, "width": arm.splits[0].config.width}
                    | {"seeds": len(gap), "iid": control.mean(), "non_iid": other.mean()}
                    | interval_columns("gap", intervals.mean_interval(gap))
                    | interval_columns("relative", intervals.mean_interval(relative))
                    | {"control": split_name(arm.pairs[0].control)}
                )
    rows.sort(key=lambda row: (row["variant"], row["split"], row["measure"]))
    return _table(rows)


def authors_table(section: Section) -> pd.DataFrame:
    """Under their protocol: the last client's drop, beside the paper's and the aggregate's gap."""
    found = {
        key: arm.splits[0]
        for key, arm in arms.arms_of(section).items()
        if arm.splits[0].settings["protocol"] and section.metric is metrics.ACCURACY
    }
    gaps, rows = gap_table(section) if found else pd.DataFrame(), []
    for key, own in gaps.groupby(["variant", "split", "width_factor"]) if gaps.size else ():
        measures = own.set_index("measure")
        if key in found and "last_client" in measures.index:
            run, last = found[key], measures.loc["last_client"]
            setting = run.settings["model"], tuple(run.config.example_shape or ())
            rows.append(
                last[["variant", "split", "width_factor", "seeds", "iid", "non_iid"]].to_dict()
                | {"rounds": run.settings["rounds"]}
                | {"paper": authors.DROPS.get(setting, {}).get(run.width_factor, math.nan) / 100}
                | interval_columns("drop", interval_of(last, "gap"))
                | interval_columns("relative", interval_of(last, "relative"))
                | interval_columns("gap", interval_of(measures.loc["aggregate"], "gap"))
            )
    return _table(rows)


def _table(rows: list[dict[str, object]]) -> pd.DataFrame:
    """A table in which whole widths stay whole beside an infinite one."""
    table = pd.DataFrame(rows)
    for name in ("width_factor", "width"):
        if name in table and table[name].dtype == float:
            table[name] = pd.Series([row[name] for row in rows], dtype=object)
    return table


def by_seed_and_width(runs: pd.DataFrame, column: str) -> pd.DataFrame:
    """values[seed, n] for the seeds that have the value at every width."""
    return runs.pivot_table(column, index="seed", columns="width", dropna=True).dropna()


def slope_table(section: Section) -> pd.DataFrame:
    """Log-log slopes against n of each quantity's largest value, where there are three widths."""
    if not (section.finished and (section.has("ntk_drift") or section.has("linearization_gap"))):
        return pd.DataFrame()
    rows = []
    finite = section.summary.dropna(subset="width")
    for (variant, split), runs in finite.groupby(["variant", "split"]):
        for quantity in [name for name in (*QUANTITIES, "residual_decay") if name in runs]:
            values = by_seed_and_width(runs[runs[quantity] > 0], quantity)
            if len(values) and values.shape[1] >= 3:
                slope = intervals.log_log_slope(values.columns.to_numpy(), values.to_numpy())
                narrowest, widest = np.exp(np.log(values).mean()).iloc[[0, -1]]
                rows.append(
                    {"variant": variant, "split": split, "quantity": quantity, "seeds": len(values)}
                    | interval_columns("slope", slope)
                    | {"narrowest": narrowest, "widest": widest}
                )
    return pd.DataFrame(rows)


class Contender(NamedTuple):
    """A finite width and an algorithm on one split, with the runs of its best learning rate."""

    split: str
    variant: str
    width_factor: float
    rate: float
    runs: list[Run]


def contenders(section: Section) -> list[Contender]:
    runs = [r for r in section.runs if r.method.federates and math.isfinite(r.width_factor)]
    searches = arms.grouped(
        (run for run in runs if run.ended),
        lambda run: (split_name(run), section.variant(run, RATES), run.width_factor),
    )
    found = []
    for (split, variant, factor), searched in searches.items():
        by_rate = arms.grouped(searched, lambda run: run.rate)
        rivals = [Arm(factor, rate, own) for rate, own in by_rate.items()]
        if best := arms.at_best_rate(rivals, section.metric).runs:
            found.append(Contender(split, variant, factor, best[0].rate, best))
    return found if len({(own.variant, own.width_factor) for own in found}) > 1 else []


def cost_table(section: Section) -> pd.DataFrame:
    """Each contender's score within the largest budget that all of them reached.

    The score is the mean over the rows in the last 5% of the rounds that the budget pays for,
    and NaN if it pays for no row after round 0.
    """
    entries, rows = contenders(section), []
    for entry in entries:
        rivals = [run for other in entries if other.split == entry.split for run in other.runs]
        row = {name: getattr(entry, name) for name in ("split", "variant", "width_factor", "rate")}
        row["seeds"] = len({run.seed for run in entry.runs})
        for name, column in BUDGETS.items():
            budget = min(run.metrics[column].iloc[-1] for run in rivals)
            paid = {r: r.metrics["round"][r.metrics[column] <= budget].max() for r in entry.runs}
            scores = [
                r.final_rows(last)[section.metric.column()].mean() for r, last in paid.items()
            ]
            row |= {f"{name}_budget": budget, f"{name}_round": min(paid.values())}
            row |= interval_columns(f"equal_{name}", intervals.mean_interval(scores))
        rows.append(row)
    return pd.DataFrame(rows)


def traffic_table(section: Section) -> pd.DataFrame:
    """Where some message is compressed: each contender's final score, and what it spent."""
    if all(run.settings["message"] == "weights" for run in section.finished):
        return pd.DataFrame()
    rows = []
    for entry in contenders(section):
        scores = {run.replicate: run.score(section.metric.column()) for run in entry.runs}
        by_seed = list(arms.by_seed(scores).values())
        rows.append(
            {name: getattr(entry, name) for name in ("split", "variant", "width_factor", "rate")}
            | {"seeds": len(by_seed)}
            | interval_columns("score", intervals.mean_interval(by_seed))
            | {c: mean_cost(entry.runs, c) for c in ("bytes_communicated", "train_flops")}
        )
    return pd.DataFrame(rows)


def target_table(section: Section, target: float | None) -> pd.DataFrame:
    """For each run, the first evaluated round whose test score is as good as `target`.

    It also has the bytes and FLOPs spent by then. All three are empty for a run that never is.
    """
    if target is None:
        return pd.DataFrame()
    metric, rows = section.metric, []
    if metric.higher_is_better and target > 1:
        raise UserError(
            f"--target={target:g} is more than any {metric.title}. It is a fraction: for "
            f"{target:g}%, give --target={target / 100:g}."
        )
    for run in (run for run in section.started if metric.column() in run.metrics):
        scores = run.metrics[metric.column()]
        good = run.metrics[scores >= target if metric.higher_is_better else scores <= target]
        first = good.iloc[0] if len(good) else pd.Series(dtype=float)
        rows.append(
            {"run": run.name, "variant": section.variant(run), "split": split_name(run)}
            | {"width_factor": run.width_factor, "seed": run.seed, "state": run.state.value}
            | {"target": target, "reached": len(good) > 0}
            | {column: first.get(column, math.nan) for column in BUDGETS.values()}
            | {"best": scores.max() if metric.higher_is_better else scores.min()}
            | {"last_round": run.metrics["round"].iloc[-1]}
        )
    return _table(rows)
