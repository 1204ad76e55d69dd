"""The tables under an answer, as text."""

import pandas as pd

from analysis import ways
from analysis.inference.conclusions import Conclusions
from analysis.inference.gaps import mean_cost
from analysis.reporting.sweep_tables import shown
from analysis.reporting.text import of_clients, phrases
from analysis.reporting.text.phrases import MISSING
from analysis.results.arms import Arm
from analysis.ways import Method
from tff_wide.machine import format_bytes


def _rate(arm: Arm) -> str:
    if arm.rate is None:
        return MISSING
    scaled = arm.way is not ways.PERSONAL and any(run.settings["eta0"] for run in arm.splits)
    return f"η₀ = {arm.rate:g}" if scaled else f"{arm.rate:g}"


def _seeds(finished: int, diverged: int) -> str:
    return f"{finished}, and {diverged} diverged" if diverged else str(finished)


def widths(found: Conclusions) -> pd.DataFrame:
    """Each width's gap. Its score is among the options."""
    question, verdict = found.question, found.verdict
    return pd.DataFrame(
        {
            "width factor": phrases.factor(gap.width_factor),
            f"gap, {question.metric.gap_unit}": phrases.cell(verdict.interval(gap), question),
            "rate": _rate(found.arm_of(gap)),
            "seeds": _seeds(gap.seeds, gap.diverged),
        }
        for gap in verdict.gaps
    )


def options(found: Conclusions) -> pd.DataFrame:
    """Each way of training: its score, its gain and its price."""
    question, metric = found.question, found.question.metric
    return pd.DataFrame(
        {
            "option": phrases.name(option.arm) + " (recommended)" * (option is found.recommended),
            metric.title: phrases.score(option.score, metric),
            f"gain, {metric.gap_unit}": MISSING
            if option is found.base
            else phrases.cell(option.gain, question),
            "traffic": "all the data"
            if option.arm.way.method is Method.POOLED
            else "none"
            if option.arm.way.method is Method.ALONE
            else shown(option.cost("bytes_communicated"), format_bytes),
            "rate": _rate(option.arm),
            "seeds": _seeds(option.seeds, option.arm.diverged),
        }
        for option in found.options
    )


def costs(found: Conclusions) -> pd.DataFrame:
    """What one run of each option costs."""
    return pd.DataFrame(
        {
            "option": phrases.name(arm),
            "narrowest layer": arm.runs[0].config.width,
            "parameters": f"{arm.runs[0].config.parameters:,}",
            "rounds": arm.runs[0].settings["rounds"],
            "FLOPs": shown(mean_cost(arm.runs, "train_flops"), "{:.2g}".format),
            "time in rounds": shown(mean_cost(arm.runs, "train_seconds"), "{:.2g} s".format),
        }
        for arm in (option.arm for option in found.options)
        if arm.way not in (ways.TREES, ways.PERSONAL)
    )


def clients(found: Conclusions) -> pd.DataFrame:
    """Each client by name: alone, under the user's own training, and as recommended."""
    question, metric = found.question, found.question.metric
    rows = {
        client.number: {"client": client.name, "alone": phrases.score(client.alone, metric)}
        for client in found.clients
    }
    for name, own in (("federated", found.clients), ("recommended", found.recommended_clients)):
        for client in (client for client in own if client.number in rows):
            gain = f"{phrases.cell(client.gain, question)}: {of_clients.standing(client)}"
            rows[client.number][name] = phrases.score(client.score, metric)
            rows[client.number][f"{name} against alone, {metric.gap_unit}"] = gain
    for client in found.clients:
        counts = {"training rows": client.train_rows, "test rows": client.test_rows}
        rows[client.number] |= {name: f"{count:,}" for name, count in counts.items()}
    return pd.DataFrame(rows.values()).fillna(MISSING)


def search(found: Conclusions) -> pd.DataFrame:
    """The rates that a study tried, with their validation scores."""
    setting, metric = found.setting, found.question.metric
    stored = {(a.way, a.width_factor): a for a in (setting.stored.arms if setting.stored else [])}
    return pd.DataFrame(
        {
            "training": phrases.name(arm),
            "chosen rate": _rate(arm),
            "rates tried": "; ".join(
                f"{rate:g}: {'diverged' if score is None else phrases.score(score, metric)}"
                for rate, score in stored[arm.way.id, arm.width_factor].tried
            ),
        }
        for arm in (*setting.widths, *setting.others)
        if stored and len(arm.rates) > 1 and arm.splits
    )
