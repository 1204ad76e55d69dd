"""Measurements along training. Colour is the width, and the line's style is what else differs."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.inference import sweep_frames
from analysis.inference.exponents import QUANTITIES
from analysis.reporting.figures import style
from analysis.reporting.figures.style import GREY, label, panels
from analysis.reporting.text import phrases
from analysis.results.group import Section, grouped, on_shared_folds
from analysis.results.load import Run

_COSTS = {"round": "round", "bytes_communicated": "bytes sent", "train_flops": "training FLOPs"}
_AXES = _COSTS | {"train_loss": "training loss, falling"}


class _Curves(NamedTuple):
    """One panel, with its runs by the name of their line style."""

    title: str
    x: str
    y: str
    y_name: str
    lines: Mapping[tuple[str, float], Sequence[Run]]  # by (that name, width factor)


def _by_round(section: Section, names: Mapping[str, str]) -> list[_Curves]:
    return [
        _Curves(variant, "round", column, name, grouped(runs, lambda run: section.key(run)[1:]))
        for variant, runs in grouped(section.started, lambda run: section.key(run).variant).items()
        for column, name in names.items()
        if section.has(column)
    ]


def by_round(section: Section, names: Mapping[str, str], log: bool) -> Figure:
    """A panel for each variant and column. `names` gives each column's name on the axis."""
    cells, count = _by_round(section, names), sum(map(section.has, names))
    return _figure(cells, log, columns=4 if count in (1, 2, 4) and len(cells) > 4 else count)


def drifts(section: Section, columns: Sequence[str], slopes: pd.DataFrame | None) -> Figure:
    """Against the rounds, and under that against the training loss, each with its exponent."""
    cells, rows = _by_round(section, {c: QUANTITIES[c] for c in columns}), []
    fitted = [] if slopes is None else slopes.to_dict("records")
    for _, group in itertools.groupby(cells, lambda cell: cell.title):
        of_variant = list(group)
        for x, name in (("round", "slope"), ("train_loss", "equal_loss_slope")):
            for cell in of_variant:
                mine = (r for r in fitted if (r["variant"], r["quantity"]) == (cell.title, cell.y))
                values = [phrases.shown(r.get(name, np.nan), "{:.2f}".format) for r in mine]
                at = (
                    f"exponent at equal {'rounds' if x == 'round' else 'loss'}: {', '.join(values)}"
                )
                rows.append(
                    cell._replace(
                        x=x, title=", ".join(filter(None, [cell.title, at * bool(values)]))
                    )
                )
    return _figure(rows, True, sum(map(section.has, columns)))


def by_cost(section: Section) -> Figure:
    """A row for each split: each contender's test score against rounds, traffic and compute."""
    metric, splits = section.metric, dict[str, dict[tuple[str, float], Sequence[Run]]]()
    for (variant, split, factor), arm in sweep_frames.contenders(section).items():
        splits.setdefault(split, {})[variant, factor] = arm.runs
    y = metric.column(), f"test {metric.title}"
    cells = [_Curves(split, cost, *y, lines) for split, lines in splits.items() for cost in _COSTS]
    return _figure(cells, not metric.higher_is_better, len(_COSTS))


def _colours(panel: Axes, runs: Sequence[Run]) -> dict[float, object]:
    """By width factor. The panel gets their entries in the legend."""
    by_width = grouped(runs, lambda run: run.width_factor)
    colours = style.width_colours(list(by_width))
    for factor, members in by_width.items():
        panel.plot([], [], color=colours[factor], linewidth=3, label=phrases.network(members))
    return colours


def _figure(cells: Sequence[_Curves], log: bool, columns: int) -> Figure:
    def drawn(cell: _Curves) -> dict[tuple[str, float], list[Run]]:
        kept = {
            key: [r for r in runs if len(r.curve(cell.y)) and (r.finished or cell.x == "round")]
            for key, runs in cell.lines.items()
        }
        return {key: runs for key, runs in on_shared_folds(kept).items() if runs}

    cells = [cell._replace(lines=drawn(cell)) for cell in cells]
    figure, axes = panels(len(cells), min(columns, 4))
    colours = _colours(axes[0], [r for cell in cells for runs in cell.lines.values() for r in runs])
    names = sorted({name for cell in cells for name, _ in cell.lines})
    dashes = dict(zip(names, itertools.cycle(style.DASHES)))
    for name in filter(None, dashes):
        axes[0].plot([], [], color=GREY, linestyle=dashes[name], label=textwrap.fill(name, 70))
    for panel, cell in zip(axes, cells, strict=True):
        for (name, factor), runs in cell.lines.items():
            _band(panel, runs, cell.x, cell.y, log, color=colours[factor], linestyle=dashes[name])
        lines = [line.get_xydata() for line in panel.lines if len(line.get_xydata())]
        panel.set_xscale("log" if lines and cell.x != "round" else "linear")
        panel.set_yscale("log" if lines and log else "linear")
        panel.xaxis.set_inverted(cell.x == "train_loss")
        if not log and lines and min(map(len, lines)) > 10:  # hide the climb from chance level
            low = min(np.nanmin(xy[xy[:, 0] >= 0.1 * xy[-1, 0], 1]) for xy in lines)
            high = panel.dataLim.ymax
            margin = 0.05 * (high - low) or 0.01
            panel.set_ylim(low - margin, high + margin)
        label(panel, _AXES[cell.x], cell.y_name, cell.title)
    return figure


