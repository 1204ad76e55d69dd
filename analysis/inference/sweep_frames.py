"""The numbers of a section's tables, as its CSV files hold them."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis.inference import gaps, intervals
from analysis.inference.clients import same_clients
from analysis.inference.exponents import QUANTITIES, slope_table
from analysis.inference.intervals import with_ends
from analysis.results import arms
from analysis.results.group import Section, grouped, on_shared_folds
from analysis.results.load import Run
from analysis.results.question import MEASURES, measures_of
from analysis.results.variants import RATES, Key
from analysis.settings import effective
from tff_wide import authors, metrics
from tff_wide.errors import DamagedError, UserError
from tff_wide.losses import MSE
from tff_wide.metrics import Metric
from tff_wide.storage import csv_files, files
from tff_wide.storage.run_folder import CLIENT_SCORES, FINAL_WEIGHTS

BUDGETS = {"rounds": "round", "bytes": "bytes_communicated", "compute": "train_flops"}
LOSSES = ("train_loss", "test_loss")


def tables(section: Section, target: float | None = None) -> dict[str, pd.DataFrame]:
    """Returns each table that applies to a section, by the name of its file."""
    gap_rows, summary = gap_table(section), summary_table(section)
    named = {
        "summary": summary,
        "gaps": gap_rows,
        "slopes": slope_table(section, summary),
        "centralized": centralized_table(section),
        "traffic": traffic_table(section),
        "privacy": privacy_table(section),
        "authors": authors_table(section, gap_rows),
        "costs": cost_table(section),
        "targets": _table(() if target is None else _target_rows(section, target)),
        "clients": _table(_client_rows(section)),
    }
    return {name: table for name, table in named.items() if table.size}


def mean_columns(
    name: str, values: Iterable[float], limits: tuple[float, float] = (-math.inf, math.inf)
) -> dict[str, float]:
    """The mean of the seeds' values, with Student's interval as far as the `limits` allow."""
    interval = intervals.mean_interval(list(values)).within(limits)
    return dict(zip(with_ends(name), interval, strict=True))


def _table(rows: Iterable[Mapping[str, object]]) -> pd.DataFrame:
    """A table in which whole widths stay whole beside an infinite one."""
    table = pd.DataFrame(rows := list(rows))
    for name in table.select_dtypes(float).filter(["width_factor", "width"]):
        table[name] = pd.Series([row[name] for row in rows], dtype=object)
    return table


def summary_table(section: Section) -> pd.DataFrame:
    """For each finished run: scores over the last 5% of rounds, costs, and largest values."""
    rows = []
    for run in section.finished:
        scores = [m.column(part) for part in MEASURES.values() for m in metrics.OF_LOCAL_MODELS]
        scores += [name for name in run.metrics if name.startswith(("test_", "validation_"))]
        variant, split, factor = section.key(run)
        rows.append(
            {"run": run.name, "variant": variant, "split": split, "algorithm": run.algorithm}
            | {"width_factor": factor, "width": run.config.width}
            | {"parameters": run.config.parameters, "seed": run.seed}
            | ({"fold": run.replicate.fold} if run.folds > 1 else {})
            | {column: run.score(column) for column in ("train_loss", *scores)}
            | {c: run.cost(c) for c in ("bytes_communicated", "train_flops", "train_seconds")}
            | {name: run.metrics[name].max() for name in QUANTITIES if name in run.metrics}
            | {"residual_decay": _residual_decay(run)}
        )
    return pd.DataFrame(rows)


def _residual_decay(run: Run) -> float:
    """−log q of Eq. 23: the rate per round of a fit ‖g‖ ∝ qᵗ, where ‖g‖² ∝ the MSE."""
    losses = run.curve("train_loss").loc[lambda losses: losses > 0]
    if run.settings["loss"] != MSE.name or len(losses) < 2:
        return math.nan
    return -np.polyfit(losses.index, np.log(losses) / 2, 1)[0]


def gap_table(section: Section) -> pd.DataFrame:
    """Each non-IID arm against its control, with Student's intervals over the paired seeds."""
    metric, every, rows = section.metric, arms.arms_of(section), []
    for (variant, split, factor), arm in every.items():
        rivals = (rival for key, rival in every.items() if key[:2] == (variant, split))
        unscored = {"iid": math.nan, "non_iid": math.nan} if arm.lacks_a_fold(rivals) else {}
        for measure in measures_of(metric):
            scores = gaps.paired_scores(arm, metric.column(MEASURES[measure]))
            if not scores or np.isnan(list(scores.values())).any():
                continue
            sides = (arms.by_seed({key: both[i] for key, both in scores.items()}) for i in (0, 1))
            control, other = (np.array(list(side.values())) for side in sides)
            with np.errstate(all="ignore"):  # a control's score may be zero
                gap = metric.gap(control, other)
                rows.append(
                    {"variant": variant, "split": split, "measure": measure}
                    | {"width_factor": factor, "width": arm.splits[0].config.width}
                    | {"seeds": len(gap), "iid": control.mean(), "non_iid": other.mean()}
                    | unscored
                    | mean_columns("gap", gap, metric.gaps)
                    | mean_columns("relative", *_relative(gap, control, metric))
                    | {"control": section.key(arm.pairs[0][0]).split}
                )
    return _table(sorted(rows, key=lambda row: (row["variant"], row["split"], row["measure"])))


