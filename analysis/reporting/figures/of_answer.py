"""The figures of an answer: the options, the clients, and the gap against its bound."""

import math
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from analysis.inference.conclusions import Conclusions
from analysis.inference.gaps import Gap
from analysis.inference.intervals import Interval
from analysis.reporting.figures.style import GREY, ORANGE, drawable, limit_name, literal, width_axis
from analysis.reporting.text import phrases
from analysis.ways import Method
from tff_wide.machine import format_bytes

_SPLIT, _CONTROL, _MET = "#332288", "#44AA99", "#117733"
_MOST_NAMED = 16  # clients


def draw(found: Conclusions) -> Iterator[tuple[str, str, Figure]]:
    """(name, caption, figure) for each that the runs allow."""
    if found.base and len(found.options) > 1:
        base = phrases.inside(phrases.name(found.base.arm))
        yield "options", f"Each option's gain over {base}, and its traffic.", _options(found)
    if found.clients:
        caption = (
            "Each client's gain over training alone. It is clear if its interval leaves out 0."
        )
        yield "client_gains", caption, _clients(found)
    if found.verdict.focus:
        caption = (
            "Above: the score at each width, in the last 5% of rounds. Below: the gap. A width "
            "meets the bound if its whole interval is in the shaded area."
        )
        yield "answer", caption, _widths(found)


def _plain(panel: Axes) -> None:
    panel.spines[["top", "right"]].set_visible(False)


def _errors(gain: Interval) -> list[list[float]] | None:
    if math.isnan(gain.low):
        return None
    return [[100 * (gain.value - gain.low)], [100 * (gain.high - gain.value)]]


def _reach(gains: Sequence[Interval]) -> tuple[float, float]:
    """Limits in points that show every value. A very long interval runs off the edge."""
    known = [gain for gain in gains if math.isfinite(gain.value)]
    halves = [gain.high - gain.value for gain in known if gain.high > gain.value]
    usual = 2 * float(np.median(halves)) if halves else 0
    low = min([0, *(np.fmin(g.value, np.fmax(g.low, g.value - usual)) for g in known)])
    high = max([0, *(np.fmax(g.value, np.fmin(g.high, g.value + usual)) for g in known)])
    margin = 0.06 * (high - low) or 0.01
    return 100 * (low - margin), 100 * (high + margin)


def _options(found: Conclusions) -> Figure:
    options, metric = found.options, found.question.metric
    figure = Figure((7.2, 0.9 + 0.36 * len(options)), layout="constrained")
    gains, traffic = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1.2))
    for row, option in enumerate(options):
        pooled, sent = option.arm.way.method is Method.POOLED, option.cost("bytes_communicated")
        colour = _MET if option is found.recommended else GREY if pooled else _SPLIT
        errors = None if option is found.base else _errors(option.gain)
        look = {"fmt": "o", "color": colour, "markerfacecolor": colour if option.seeds > 1 else "w"}
        gains.errorbar(100 * option.gain.value, row, xerr=errors, capsize=3, **look)
        sent = 0 if pooled or math.isnan(sent) else sent
        bars = traffic.barh(row, sent, 0.5, color=colour, alpha=0.6)
        text = "all the data" if pooled else format_bytes(sent) if sent else "none"
        traffic.bar_label(bars, [text], padding=3, fontsize=8)
    names = [phrases.name(o.arm) + " (one seed)" * (o.seeds == 1) for o in options]
    names = [textwrap.fill(name, 38) for name in names]
    gains.set_yticks(range(len(options)), names, fontsize=9)
    for label, option in zip(gains.get_yticklabels(), options, strict=True):
        if option is found.recommended:
            label.set(color=_MET, fontweight="bold")
    gains.axvline(0, color="black", linewidth=0.6)
    gains.grid(axis="y", alpha=0.25, linewidth=0.5)
    gains.set(xlim=_reach([option.gain for option in options]), ylim=(len(options) - 0.5, -0.5))
    gains.set_xlabel(f"gain in test {metric.title}, {metric.gap_unit}")
    traffic.set(xlabel="traffic of a run", xlim=(0, 2 * traffic.get_xlim()[1]))
    traffic.xaxis.set_major_locator(NullLocator())
    traffic.tick_params(left=False)
    traffic.spines[["top", "right", "bottom"]].set_visible(False)
    _plain(gains)
    return figure