def _band(panel: Axes, runs: Sequence[Run], x: str, y: str, log: bool, **look: object) -> None:
    """The finished runs' mean, geometric on a log axis, in a band from lowest to highest."""
    for run in (run for run in runs if not run.finished):
        panel.plot(run.curve(y), linewidth=0.6, marker="x", markevery=[-1], **look)
    if finished := [_evenly_spaced(run) for run in runs if run.finished]:
        rows = pd.concat(finished, ignore_index=True).dropna(subset=y)
        rows = rows[(rows[y] > 0 if log else True) & (rows["round"] >= (x != "round"))]
        position, values = rows.groupby("round")[x].mean(), rows.groupby("round")[y]
        mean = np.exp(np.log(rows[y]).groupby(rows["round"]).mean()) if log else values.mean()
        panel.plot(position, mean, linewidth=1.4, marker="." if len(mean) < 12 else "", **look)
        panel.fill_between(position, values.min(), values.max(), fc=look["color"], alpha=0.15)


def _evenly_spaced(run: Run) -> pd.DataFrame:
    """Its rows without those that `final_eval_every` adds, which would end a curve in a blot."""
    rounds = run.metrics["round"]
    step = run.settings["eval_every"] if run.settings["final_eval_every"] else 1
    return run.metrics[(rounds % step == 0) | (rounds == rounds.max())]


def against_centralized(section: Section) -> Figure:
    """A row for each setting of the first seed: both losses, and the distances that they hide."""
    pairs = list(sweep_frames.twins_of(section))
    pairs = [pair for pair in pairs if pair.fedavg.seed == min(p.fedavg.seed for p in pairs)]
    titles = list(dict.fromkeys(pair.setting for pair in pairs))
    figure, axes = panels(4 * len(titles), 4)
    colours, dashes = _colours(axes[0], [pair.fedavg for pair in pairs]), {"FedAvg": "-"}
    for row, title in enumerate(titles):
        *of_losses, of_rounds, of_widths = axes[4 * row : 4 * row + 4]
        mine = [pair for pair in pairs if pair.setting == title]
        for pair, (panel, loss) in itertools.product(
            mine, zip(of_losses, sweep_frames.LOSSES, strict=True)
        ):
            own, colour = pair.fedavg.curve(loss), colours[pair.fedavg.width_factor]
            panel.plot(own, color=colour, linewidth=4, alpha=0.3)
            for name, dash, curve in _beside(pair, loss):
                panel.plot(curve, dashes.setdefault(name, dash), color=colour, linewidth=1.2)
                if loss == "train_loss":
                    of_rounds.semilogy((curve - own).abs().dropna().iloc[1:], dash, color=colour)
            label(panel, "round", loss.replace("_", " "), title)
        label(of_rounds, "round", "|train loss − FedAvg's|", title)
        _distances(of_widths, [pair for pair in mine if pair.centralized], colours)
    for name, dash in dashes.items():
        look = {"linewidth": 4, "alpha": 0.3} if name == "FedAvg" else {}
        axes[0].plot([], [], dash, color=GREY, label=name, **look)
    return figure


def _beside(pair: sweep_frames.Twins, loss: str) -> list[tuple[str, str, pd.Series]]:
    others = [("centralized GD", "--", pair.centralized.curve(loss))] if pair.centralized else []
    if pair.prediction is not None:
        others.append(("linearized FedAvg", "-.", pair.prediction[f"fedavg_{loss}"]))
        others.append(("gradient flow (Eq. 39)", ":", pair.prediction[f"flow_{loss}"]))
    return others


def _distances(panel: Axes, pairs: Sequence[sweep_frames.Twins], colours: dict) -> None:
    """Between FedAvg and centralized GD, after the last round."""
    panel.set_visible(bool(pairs))
    places, tints = range(len(pairs)), [colours[pair.fedavg.width_factor] for pair in pairs]
    kinds = {"‖θ − θ_cen‖ (Eq. 42)": "o", "RMS of the test outputs' difference": "s"}
    for i, (name, marker) in enumerate(kinds.items() if pairs else ()):
        values = [pair.distances[i] for pair in pairs]
        panel.plot(
            places, values, f"{marker}-", color=GREY, linewidth=0.6, markersize=4, label=name
        )
        panel.scatter(places, values, 50, tints, marker=marker, zorder=3)
        panel.set_yscale("log" if all(value > 0 for value in values) else "linear")
    panel.set_xticks(places, [phrases.network([pair.fedavg]).partition(",")[0] for pair in pairs])
    panel.margins(x=0.2)
    label(panel, "", "distance at the end", "FedAvg from centralized GD")