def _relative(
    gap: np.ndarray, control: np.ndarray, metric: Metric
) -> tuple[np.ndarray, tuple[float, float]]:
    """The gap as a share of the control's score, and its limits."""
    return (
        (gap / control, (-math.inf, metric.gaps[1]))
        if metric.higher_is_better
        else (gap, metric.gaps)
    )


def authors_table(section: Section, gap_rows: pd.DataFrame) -> pd.DataFrame:
    """Under their protocol: the last client's drop, beside the paper's and the aggregate's gap."""
    measured = {(*(r[n] for n in Key._fields), r["measure"]): r for _, r in gap_rows.iterrows()}
    rows = []
    for key, arm in arms.arms_of(section).items() if section.metric is metrics.ACCURACY else ():
        run, last = arm.splits[0], measured.get((*key, "last_client"))
        if run.settings["protocol"] and last is not None:
            drops = authors.DROPS.get((run.settings["model"], (*(run.config.example_shape or ()),)))
            paper = (drops or {}).get(run.width_factor, math.nan) / 100
            rows.append(
                dict(last[[*Key._fields, "seeds", "iid", "non_iid"]])
                | {"rounds": run.settings["rounds"], "paper": paper}
                | dict(zip(with_ends("drop"), last[with_ends("gap")], strict=True))
                | dict(last[with_ends("relative")])
                | dict(measured[*key, "aggregate"][with_ends("gap")])
            )
    return _table(rows)


def contenders(section: Section) -> dict[Key, arms.Arm]:
    """Each finite width and variant on each split at its best rate, where it has a rival.

    They keep the runs of the folds that all of them have.
    """
    runs = (r for r in section.runs if r.ended and r.federates and math.isfinite(r.width_factor))
    searches = grouped(runs, lambda run: section.key(run, RATES))
    keys = sorted(searches, key=lambda key: key.split)
    best = {key: arm for key in keys if (arm := arms.best_of(searches[key], section.metric)).runs}
    rivals = collections.Counter(key.split for key in best)
    kept = on_shared_folds({key: arm.runs for key, arm in best.items() if rivals[key.split] > 1})
    return {key: dataclasses.replace(best[key], splits=runs) for key, runs in kept.items()}


def cost_table(section: Section) -> pd.DataFrame:
    """Each contender's score within the largest budget that all of them reached.

    The score is the mean over the rows in the last 5% of the rounds that the budget pays for,
    and NaN if it pays for no row after round 0.
    """
    entries, score, rows = contenders(section), section.metric.column(), []
    for key, arm in entries.items():
        rivals = [
            run for other in entries if other.split == key.split for run in entries[other].runs
        ]
        row = {"split": key.split, **key._asdict(), "rate": arm.rate}
        row["seeds"] = len({run.seed for run in arm.runs})
        for name, column in BUDGETS.items():
            budget = min(run.cost(column) for run in rivals)
            paid = {r: r.metrics["round"][r.metrics[column] <= budget].max() for r in arm.runs}
            scores = (run.final_rows(last)[score].mean() for run, last in paid.items())
            row[f"{name}_budget"] = int(budget) if column == "round" else budget
            row |= {
                f"{name}_round": min(paid.values()),
                **mean_columns(f"equal_{name}", scores, section.metric.scores),
            }
        rows.append(row)
    return pd.DataFrame(rows)