def _clients(found: Conclusions) -> Figure:
    metric = found.question.metric
    order = sorted(found.clients, key=lambda client: np.nan_to_num(client.gain.value))
    places, few = {client.number: i for i, client in enumerate(order)}, len(order) <= _MOST_NAMED
    figure = Figure((7.2, 3.6), layout="constrained")
    panel = figure.subplots()
    series = [
        (found.base, found.clients, _SPLIT),
        (found.recommended, found.recommended_clients, _MET),
    ]
    series = [own for own in series if own[1]]
    for i, (option, clients, colour) in enumerate(series):
        assert option
        shift = (0.24 if few else 0.4) * (i - (len(series) - 1) / 2)
        clients = [client for client in clients if client.number in places]
        x = np.array([places[client.number] for client in clients]) + shift
        value, low, high = 100 * np.array([client.gain for client in clients]).T
        panel.vlines(x, low, high, colour, linewidth=1.5 if few else 0.8, alpha=1 if few else 0.45)
        name = phrases.name(option.arm)
        panel.plot(x, value, "o", color=colour, markersize=6 if few else 3, label=name)
    panel.axhline(0, color="black", linewidth=0.6)
    names = [drawable(client.name, f"no. {client.number}") for client in order] if few else []
    turned = {"rotation": 40, "ha": "right"} if sum(map(len, names)) > 60 else {}
    panel.set_xticks(range(len(names)), names, **turned)
    panel.set_ylim(_reach([client.gain for _, clients, _ in series for client in clients]))
    panel.set_xlim(-0.7, len(order) - 0.3)
    panel.set_xlabel("client" if few else f"the {len(order)} clients, in the order of their gains")
    panel.set_ylabel(f"gain in {metric.title}, {metric.gap_unit}")
    figure.legend(loc="outside upper center", frameon=False, fontsize=9)
    _plain(panel)
    return figure


def _widths(found: Conclusions) -> Figure:
    gaps = [gap for gap in found.verdict.gaps if gap.seeds]
    finite, limits = ([g for g in gaps if math.isinf(g.width_factor) is i] for i in (False, True))
    figure = Figure((5.0, 4.8), layout="constrained")
    upper, lower = figure.subplots(2)
    for panel in (upper, lower):
        _plain(panel)
        places = width_axis(panel, [gap.width_factor for gap in gaps])
    metric = found.question.metric
    for name, field, style in (
        ("non-IID clients", "score", {"color": _SPLIT, "marker": "o"}),
        ("IID control", "control_score", {"color": _CONTROL, "marker": "s", "fillstyle": "none"}),
    ):
        for own, line in ((finite, "-"), (limits, "none")):
            x = [places[gap.width_factor] for gap in own]
            y = [metric.scale * getattr(gap, field) for gap in own]
            upper.plot(x, y, linestyle=line, label=name if line == "-" else None, **style)
    upper.set_ylabel(", ".join(filter(None, (f"test {metric.title}", metric.unit))))
    upper.margins(y=0.15)
    upper.tick_params(labelbottom=False)
    _gaps(lower, found, finite, limits, places)
    figure.align_ylabels()
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    for gap in limits[:1]:
        kernel = limit_name(gap.runs[0].config.limit_kernel)
        figure.supxlabel(literal(f"∞ is {kernel}"), fontsize=8, color=GREY)
    return figure


def _gaps(
    panel: Axes,
    found: Conclusions,
    finite: list[Gap],
    limits: list[Gap],
    places: dict[float, float],
) -> None:
    question, intervals = found.question, {g: found.verdict.interval(g) for g in finite + limits}
    x, y = [places[gap.width_factor] for gap in finite], [100 * gap.mean for gap in finite]
    panel.plot(x, y, color=_SPLIT, linewidth=1)
    for gap, interval in intervals.items():
        place, colour = places[gap.width_factor], _SPLIT if gap in finite else ORANGE
        panel.errorbar(place, 100 * gap.mean, _errors(interval), fmt="o", color=colour, capsize=3)
    bound = 100 * question.max_gap
    panel.axhline(0, color="black", linewidth=0.6)
    panel.axhline(bound, color=_MET, linewidth=1.2, label=f"bound on the gap: {question.bound}")
    bottom, top = _reach([*intervals.values(), Interval(question.max_gap, math.nan, math.nan)])
    panel.axhspan(bottom, bound, color=_MET, alpha=0.07, linewidth=0)
    panel.set(ylim=(bottom, top), xlabel="width factor", ylabel=f"gap, {question.metric.gap_unit}")
