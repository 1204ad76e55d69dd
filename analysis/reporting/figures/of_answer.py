"""The figures of an answer: the options, the clients, and the gap against its bound."""

import math
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from analysis.inference.conclusions import Conclusions
from analysis.inference.intervals import Interval
from analysis.inference.sweep_frames import with_ends
from analysis.reporting import tables
from analysis.reporting.figures import gallery
from analysis.reporting.figures.style import BLUE, GREEN, GREY, drawable, label, literal, panels
from analysis.reporting.text import phrases
from analysis.ways import Method

_MOST_NAMED = 16  # clients
CAPTIONS = {
    "options": "Each option's gain over the one on the line at 0, and its traffic.",
    "client_gains": "Each client's gain over training alone. It is clear if its bar leaves out 0.",
    "answer": "A width meets the bound if its gap's whole interval is in the shaded area.",
}


def draw(answer: Conclusions) -> Iterator[tuple[str, Figure]]:
    """Each figure that the runs allow, with its name among `CAPTIONS`."""
    if len(answer.options) > 1:
        yield "options", _options(answer)
    if answer.clients:
        yield "client_gains", _clients(answer)
    if answer.verdict.focus:
        yield "answer", _gap(answer)


def _reach(gains: Sequence[Interval]) -> tuple[float, float]:
    """Limits in points that show every value. A very long interval runs off the edge."""
    value, low, high = np.array([(0, 0, 0), *(g for g in gains if math.isfinite(g.value))]).T
    usual = 2 * np.median((high - value)[high > value]) if (high > value).any() else 0
    bottom = np.fmin(value, np.fmax(low, value - usual)).min()
    top = np.fmax(value, np.fmin(high, value + usual)).max()
    margin = max(0.06 * (top - bottom), 1e-4)
    return 100 * (bottom - margin), 100 * (top + margin)


def _options(answer: Conclusions) -> Figure:
    options, metric = answer.options, answer.question.metric
    figure, (panel,) = panels(1)
    figure.set_size_inches(7.2, 0.9 + 0.36 * len(options))
    names = [phrases.name(o.arm) + " (one seed)" * (o.seeds == 1) for o in options]
    panel.set_yticks(
        range(len(options)), [literal(textwrap.fill(n, 38)) for n in names], fontsize=9
    )
    for row, option in enumerate(options):
        colour = GREY if option.arm.way.method is Method.POOLED else BLUE
        if option is answer.recommended:
            panel.get_yticklabels()[row].set(color=(colour := GREEN), fontweight="bold")
        value, low, high = 100 * np.array(option.gain)
        panel.hlines(row, low, high, colour)
        panel.plot(value, row, "o", color=colour)
    traffic = panel.secondary_yaxis("right")
    traffic.set_ticks(range(len(options)), list(map(tables.traffic, options)), fontsize=9)
    traffic.set_ylabel("traffic of a run")
    panel.axvline(0, color="black", linewidth=0.6)
    panel.set(xlim=_reach([option.gain for option in options]), ylim=(len(options) - 0.5, -0.5))
    label(panel, f"gain in test {metric.title}, {metric.gap_unit}", "")
    return figure


def _clients(answer: Conclusions) -> Figure:
    metric, series = answer.question.metric, list(answer.clients.items())
    order = sorted(series[0][1], key=lambda client: np.nan_to_num(client.gain.value))
    places, few = {client.number: i for i, client in enumerate(order)}, len(order) <= _MOST_NAMED
    figure, (panel,) = panels(1)
    figure.set_figwidth(7.2)
    for i, ((arm, clients), colour) in enumerate(zip(series, (BLUE, GREEN), strict=False)):
        x = [places.get(c.number, math.nan) + 0.3 * (i - (len(series) - 1) / 2) for c in clients]
        value, low, high = 100 * np.array([client.gain for client in clients]).T
        panel.vlines(x, low, high, colour, linewidth=1.5 if few else 0.8, alpha=1 if few else 0.45)
        panel.plot(x, value, "o", color=colour, markersize=6 if few else 3, label=phrases.name(arm))
    panel.axhline(0, color="black", linewidth=0.6)
    names = [drawable(client.name, client.number) for client in order] if few else []
    turned = {"rotation": 40, "ha": "right"} if sum(map(len, names)) > 60 else {}
    panel.set_xticks(range(len(names)), names, **turned)
    panel.set_ylim(_reach([client.gain for _, clients in series for client in clients]))
    label(
        panel, "clients, in the order of their gains", f"gain in {metric.title}, {metric.gap_unit}"
    )
    return figure


def _gap(answer: Conclusions) -> Figure:
    question, verdict = answer.question, answer.verdict
    gaps = {gap.width_factor: verdict.interval(gap) for gap in verdict.gaps if gap.seeds}
    table = pd.DataFrame(gaps.values(), columns=with_ends("gap"))
    table = table.assign(x=list(gaps), line="gap", measure=question.gap_of)
    figure, bound = gallery.gap(table, question.metric), 100 * question.max_gap
    bottom, top = _reach([*gaps.values(), Interval(question.max_gap, math.nan, math.nan)])
    (panel,) = figure.axes
    panel.axhspan(bottom, bound, color=GREEN, alpha=0.12, lw=0, label=f"under {question.bound}")
    panel.set_ylim(bottom, top)
    return figure
