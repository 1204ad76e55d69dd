"""Tables as people read them, with text in every cell: a section's, and those under an answer."""

import math
from collections.abc import Callable

import pandas as pd

from analysis import ways
from analysis.inference.conclusions import Conclusions
from analysis.inference.exponents import QUANTITIES
from analysis.inference.intervals import Interval, with_ends
from analysis.inference.options import Option
from analysis.inference.sweep_frames import BUDGETS
from analysis.reporting.text import phrases
from analysis.reporting.text.phrases import MISSING, Units, bracketed, shown
from analysis.results import coefficients as linear
from analysis.results.arms import Arm
from analysis.results.load import Run
from tasks.settings import FEWEST_ROWS
from tff_wide.machine import format_bytes

HEADINGS = {
    "gaps": "The gap in the final rounds, with the seeds' noise only",
    "authors": "Fig. 1's drop in accuracy, as its authors measure it",
    "traffic": "The final score and its price, each with its best rate",
    "privacy": "The final score and the gap under each budget, each side with its best rate",
    "slopes": "Exponents of the width",
    "centralized": "FedAvg against centralized training",
    "costs": "Test score at equal cost, each with its best rate",
    "targets": "The first evaluated round that reaches the target, if any does",
    "clients": "The final model on each client's own test rows",
}
NOTES = {
    "gaps": "The gap is the IID score minus the non-IID one. `aggregate` scores the server's "
    "model. `local` is the mean score of the clients' models just before they are averaged, and "
    "`last_client` is that of the last client's model, which the paper's Fig. 1 shows.",
    "authors": "The paper's drops are after 2,000 rounds on MNIST, and 10,000 on CIFAR-10. A "
    "shorter run's can be far larger.",
    "slopes": "A slope is the exponent of the width n. The theorems bound it by −½ at equal "
    "rounds. But a wider network has learnt less by then. The slope at equal training loss "
    "compares the widths at the same progress.",
    "centralized": "The losses are on the training rows. `apart` is the distance of FedAvg from "
    "centralized training: Eq. 42 for the weights, and the RMS for the test outputs. `drift` is "
    "how far FedAvg's weights have moved from the start.",
}
MOST_INPUTS, MOST_CLIENTS = 200, 12  # in a page's table of coefficients
_TRAINED = ("FedAvg", "centralized", "predicted")
_KEYS = ["setting", "variant", "split", "measure", "quantity", "width_factor", "rate"]
_KEYS += ["control_rate", "seeds", "seed", "client"]


def readable(table: pd.DataFrame, units: Units) -> pd.DataFrame:
    """One of `sweep_frames.tables`, with each interval in its estimate's cell."""
    metric, digits, whole = units.metric, "{:.5g}".format, "{:,.0f}".format
    forms: dict[str, tuple[str, Callable[[float], str]]] = {
        "iid": (f"IID {metric.title}", units.score),
        "non_iid": (f"non-IID {metric.title}", units.score),
        "paper": ("the paper's drop, %", units.number),
        "drop": ("last client's drop, points", units.number),
        "gap": (f"{'aggregate ' * ('drop' in table)}gap, {metric.gap_unit}", units.number),
        "relative": ("relative, %", units.number),
        "slope": ("slope at equal rounds", "{:z.2f}".format),
        "equal_loss_slope": ("at equal loss", "{:z.2f}".format),
        "score": (metric.title, units.score),
        "target": ("target", units.score),
        "best": (f"best {metric.title}", units.score),
        "bytes_communicated": ("traffic", format_bytes),
        "train_flops": ("FLOPs", "{:.2g}".format),
        "bytes_budget": ("budget of traffic", format_bytes),
        "compute_budget": ("budget of FLOPs", "{:.2g}".format),
        **{f"equal_{budget}": (f"at equal {budget}", units.score) for budget in BUDGETS},
        **{n: (n, whole) for n in ("round", "rounds_budget", "train_examples", "test_examples")},
        **{n: (n, digits) for n in ("narrowest", "widest")},
        **{f"{n.lower()}_train_loss": (f"{n} loss", digits) for n in _TRAINED},
        "parameter_distance": ("weights apart", "{:.2g}".format),
        "output_distance": ("outputs apart", "{:.2g}".format),
        "parameter_drift": ("drift", "{:.2g}".format),
    }
    table = _supported(table)
    cells = table.filter(_KEYS).astype(str).replace({"quantity": QUANTITIES})
    for column in table.columns.intersection(list(forms)):
        title, form = forms[column]
        estimates = table.reindex(columns=with_ends(column)).to_numpy(float)
        cells[title] = [bracketed(Interval(*estimate), form) for estimate in estimates]
    if "slope" in table:
        bounded = table[table["quantity"] != "residual_decay"][with_ends("slope")]
        verdicts = {i: slope_verdict(Interval(*slope)) for i, slope in bounded.iterrows()}
        cells["at equal rounds it is"] = [verdicts.get(i, "") for i in table.index]
    return cells.loc[:, (cells != "").any()].rename(columns=lambda name: name.replace("_", " "))