def seed_means(runs: Iterable[Run], column: str) -> list[float]:
    """Each seed's mean of a column in the last 5% of rounds."""
    return list(arms.by_seed({run.replicate: run.score(column) for run in runs}).values())


def traffic_table(section: Section) -> pd.DataFrame:
    """Where some message is compressed: each contender's final score, and what it spent."""
    rows, compresses = [], any(run.settings["message"] != "weights" for run in section.finished)
    for key, arm in contenders(section).items() if compresses else ():
        scores = seed_means(arm.runs, section.metric.column())
        rows.append(
            {"split": key.split, **key._asdict(), "rate": arm.rate, "seeds": len(scores)}
            | mean_columns("score", scores, section.metric.scores)
            | {c: gaps.mean_cost(arm.runs, c) for c in ("bytes_communicated", "train_flops")}
        )
    return pd.DataFrame(rows)


def privacy_table(section: Section) -> pd.DataFrame:
    """Where some runs are private: each width's score and gap, with a rate for each side."""
    rows, metric, has_budget = [], section.metric, any(r.config.privacy for r in section.finished)
    best = contenders(section) if has_budget and not section.study else {}
    for key, arm in best.items():
        if arm.runs[0].is_control:
            continue
        shuffled = section.variants.key(arm.runs[0], shuffle_clients=True).split
        control = best.get(key._replace(split=shuffled)) or best.get(key._replace(split="IID"))
        both = dataclasses.replace(arm, controls=control.runs if control else ())
        by_seed = arms.by_seed(gaps.gaps_of(gaps.paired_scores(both, metric.column()), metric))
        scores = seed_means(arm.runs, metric.column())
        variant, epsilon = key.variant, arm.runs[0].settings["epsilon"]
        if not (epsilon and section.variants.varies("epsilon")):  # or the variant names it
            budget = f"epsilon={epsilon}" if epsilon else "no privacy"
            variant = ", ".join(filter(None, (variant, budget)))
        rows.append(
            key._replace(variant=variant)._asdict()
            | {"rate": arm.rate, "control_rate": control and control.rate, "seeds": len(scores)}
            | mean_columns("score", scores, metric.scores)
            | mean_columns("gap", by_seed.values(), metric.gaps)
        )
    return _table(rows)


def _target_rows(section: Section, target: float) -> Iterator[dict[str, object]]:
    """For each run, the first evaluated round whose test score is as good as `target`, if any."""
    metric = section.metric
    if metric.higher_is_better and target > 1:
        raise UserError(
            f"--target={target:g} is more than any {metric.title}. It is a fraction: for "
            f"{target:g}%, give --target={target / 100:g}."
        )
    for run in (run for run in section.started if metric.column() in run.metrics):
        scores = run.metrics[metric.column()]
        good = run.metrics[scores >= target if metric.higher_is_better else scores <= target]
        yield (
            {"run": run.name, **section.key(run)._asdict(), "seed": run.seed}
            | {"state": run.state.value, "target": target, "reached": len(good) > 0}
            | {c: float(next(iter(good.get(c, ())), math.nan)) for c in BUDGETS.values()}
            | {"best": scores.max() if metric.higher_is_better else scores.min()}
            | {"last_round": run.metrics["round"].iloc[-1]}
        )


def _client_rows(section: Section) -> Iterator[dict[str, object]]:
    """Each client's final score on its own rows: the mean over seeds, or else the first seed's."""
    columns = ["train_examples", "test_examples", section.metric.column()]
    for key, runs in grouped(section.finished, section.key).items():
        runs = runs if same_clients(runs) else [min(runs, key=lambda run: run.replicate)]
        try:
            stored = [pd.read_csv(run.path / CLIENT_SCORES)[columns].astype(float) for run in runs]
        except (OSError, ValueError, KeyError):
            continue
        means = pd.concat(stored).groupby(level=0).mean().rename(columns={columns[2]: "score"})
        head = key._asdict() | {"seeds": len({run.seed for run in runs})}
        for name, row in zip(runs[0].config.client_names, means.to_dict("records"), strict=False):
            yield head | {"client": name} | row


