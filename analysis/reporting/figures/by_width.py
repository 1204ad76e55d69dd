"""Figures of final results against the width, with their intervals."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from analysis.inference import intervals, sweep_frames
from analysis.reporting.figures.style import (
    DASHES,
    GREY,
    MARKERS,
    ORANGE,
    label,
    legend,
    limit_name,
    literal,
    panels,
    width_axis,
    width_colours,
)
from analysis.results.group import QUANTITIES, Section

_TITLES = {
    "aggregate": "aggregate",
    "local": "local models, mean",
    "last_client": "last client's model",
}


def gap(section: Section, table: pd.DataFrame) -> Figure:
    """A panel for each kind of model, with the gaps of `comparisons.gap_table`."""
    titles = {name: title for name, title in _TITLES.items() if name in set(table["measure"])}
    figure, axes = panels(len(titles))
    metric, colours = section.metric, width_colours(section.width_factors)
    table = table.assign(width=[n or math.inf for n in table["width"]])
    kernel = next((r.config.limit_kernel for r in section.started if r.config.limit_kernel), None)
    for panel, (measure, title) in zip(axes, titles.items(), strict=True):
        places = width_axis(panel, list(table["width"]))
        series = table[table["measure"] == measure].groupby(["split", "variant"])
        for i, (key, rows) in enumerate(series):
            for infinite, part in rows.groupby(np.isinf(rows["width"])):
                gaps = 100 * part[["gap", "gap_low", "gap_high"]].to_numpy()
                name = ", ".join(filter(None, (*key, limit_name(kernel) if infinite else "")))
                _points(
                    panel,
                    [places[width] for width in part["width"]],
                    [intervals.Interval(*gap) for gap in gaps],
                    [colours[factor] for factor in part["width_factor"]],
                    MARKERS[i % 6],
                    "none" if infinite else DASHES[i % 6],
                    name,
                )
        panel.axhline(0, color="black", linewidth=0.6)
        label(panel, "width n", f"gap in {metric.title}, {metric.gap_unit}", title)
    legend(figure)
    return figure


def scaling(section: Section, table: pd.DataFrame) -> Figure:
    """A panel for each quantity of `comparisons.slope_table`, beside the paper's slope."""
    names = QUANTITIES | {"residual_decay": "residual's decay rate per round"}
    quantities = [quantity for quantity in names if quantity in set(table["quantity"])]
    figure, axes = panels(len(quantities), 4)
    summary = section.summary.dropna(subset="width")
    colours = width_colours(section.width_factors)
    tint = {row.width: colours[row.width_factor] for row in summary.itertuples()}
    series = sorted(set(zip(table["split"], table["variant"], strict=True)))
    for panel, quantity in zip(axes, quantities, strict=True):
        notes = []
        for _, fit in table[table["quantity"] == quantity].iterrows():
            runs = summary[
                (summary["variant"] == fit["variant"]) & (summary["split"] == fit["split"])
            ]
            values = sweep_frames.by_seed_and_width(runs[runs[quantity] > 0], quantity)
            means = [
                intervals.Interval(*np.exp(intervals.mean_interval(np.log(values[n]))))
                for n in values
            ]
            i, widths = series.index((fit["split"], fit["variant"])), values.columns.to_numpy()
            name = ", ".join(filter(None, series[i]))
            _points(
                panel, widths, means, [tint[n] for n in widths], MARKERS[i % 6], DASHES[i % 6], name
            )
            notes.append(f"{name}: {sweep_frames.interval_of(fit, 'slope').text()}")
        if quantity != "residual_decay":
            reference = means[0].value * (widths / widths[0]) ** -0.5
            panel.plot(widths, reference, color=ORANGE, linewidth=2.5, alpha=0.5, label="slope −½")
        panel.set_yscale("log")
        if np.ptp(np.log10(panel.get_ylim())) > 1:
            panel.yaxis.set_minor_formatter(NullFormatter())
        width_axis(panel, list(summary["width"]))
        label(panel, "width n", names[quantity])
        panel.set_title(literal("\n".join(notes)), fontsize=9)
    legend(figure)
    return figure


def _points(
    panel: Axes,
    x: Sequence[float],
    intervals: Sequence[intervals.Interval],
    colours: Sequence[str],
    marker: object,
    dashes: object,
    name: str,
) -> None:
    """Intervals against width, each in its width's colour, joined by a grey line."""
    panel.plot(
        x,
        [i.value for i in intervals],
        color=GREY,
        linewidth=1,
        linestyle=dashes,
        marker=marker,
        markersize=4,
        label=name,
    )
    for position, (value, low, high), colour in zip(x, intervals, colours, strict=True):
        errors = None if np.isnan(low) else [[max(value - low, 0)], [max(high - value, 0)]]
        panel.errorbar(position, value, errors, color=colour, marker=marker, capsize=3, zorder=3)
