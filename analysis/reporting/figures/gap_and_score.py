"""The figure of an answer: the score between its baselines, and the gap against its bound."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.inference.assessment import Assessment
from analysis.reporting.advice import Answer
from analysis.reporting.figures.style import GREY, ORANGE, limit_name, literal, width_axis
from analysis.results.study_file import Role

_SPLIT, _CONTROL, _MET = "#332288", "#44AA99", "#117733"
_FARTHEST = 4  # a baseline more than this many spans of the scores away is named, not drawn


def draw(answer: Answer) -> Figure:
    """Two panels over the width factor. The answer must have a finite width with a gap."""
    assessment = answer.assessment
    figure = Figure((5.0, 5.2), layout="constrained")
    upper, lower = figure.subplots(2, height_ratios=(5, 4))
    factors = [width.factor for width in (*assessment.finite, *assessment.limits)]
    for panel in (upper, lower):
        panel.spines[["top", "right"]].set_visible(False)
        places = width_axis(panel, factors)
    _scores(upper, assessment, places)
    _baselines(upper, answer)
    _gaps(lower, assessment, places)
    upper.tick_params(labelbottom=False)
    lower.set_xlabel("width factor")
    figure.align_ylabels()
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    if assessment.limits:
        kernel = assessment.limits[0].runs[0].config.limit_kernel
        figure.supxlabel(literal(f"∞ is {limit_name(kernel)}"), fontsize=8, color=GREY)
    return figure


def _scores(panel: Axes, assessment: Assessment, places: dict[float, float]) -> None:
    metric = assessment.question.metric
    for name, field, style in (
        ("non-IID clients", "score", {"color": _SPLIT, "marker": "o"}),
        ("IID control", "control_score", {"color": _CONTROL, "marker": "s", "fillstyle": "none"}),
    ):
        for widths, line in ((assessment.finite, "-"), (assessment.limits, "none")):
            x = [places[width.factor] for width in widths]
            y = [metric.scale * getattr(width, field) for width in widths]
            panel.plot(x, y, linestyle=line, label=name if line == "-" else None, **style)
    panel.set_ylabel(", ".join(filter(None, (f"test {metric.title}", metric.unit))))


def _baselines(panel: Axes, answer: Answer) -> None:
    """Level lines. One that would flatten the widths' curves is only named in the legend."""
    metric = answer.assessment.question.metric
    low, high = panel.get_ylim()
    reach = _FARTHEST * max(high - low, 0.06 * abs(high))
    trained = [
        (f"{name}, factor {found.base.factor}", answer.alternatives.score(role), line)
        for name, role, line in (("pooled", Role.POOLED, "--"), ("alone", Role.ALONE, "-."))
        if (found := answer.alternatives.baseline(role))
    ]
    for name, score, line in (*trained, ("constant guess", answer.assessment.constant, ":")):
        if not math.isfinite(score):
            continue
        level, text = metric.scale * score, f"{name}: {metric.text(score)}"
        if low - reach < level < high + reach:
            panel.axhline(level, color=GREY, linestyle=line, linewidth=1, label=text)
        else:
            marker = "v" if level < low else "^"
            panel.plot([], [], marker, color=GREY, label=f"{text}, off the scale")
    panel.margins(y=0.1)


def _gaps(panel: Axes, assessment: Assessment, places: dict[float, float]) -> None:
    question, finite = assessment.question, assessment.finite
    gaps = [100 * width.gap.value for width in finite]
    panel.plot([places[width.factor] for width in finite], gaps, color=_SPLIT, linewidth=1)
    for width in (*finite, *assessment.limits):
        half = None if math.isnan(width.gap.high) else 100 * (width.gap.high - width.gap.value)
        colour = _SPLIT if width in finite else ORANGE
        panel.errorbar(
            places[width.factor], 100 * width.gap.value, half, fmt="o", color=colour, capsize=3
        )
    bound = 100 * question.max_gap
    panel.axhline(0, color="black", linewidth=0.6)
    panel.axhline(bound, color=_MET, linewidth=1.2, label=f"bound on the gap: {question.bound}")
    panel.margins(y=0.08)
    # An interval of two seeds can be so long that it would hide the others.
    shortest = min((w.gap.high - w.gap.value for w in finite if w.evidence.sound), default=0)
    reach = 5 * max(bound, 100 * shortest) + max(map(abs, gaps))
    bottom, top = np.clip(panel.get_ylim(), -reach, reach)
    panel.axhspan(bottom, bound, color=_MET, alpha=0.07, linewidth=0)
    panel.set(ylim=(bottom, top), ylabel=f"gap, {question.metric.gap_unit}")