class Twins(NamedTuple):
    """A FedAvg run, with its centralized twin and its predicted curves where they exist."""

    setting: str  # what sets it apart, beside its width
    fedavg: Run
    centralized: Run | None
    prediction: pd.DataFrame | None  # indexed by round

    @property
    def label(self) -> str:
        size = self.fedavg.config.limit_kernel or f"n = {self.fedavg.config.width}"
        return ", ".join(filter(None, (size, self.setting)))

    @property
    def distances(self) -> tuple[float, float]:
        """From its twin at the end: ‖θ − θ_cen‖ of Eq. 42, and the RMS over the test outputs."""
        assert self.centralized
        ours, theirs = self.fedavg.outputs(), self.centralized.outputs()
        apart = ours.outputs - theirs.outputs.astype(float) if ours and theirs else np.zeros(0)
        rms = math.sqrt(np.square(apart).mean()) if apart.size else math.nan
        return _distance(self.fedavg, self.centralized), rms


def twins_of(section: Section) -> Iterator[Twins]:
    """Each finished FedAvg run that has a centralized twin or a prediction (Fig. 5)."""

    def key(run: Run) -> tuple[float, tuple[int, int], str]:
        setting = ", ".join(filter(None, section.key(run, ["algorithm"])[:2]))
        return run.width_factor, run.replicate, setting

    pooled = {key(run): run for run in section.finished if run.algorithm == "centralized"}
    for run in sorted((run for run in section.finished if run.algorithm == "fedavg"), key=key):
        twin, prediction = pooled.get(key(run)), prediction_of(run)
        if twin or prediction is not None:
            yield Twins(key(run)[2], run, twin, prediction)


def prediction_of(run: Run) -> pd.DataFrame | None:
    """The curves that `predict` left in a run's folder, if they are whole and are this run's."""
    try:
        stored = files.read_json(run.path / "prediction.json")
        predicted = dataclasses.replace(run.config, settings=dict(stored["settings"]))
        table = pd.DataFrame(csv_files.read_rows(run.path / "prediction.csv"), dtype=float)
        table = table.set_index("round")[[f"{by}_{c}" for by in ("fedavg", "flow") for c in LOSSES]]
    except (FileNotFoundError, DamagedError, KeyError, TypeError, ValueError):
        return None
    hashes = [name for name in ("data_hash", "model_hash") if name in stored]
    starts = [(table[f"fedavg_{loss}"].iloc[0], run.metrics[loss].iloc[0]) for loss in LOSSES]
    is_this_run = (
        all(stored[name] == getattr(run.config, name) for name in hashes)
        and effective(predicted) | {"rounds": 0} == effective(run.config) | {"rounds": 0}
        and all(math.isclose(*losses, rel_tol=1e-4) for losses in starts)
    )
    return table if is_this_run else None


def centralized_table(section: Section) -> pd.DataFrame:
    """The twins' final losses, and the distance ‖θ − θ_cen‖ between their weights (Eq. 42)."""
    rows = []
    for twins in twins_of(section):
        _, fedavg, centralized, prediction = twins
        row = {"setting": twins.label, "seed": fedavg.seed, "round": int(fedavg.cost("round"))}
        for loss in LOSSES:
            row[f"fedavg_{loss}"] = fedavg.cost(loss)
            if centralized:
                row[f"centralized_{loss}"] = centralized.cost(loss)
            if prediction is not None:
                row[f"predicted_{loss}"] = prediction[f"fedavg_{loss}"].get(row["round"], math.nan)
        if centralized:
            row["parameter_distance"], row["output_distance"] = twins.distances
        rows.append(row | {"parameter_drift": fedavg.cost("parameter_drift")})
    return pd.DataFrame(rows)


def _distance(first: Run, second: Run) -> float:
    ours, theirs = first.arrays(FINAL_WEIGHTS), second.arrays(FINAL_WEIGHTS)
    if not (ours and theirs):
        return math.nan
    names = [f"arr_{i}" for i in first.config.trainable_arrays or range(len(ours))]
    return math.hypot(*(np.linalg.norm(ours[name] - theirs[name].astype(float)) for name in names))
