"""A section's results in plain sentences, and its tables as people read them."""

from collections.abc import Callable, Iterator, Mapping

import pandas as pd

from analysis.results import comparisons, stats
from analysis.results.comparisons import interval_of
from analysis.results.sections import QUANTITIES, Section
from tff_wide.machine import format_bytes

_WHO = {
    "aggregate": "the aggregate",
    "local": "the local models",
    "last_client": "the last client's model",
}
_NAMES = QUANTITIES | {"residual_decay": "decay rate of the residual"}


def sentences(section: Section, tables: Mapping[str, pd.DataFrame]) -> list[str]:
    found = [
        *_gaps(section),
        *_slopes(tables["slopes"]),
        *_centralized(tables["centralized"]),
    ]
    if not (
        section.has("linearization_gap") or section.has("ntk_drift") or tables["centralized"].size
    ):
        found += _costs(section, tables["costs"])
    if not tables["slopes"].size:
        found += _extremes(section, with_scores=not found)
    if left := len(section.runs) - len(section.finished):
        found.append(f"{left} of {len(section.runs)} runs did not finish and are in no average.")
    return found


def _about(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def _gaps(section: Section) -> Iterator[str]:
    paired = comparisons.paired_gaps(section)
    if paired.empty:
        return
    unit = "points of accuracy" if section.score == "test_accuracy" else "percent of test loss"
    for (variant, split, measure), runs in paired.groupby(["variant", "split", "measure"]):
        if measure == "last_client":
            continue
        gaps = runs.pivot_table("gap", index="seed", columns="width_factor")
        narrow, wide = gaps.columns[[0, -1]]
        first, last = (
            stats.mean_interval(gaps[k].dropna()).text(scale=100) for k in (narrow, wide)
        )
        text = (
            f"With {_about(split, variant)}, the gap of {_WHO[measure]} is {first} {unit} at "
            f"width factor {narrow}"
        )
        if narrow == wide:
            yield text + "."
            continue
        differences = (gaps[narrow] - gaps[wide]).dropna()
        if len(differences) < 2:
            verdict = "One seed gives no interval."
        elif (fall := stats.mean_interval(differences)).low > 0:
            verdict = f"Width narrows the gap, by {fall.text(scale=100)}."
        else:
            verdict = (
                "Width widens the gap."
                if fall.high < 0
                else "The change is within the seeds' noise."
            )
        yield f"{text}, and {last} at {wide}. {verdict}"


def slope_verdict(slope: stats.Interval) -> str:
    if slope.high < -0.5:
        return "falling faster than n^−½"
    if slope.low > 0:
        return "growing with width"
    if slope.low > -0.5:
        return "slower than n^−½"
    return "consistent with n^−½" if slope.high < 0 else "too uncertain to tell, so add seeds"


def _slopes(table: pd.DataFrame) -> Iterator[str]:
    if table.empty:
        return
    bounded = table[table["quantity"] != "residual_decay"]
    for (variant, split), rows in bounded.groupby(["variant", "split"]):
        verdicts: dict[str, list[str]] = {}
        for _, row in rows.iterrows():
            slope = interval_of(row, "slope")
            verdict = slope_verdict(slope) if row["seeds"] > 1 else "exponents from one seed"
            verdicts.setdefault(verdict, []).append(
                f"{_NAMES[row['quantity']]} ({slope.value:.2f})"
            )
        for verdict, names in verdicts.items():
            yield f"With {_about(split, variant)}, {verdict}: {'; '.join(names)}."


def _centralized(table: pd.DataFrame) -> Iterator[str]:
    for _, row in table.iterrows():
        text = (
            f"With {row['setting']} (seed {row['seed']}), FedAvg's training loss at round "
            f"{row['round']} is {row['fedavg_train_loss']:.5g}"
        )
        if pd.notna(row.get("predicted_train_loss")):
            text += f"; the kernel predicts {row['predicted_train_loss']:.5g}"
        if pd.notna(row.get("parameter_distance")):
            text += (
                f"; centralized training has {row['centralized_train_loss']:.5g}. Their parameters "
                f"end {row['parameter_distance']:.2g} apart, after moving "
                f"{row['parameter_drift']:.2g}"
            )
        yield text + "."


def _costs(section: Section, table: pd.DataFrame) -> Iterator[str]:
    if table.empty:
        return
    for split, rows in table.groupby("split"):
        if split == "IID" and table["split"].nunique() > 1:
            continue
        winners = []
        for budget in comparisons.BUDGETS:
            scores = rows[f"equal_{budget}"]
            best = rows.loc[
                scores.idxmax() if section.score == "test_accuracy" else scores.idxmin()
            ]
            who = _about(f"width factor {best['width_factor']}", best["variant"])
            winners.append(f"{best[f'equal_{budget}']:.3g} at equal {budget} ({who})")
        score = section.score.replace("_", " ")
        yield f"With {split}, the best mean {score} is {'; '.join(winners)}."


def _extremes(section: Section, with_scores: bool) -> Iterator[str]:
    """The narrowest against the widest, where there are too few widths or seeds for more."""
    if not section.finished:
        return
    names = {
        f"the largest {_NAMES[q]}": q for q in ("ntk_drift", "linearization_gap") if section.has(q)
    }
    if with_scores:
        names[f"the final {section.score.replace('_', ' ')}"] = section.score
    for (variant, split), runs in section.summary.groupby(["variant", "split"]):
        for name, column in names.items():
            means = runs.groupby("width")[column].mean().dropna()
            ends = [
                f"{means[n]:.3g} at n = {n}"
                for n in dict.fromkeys([*means.index[:1], *means.index[-1:]])
            ]
            if ends:
                yield f"With {_about(split, variant)}, {name} is {' and '.join(ends)}."


def readable(section: Section, name: str, table: pd.DataFrame) -> pd.DataFrame:
    """A table with its intervals as text, and without columns that say nothing."""

    def text(column: str, form: str, scale: float = 1) -> list[str]:
        return [interval_of(row, column).text(form, scale) for _, row in table.iterrows()]

    accuracy = section.score == "test_accuracy"
    form, scale = (".2f", 100) if accuracy else (".4g", 1)
    shown = table.filter(items=["variant", "split", "measure", "width_factor", "rate", "seeds"])
    if name == "gaps":
        unit = "accuracy, %" if accuracy else "loss"
        for title, column in (("IID", "iid"), ("non-IID", "non_iid")):
            shown[f"{title} {unit}"] = [format(scale * value, form) for value in table[column]]
        if accuracy:
            shown["gap, points"] = text("gap", ".2f", 100)
        shown["relative gap, %"] = text("relative", ".2f", 100)
    elif name == "slopes":
        shown["quantity"], shown["slope"] = table["quantity"].map(_NAMES), text("slope", ".2f")
        shown[["narrowest", "widest"]] = table[["narrowest", "widest"]].map("{:.3g}".format)
    elif name == "costs":
        units: dict[str, Callable[[float], str]] = {
            "rounds": "{:.0f} rounds".format,
            "bytes": format_bytes,
            "compute": "{:.2g} FLOPs".format,
        }
        shown["budget"] = [
            "; ".join(unit(row[f"{key}_budget"]) for key, unit in units.items())
            for _, row in table.iterrows()
        ]
        for budget in comparisons.BUDGETS:
            shown[f"at equal {budget}"] = text(f"equal_{budget}", form, scale)
    else:
        shown = table.map(lambda value: f"{value:.5g}" if isinstance(value, float) else value)
    shown = shown.loc[:, (shown != "").any()]
    return shown.rename(columns=lambda column: column.replace("_", " "))