def _supported(table: pd.DataFrame) -> pd.DataFrame:
    """Without one person's score, and without those at an equal budget that compare nothing.

    Such a score is one point of a noisy curve, so it needs an interval and a rival that has one.
    """
    table = table.copy()
    if "test_examples" in table:
        table.loc[table["test_examples"] < FEWEST_ROWS, "score"] = math.nan
    for column in table.columns.intersection([f"equal_{budget}" for budget in BUDGETS]):
        has_interval = table[f"{column}_low"].notna()
        rivals = has_interval.groupby(table["split"]).transform("sum")
        table.loc[~has_interval | (rivals < 2), with_ends(column)] = math.nan
    compared = table.filter([f"equal_{budget}" for budget in BUDGETS])
    return table[compared.notna().any(axis=1)] if compared.size else table


def slope_verdict(slope: Interval) -> str:
    """How an exponent's interval lies to the paper's −½."""
    if slope.high < -0.5:
        return "falling faster than n^−½"
    if slope.low > -0.5:
        return "growing with width" if slope.low > 0 else "slower than n^−½"
    return "consistent with n^−½" if slope.high < 0 else "too uncertain to tell, so add seeds"


def _rate(arm: Arm) -> str:
    if not arm.rate:
        return MISSING
    is_scaled = arm.way is not ways.PERSONAL and any(run.settings["eta0"] for run in arm.splits)
    clip = f", clip {arm.clip:g}" if arm.clip else ""
    return f"{'η₀ = ' * is_scaled}{arm.rate:g}{clip}"


def _seeds(finished: int, diverged: int) -> str:
    return f"{finished}, and {diverged} diverged" if diverged else str(finished)


def traffic(option: Option) -> str:
    unmetered = {ways.Method.POOLED: "all the data", ways.Method.ALONE: "none"}
    sent = shown(option.cost("bytes_communicated"), format_bytes)
    return unmetered.get(option.arm.way.method, sent)


def widths(answer: Conclusions) -> pd.DataFrame:
    """Each width's gap, and the scores between which it lies."""
    units = Units.of(answer.question)
    return pd.DataFrame(
        {
            "width factor": str(gap.width_factor).replace("inf", "∞"),
            "IID": units.score(gap.control_score),
            "non-IID": units.score(gap.score),
            f"gap, {units.metric.gap_unit}": bracketed(answer.verdict.interval(gap), units.number),
            "rate": _rate(answer.arm_of(gap)),
            "seeds": _seeds(gap.seeds, gap.diverged),
        }
        for gap in answer.verdict.gaps
    )


def options(answer: Conclusions) -> pd.DataFrame:
    """Each way of training: its score, its gain and its price."""
    units = Units.of(answer.question)
    has_rmse = any(math.isfinite(option.rmse) for option in answer.options)
    gains = {
        o.arm: bracketed(units.gain(o.gain), units.number)
        for o in answer.options
        if o is not answer.base
    }
    return pd.DataFrame(
        {
            "option": phrases.name(option.arm) + " (recommended)" * (option is answer.recommended),
            units.metric.title: units.score(option.score),
            **({"RMSE": phrases.quantity(option.rmse)} if has_rmse else {}),
            f"gain, {units.metric.gap_unit}": gains.get(option.arm, MISSING),
            "traffic": traffic(option),
            "FLOPs": shown(option.cost("train_flops"), "{:.2g}".format),
            "rate": _rate(option.arm),
            "seeds": _seeds(option.seeds, option.arm.diverged),
        }
        for option in answer.options
    )


def clients(answer: Conclusions) -> pd.DataFrame:
    """Each client by name: alone, under the user's own training, and as recommended."""
    units, rows = Units.of(answer.question), dict[int, dict[str, str]]()
    for name, gains in zip(("federated", "recommended"), answer.clients.values(), strict=False):
        for number, client, train_rows, test_rows, alone, score, gain in gains:
            row = rows.setdefault(number, {"client": client, "alone": units.score(alone)})
            row |= {"training rows": f"{train_rows:,}", "test rows": f"{test_rows:,}"}
            row[name] = units.score(score)
            standing = ": gains" if gain.low > 0 else ": loses" if gain.high < 0 else ""
            row[f"{name} against alone"] = units.interval(units.gain(gain)) + standing
    return pd.DataFrame(rows.values()).fillna(MISSING)


def coefficients(run: Run) -> pd.DataFrame:
    """The first of a linear model's, or no rows for another model."""
    if (table := linear.table(run)) is None:
        return pd.DataFrame()
    cells = table.iloc[:MOST_INPUTS, : 2 + (linear.SHARED in table) + MOST_CLIENTS]
    numbers = {name: cells[name].map("{:z.3g}".format) for name in cells.columns[2:]}
    return cells.assign(**numbers)


def search(answer: Conclusions) -> pd.DataFrame:
    """The rates that a study tried, with their validation scores."""
    problem, units = answer.problem, Units.of(answer.question)
    stored = {(a.way, a.width_factor): a for a in (problem.stored.arms if problem.stored else [])}
    return pd.DataFrame(
        {
            "training": phrases.name(arm),
            "chosen rate": _rate(arm),
            "rates tried": "; ".join(
                f"{rate:g}: {'diverged' if score is None else units.score(score)}"
                for rate, score in stored[arm.way.id, arm.width_factor].tried
            ),
        }
        for arm in (*problem.widths, *problem.others)
        if stored and len(arm.rates) > 1 and arm.splits
    )
