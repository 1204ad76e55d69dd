"""The tables under an answer, as text."""

from collections.abc import Sequence

import pandas as pd

from analysis.inference.alternatives import lead
from analysis.inference.assessment import Assessment, Width, mean_cost, mean_score
from analysis.inference.intervals import Interval
from analysis.reporting.advice import Answer
from analysis.reporting.sweep_tables import MISSING, shown
from analysis.reporting.text import phrases
from analysis.results.load import Run
from analysis.results.question import Question
from analysis.results.study_file import Role
from tff_wide.machine import format_bytes


def _interval(gap: Interval, question: Question) -> str:
    text = gap.text(phrases.gap_form(question), 100)
    return text.replace("-", "−").replace("[", "(").replace(", ", " to ").replace("]", ")")


def _name(factor: float) -> str:
    return str(factor).replace("inf", "∞")


def _rate(width: Width) -> str:
    scaled = any(run.settings["eta0"] for run in width.arm.splits)
    return f"η₀ = {width.arm.rate:g}" if scaled else f"{width.arm.rate:g}"


def _seeds(finished: int, diverged: int) -> str:
    return f"{finished}, and {diverged} diverged" if diverged else str(finished)


def _costs(runs: Sequence[Run]) -> dict[str, str]:
    return {
        "traffic": shown(mean_cost(runs, "bytes_communicated"), format_bytes),
        "FLOPs": shown(mean_cost(runs, "train_flops"), "{:.2g}".format),
    }


def widths(assessment: Assessment) -> pd.DataFrame:
    """Each width's rate, scores and gap."""
    question, metric = assessment.question, assessment.question.metric
    return pd.DataFrame(
        {
            "width factor": _name(width.factor),
            f"gap, {metric.gap_unit}": _interval(width.gap, question),
            metric.title: shown(width.score, metric.text),
            "IID control": shown(width.control_score, metric.text),
            "rate": _rate(width),
            "seeds": _seeds(len(width.runs), width.evidence.diverged),
        }
        for width in assessment.widths
    )


def costs(assessment: Assessment) -> pd.DataFrame:
    """What one run of each finite width costs."""
    return pd.DataFrame(
        {
            "width factor": _name(width.factor),
            "narrowest layer": width.runs[0].config.width,
            "parameters": f"{width.runs[0].config.parameters:,}",
            "rounds": width.runs[0].settings["rounds"],
            **_costs(width.runs),
            "training time": shown(mean_cost(width.runs, "train_seconds"), "{:.2g} s".format),
        }
        for width in assessment.finite
    )


def remedies(answer: Answer) -> pd.DataFrame:
    """The chosen width, its remedies and the wider widths: the gain of each, and its price."""
    found, question = answer.alternatives.of(Role.REMEDY), answer.assessment.question
    if not found:
        return pd.DataFrame()
    base, metric = found[0].base, question.metric
    options = [(f"Width factor {base.factor} as it is", base.arm)]
    options += [(item.title, item.arm) for item in found]
    wider = (width for width in answer.assessment.finite if width.factor > base.factor)
    options += [(f"Width factor {width.factor}", width.arm) for width in wider]
    rows = []
    for title, arm in options:
        runs = [run for run in arm.splits if run.finished]
        gain = _interval(lead(runs, base.runs, metric, question.column), question)
        rows.append(
            {
                "option": title,
                metric.title: shown(mean_score(runs, question.column), metric.text),
                f"gain, {metric.gap_unit}": MISSING if arm is base.arm else gain,
                **_costs(runs),
                "rate": f"{arm.rate:g}",
                "seeds": _seeds(len(runs), arm.diverged),
            }
        )
    return pd.DataFrame(rows)


def clients(answer: Answer) -> pd.DataFrame:
    """Each client by name: alone, federated and pooled."""
    table, question = answer.alternatives.by_client, answer.assessment.question
    if table.empty:
        return table
    cells = {"client": table["name"]}
    for name in (name for name in ("alone", "federated", "pooled") if name in table):
        cells[name] = [shown(score, question.metric.text) for score in table[name]]
    if "gain" in table:
        gains = [_interval(gain, question) for gain in table["gain"]]
        cells[f"gain over alone, {question.metric.gap_unit}"] = gains
    for name, column in (("training rows", "train_examples"), ("test rows", "test_examples")):
        cells[name] = [f"{count:,.0f}" for count in table[column]]
    return pd.DataFrame(cells)


def search(assessment: Assessment) -> pd.DataFrame:
    """The rates that a study tried, with their validation scores."""
    inquiry, metric = assessment.comparison.inquiry, assessment.question.metric
    return pd.DataFrame(
        {
            "training": entry.title,
            "width factor": _name(entry.width_factor),
            "chosen rate": f"{entry.rate:g}",
            "rates tried": "; ".join(
                f"{rate:g}: {'failed' if score is None else shown(score, metric.text)}"
                for rate, score in entry.tried
            ),
        }
        for entry in (inquiry.entries if inquiry else [])
        if len(entry.tried) > 1
    )
