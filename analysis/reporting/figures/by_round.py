"""Figures of measurements along training. Colour is always the width."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.inference import sweep_frames
from analysis.reporting.figures.style import (
    DASHES,
    GREY,
    ORANGE,
    label,
    legend,
    limit_name,
    panels,
    width_axis,
    width_colours,
)
from analysis.results import centralized
from analysis.results.arms import grouped
from analysis.results.group import Section
from analysis.results.load import Run
from analysis.results.variants import split_name


def curves(section: Section, columns: Mapping[str, str], *, log: bool) -> Figure:
    """A panel for each variant and column. `columns` gives each one's name on the axis."""
    columns = {column: name for column, name in columns.items() if section.has(column)}
    variants = grouped(section.started, section.variant)
    figure, axes = panels(
        len(variants) * len(columns),
        len(columns) * (2 if len(variants) > 2 and len(columns) < 3 else 1),
    )
    colours = width_colours(section.width_factors)
    dashes = _dashes(map(split_name, section.started))
    cells = ((title, runs, column) for title, runs in variants.items() for column in columns)
    for panel, (title, runs, column) in zip(axes, cells, strict=True):
        lines = grouped(runs, lambda run: (run.width_factor, split_name(run)))
        for (factor, split), members in lines.items():
            style = {"color": colours[factor], "linestyle": dashes[split]}
            if finished := [run for run in members if run.finished]:
                _band(panel, finished, "round", column, log, **style)
            for run in members:
                if not run.finished and len(run.curve(column)):
                    panel.plot(
                        run.curve(column), linewidth=0.6, marker="x", markevery=[-1], **style
                    )
        if not log:
            _skip_warm_up(panel)
        label(panel, "round", columns[column], title)
    _keys(axes[0], section.started, colours, dashes)
    legend(figure)
    return figure


def costs(section: Section) -> Figure:
    """Each contender's test score against rounds, traffic and compute."""
    entries, metric = sweep_frames.contenders(section), section.metric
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
            _band(panel, entry.runs, column, metric.column(), not metric.higher_is_better, **style)
        if column != "round":
            panel.set_xscale("log", nonpositive="mask")
        if metric.higher_is_better:
            _skip_warm_up(panel)
        label(panel, names[column], f"test {metric.title}", split)
    _keys(axes[0], [entry.runs[0] for entry in entries], colours, dashes)
    legend(figure)
    return figure


def traffic(section: Section, table: pd.DataFrame) -> Figure:
    """A row for each split: the test score against the bytes so far, and at the end by width."""
    entries, metric = sweep_frames.contenders(section), section.metric
    splits, colours = table.groupby("split"), width_colours(section.width_factors)
    figure, axes = panels(2 * len(splits), 2)
    figure.set_figheight(figure.get_figheight() + 1)
    dashes = _dashes(table["variant"])
    for (split, rows), left, right in zip(splits, axes[::2], axes[1::2], strict=True):
        for entry in (entry for entry in entries if entry.split == split):
            style = {"color": colours[entry.width_factor], "linestyle": dashes[entry.variant]}
            for run in entry.runs:
                left.semilogx(
                    *run.metrics[["bytes_communicated", metric.column()]][1:].T.values, **style
                )
        for variant, own in rows.groupby("variant"):
            x, y = own["width_factor"], own["score"]
            right.plot(x, y, color=GREY, linestyle=dashes[variant], zorder=1)
            right.scatter(x, y, 20, x.map(colours), zorder=2)
        width_axis(right, set(rows["width_factor"]))
        label(left, "bytes communicated", f"test {metric.title}", split)
        label(right, "width factor", f"final test {metric.title}", split)
    _keys(axes[0], section.finished, colours, dashes)
    legend(figure)
    return figure


def against_centralized(section: Section, table: pd.DataFrame) -> Figure:
    """A row for each pair of the first seed: both losses, and the differences that they hide."""
    first, colours = table["seed"].min(), width_colours(section.width_factors)
    pairs = [pair for pair in centralized.beside_centralized(section) if pair.fedavg.seed == first]
    figure, axes = panels(3 * len(pairs))
    for i, pair in enumerate(pairs):
        colour = colours[pair.fedavg.width_factor]
        _losses(axes[3 * i], pair, "train_loss", colour)
        _losses(axes[3 * i + 1], pair, "test_loss", colour)
        _differences(axes[3 * i + 2], pair)
    legend(figure)
    return figure


def _losses(panel: Axes, pair: centralized.Beside, loss: str, colour: str) -> None:
    name = f"FedAvg, n = {pair.fedavg.config.width or '∞'}"
    panel.plot(pair.fedavg.curve(loss), color=colour, linewidth=2.5, label=name)
    if pair.centralized:
        panel.plot(pair.centralized.curve(loss), "--", color=ORANGE, label="centralized")
    if pair.prediction is not None:
        marked = pair.prediction.iloc[:: max(len(pair.prediction) // 10, 1)]
        style = {"color": GREY, "fillstyle": "none", "markersize": 8}
        panel.plot(marked[f"fedavg_{loss}"], "o", label="predicted FedAvg", **style)
        panel.plot(marked[f"flow_{loss}"], "+", label="Eq. 39", **style)
    label(panel, "round", loss.replace("_", " "), pair.label)


def _differences(panel: Axes, pair: centralized.Beside) -> None:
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


def _dashes(names: Iterable[str]) -> dict[str, object]:
    return dict(zip(sorted(set(names)), itertools.cycle(DASHES)))


def _keys(
    panel: Axes, runs: Sequence[Run], colours: Mapping[float, str], dashes: Mapping[str, object]
) -> None:
    """Legend entries: one for each width, and one for each line style."""
    for factor, name in sorted({(run.width_factor, _width_name(run)) for run in runs}):
        panel.plot([], [], color=colours[factor], linewidth=3, label=name)
    for name, style in dashes.items():
        if name:
            panel.plot([], [], color=GREY, linestyle=style, label=name)


def _width_name(run: Run) -> str:
    if kernel := run.config.limit_kernel:
        return limit_name(kernel)
    return f"width factor {run.width_factor}, n = {run.config.width}"


def _band(panel: Axes, runs: Sequence[Run], x: str, y: str, log: bool, **style: object) -> None:
    """The mean of the runs, geometric on a log axis, in a band from the lowest to the highest."""
    rows = pd.concat([run.metrics for run in runs], ignore_index=True)
    if y not in rows:
        return
    rows = rows[rows[y] > 0] if log else rows.dropna(subset=y)
    by_round = rows.groupby("round")
    position, values = by_round[x].mean(), by_round[y]
    mean = np.exp(np.log(rows[y]).groupby(rows["round"]).mean()) if log else values.mean()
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
