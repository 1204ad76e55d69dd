"""Figures of measurements along training. Colour is always the width."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.reporting.style import DASHES, GREY, ORANGE, label, legend, panels, width_colours
from analysis.results import comparisons
from analysis.results.loading import Run
from analysis.results.sections import Section, split_name


def curves(section: Section, columns: Mapping[str, str], *, log: bool) -> Figure:
    columns = {column: name for column, name in columns.items() if section.has(column)}
    variants = _groups(section.started, lambda run: (section.variant(run),))
    figure, axes = panels(
        len(variants) * len(columns),
        len(columns) * (2 if len(variants) > 2 and len(columns) < 3 else 1),
    )
    colours = width_colours(section.width_factors)
    dashes = _dashes(map(split_name, section.started))
    cells = ((title, runs, column) for (title,), runs in variants.items() for column in columns)
    for panel, (title, runs, column) in zip(axes, cells, strict=True):
        lines = _groups(runs, lambda run: (run.settings["width_factor"], split_name(run)))
        for (factor, split), members in lines.items():
            style = {"color": colours[factor], "linestyle": dashes[split]}
            if finished := [run for run in members if run.state == "finished"]:
                _band(panel, finished, "round", column, log, **style)
            for run in members:
                if run.state != "finished" and column in run.metrics and len(run.curve(column)):
                    panel.plot(
                        run.curve(column), linewidth=0.6, marker="x", markevery=[-1], **style
                    )
        if column.endswith("test_accuracy"):
            _skip_warm_up(panel)
        label(panel, "round", columns[column], title)
    _keys(axes[0], section, dashes)
    legend(figure)
    return figure


def costs(section: Section) -> Figure:
    entries = comparisons.contenders(section)
    splits = sorted({entry.split for entry in entries})
    figure, axes = panels(3 * len(splits))
    colours = width_colours(section.width_factors)
    dashes = _dashes(entry.variant for entry in entries)
    names = {
        "round": "round",
        "bytes_communicated": "bytes communicated",
        "train_flops": "training FLOPs",
    }
    cells = ((split, column) for split in splits for column in names)
    for panel, (split, column) in zip(axes, cells, strict=True):
        for entry in (entry for entry in entries if entry.split == split):
            style = {"color": colours[entry.width_factor], "linestyle": dashes[entry.variant]}
            _band(panel, entry.runs, column, section.score, section.score == "test_loss", **style)
        if column != "round":
            panel.set_xscale("log", nonpositive="mask")
        if section.score == "test_accuracy":
            _skip_warm_up(panel)
        label(panel, names[column], section.score.replace("_", " "), split)
    _keys(axes[0], section, dashes)
    legend(figure)
    return figure


def against_centralized(section: Section, table: pd.DataFrame) -> Figure:
    """A row for each pair of the first seed: both losses, and the differences that they hide."""
    first, colours = table["seed"].min(), width_colours(section.width_factors)
    pairs = [pair for pair in comparisons.twins(section) if pair.fedavg.settings["seed"] == first]
    figure, axes = panels(3 * len(pairs))
    for i, pair in enumerate(pairs):
        colour = colours[pair.fedavg.settings["width_factor"]]
        _losses(axes[3 * i], pair, "train_loss", colour)
        _losses(axes[3 * i + 1], pair, "test_loss", colour)
        _differences(axes[3 * i + 2], pair)
    legend(figure)
    return figure


def _losses(panel: Axes, pair: comparisons.Twins, loss: str, colour: str) -> None:
    name = f"FedAvg, n = {pair.fedavg.config.width}"
    panel.plot(pair.fedavg.curve(loss), color=colour, linewidth=2.5, label=name)
    if pair.centralized:
        panel.plot(pair.centralized.curve(loss), "--", color=ORANGE, label="centralized")
    if pair.prediction is not None:
        marked = pair.prediction.iloc[:: max(len(pair.prediction) // 10, 1)]
        style = {"color": GREY, "fillstyle": "none", "markersize": 8}
        panel.plot(marked[f"fedavg_{loss}"], "o", label="predicted FedAvg", **style)
        panel.plot(marked[f"flow_{loss}"], "+", label="Eq. 39", **style)
    label(panel, "round", loss.replace("_", " "), pair.label)


def _differences(panel: Axes, pair: comparisons.Twins) -> None:
    def from_fedavg(curve: pd.Series) -> pd.Series:
        return (curve - pair.fedavg.curve("train_loss")).abs().dropna().iloc[1:]

    title = ""
    if pair.centralized:
        panel.semilogy(from_fedavg(pair.centralized.curve("train_loss")), "--", color=ORANGE)
        title = f"final ‖θ − θ_cen‖ = {pair.parameter_distance():.2g} (Eq. 42)"
    if pair.prediction is not None:
        error = from_fedavg(pair.prediction["fedavg_train_loss"])
        panel.semilogy(error, color=GREY, label="error of the prediction")
    label(panel, "round", "|train loss − FedAvg's|", title)


def _groups(runs: Sequence[Run], key: Callable[[Run], tuple]) -> dict[tuple, list[Run]]:
    groups: dict[tuple, list[Run]] = {}
    for run in sorted(runs, key=key):
        groups.setdefault(key(run), []).append(run)
    return groups


def _dashes(names: Iterable[str]) -> dict[str, object]:
    return dict(zip(sorted(set(names)), itertools.cycle(DASHES)))


def _keys(panel: Axes, section: Section, dashes: Mapping[str, object]) -> None:
    """Legend entries: one for each width, and one for each line style."""
    colours = width_colours(section.width_factors)
    for factor, width in sorted(
        {(r.settings["width_factor"], r.config.width) for r in section.started}
    ):
        panel.plot([], [], color=colours[factor], linewidth=3, label=f"k = {factor}, n = {width}")
    for name, style in dashes.items():
        if name:
            panel.plot([], [], color=GREY, linestyle=style, label=name)


def _band(panel: Axes, runs: Sequence[Run], x: str, y: str, log: bool, **style: object) -> None:
    """The mean of the runs, geometric on a log axis, in a band from the lowest to the highest."""
    rows = pd.concat([run.metrics for run in runs], ignore_index=True)
    if y not in rows:
        return
    rows = rows[rows[y] > 0] if log else rows.dropna(subset=y)
    by_round = rows.groupby("round")
    position, values = by_round[x].mean(), by_round[y]
    mean = values.agg(lambda v: np.exp(np.log(v).mean())) if log else values.mean()
    if mean.empty:
        return
    panel.plot(position, mean, linewidth=1.4, marker="." if len(mean) < 12 else "", **style)
    panel.fill_between(
        position, values.min(), values.max(), color=style["color"], alpha=0.15, linewidth=0
    )
    panel.set_yscale("log" if log else "linear")


def _skip_warm_up(panel: Axes) -> None:
    """Leaves the climb from chance level out of view, so that the final differences show."""
    curves = [line.get_xydata() for line in panel.lines if len(line.get_xydata()) > 12]
    if len(curves) == len(panel.lines) > 0:
        low = min(np.nanmin(xy[xy[:, 0] >= 0.1 * xy[-1, 0], 1]) for xy in curves)
        high = max(np.nanmax(xy[:, 1]) for xy in curves)
        margin = 0.05 * (high - low) + 1e-3
        panel.set_ylim(low - margin, high + margin)
