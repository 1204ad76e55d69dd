"""Figures of final results against the width, with their intervals."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, NullLocator

from analysis.reporting.style import (
    DASHES,
    GREY,
    MARKERS,
    ORANGE,
    label,
    legend,
    literal,
    panels,
    width_colours,
)
from analysis.results import comparisons, stats
from analysis.results.sections import QUANTITIES, Section


def gap(section: Section, table: pd.DataFrame) -> Figure:
    figure, axes = panels(3)
    titles = {
        "aggregate": "aggregate",
        "local": "local models, mean",
        "last_client": "last client's model",
    }
    unit = "gap in accuracy, points" if section.score == "test_accuracy" else "rise in test loss, %"
    colours = width_colours(section.width_factors)
    for panel, (measure, title) in zip(axes, titles.items(), strict=True):
        for i, (key, rows) in enumerate(
            table[table["measure"] == measure].groupby(["split", "variant"])
        ):
            gaps = [
                stats.Interval(*(100 * np.array(comparisons.interval_of(row, "gap"))))
                for _, row in rows.iterrows()
            ]
            tints = [colours[factor] for factor in rows["width_factor"]]
            name = ", ".join(filter(None, key))
            _points(panel, rows["width"], gaps, tints, MARKERS[i % 6], DASHES[i % 6], name)
        panel.axhline(0, color="black", linewidth=0.6)
        _width_axis(panel, table["width"])
        label(panel, "width n", unit, title)
    legend(figure)
    return figure


def scaling(section: Section, table: pd.DataFrame) -> Figure:
    names = QUANTITIES | {"residual_decay": "residual's decay rate per round"}
    quantities = [quantity for quantity in names if quantity in set(table["quantity"])]
    figure, axes = panels(len(quantities), 4)
    summary, colours = section.summary, width_colours(section.width_factors)
    tint = {row.width: colours[row.width_factor] for row in summary.itertuples()}
    series = sorted(set(zip(table["split"], table["variant"], strict=True)))
    for panel, quantity in zip(axes, quantities, strict=True):
        notes = []
        for _, fit in table[table["quantity"] == quantity].iterrows():
            runs = summary[
                (summary["variant"] == fit["variant"]) & (summary["split"] == fit["split"])
            ]
            values = comparisons.by_seed_and_width(runs[runs[quantity] > 0], quantity)
            means = [
                stats.Interval(*np.exp(stats.mean_interval(np.log(values[n])))) for n in values
            ]
            i, widths = series.index((fit["split"], fit["variant"])), values.columns.to_numpy()
            name = ", ".join(filter(None, series[i]))
            _points(
                panel, widths, means, [tint[n] for n in widths], MARKERS[i % 6], DASHES[i % 6], name
            )
            notes.append(f"{name}: {comparisons.interval_of(fit, 'slope').text()}")
        if quantity != "residual_decay":
            reference = means[0].value * (widths / widths[0]) ** -0.5
            panel.plot(widths, reference, color=ORANGE, linewidth=2.5, alpha=0.5, label="slope −½")
        panel.set_yscale("log")
        if np.ptp(np.log10(panel.get_ylim())) > 1:
            panel.yaxis.set_minor_formatter(NullFormatter())
        _width_axis(panel, summary["width"])
        label(panel, "width n", names[quantity])
        panel.set_title(literal("\n".join(notes)), fontsize=9)
    legend(figure)
    return figure


def _width_axis(panel: Axes, widths: Sequence[int]) -> None:
    panel.set_xscale("log")
    panel.set_xticks(sorted(set(widths)), [str(n) for n in sorted(set(widths))])
    panel.xaxis.set_minor_locator(NullLocator())


def _points(
    panel: Axes,
    x: Sequence[float],
    intervals: Sequence[stats.Interval],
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
