"""The figures of a report: those of a section of stored runs, and those of an answer."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import scipy.special
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from analysis.inference import exponents, sweep_frames
from analysis.inference.conclusions import Conclusions
from analysis.inference.exponents import QUANTITIES
from analysis.inference.intervals import Interval, with_ends
from analysis.inference.reliability import Reliability
from analysis.inference.sweep_frames import mean_columns
from analysis.reporting.figures import curves, style
from analysis.reporting.figures.style import BLUE, GREEN, GREY, ORANGE, against_width, label, panels
from analysis.reporting.tables import traffic
from analysis.reporting.text import phrases
from analysis.results.group import Section, grouped
from analysis.results.load import Run
from analysis.results.question import MEASURES
from analysis.ways import Method
from tasks.settings import FEWEST_ROWS
from tff_wide.metrics import Metric, own_columns

_FEW_MAPS, _MOST_MAPS = 4, 24
_MOST_NAMED, _MOST_CLIENTS = 16, 70  # along an axis, and in the figure of their gains
_MODELS = {"aggregate": "aggregate", "local": "local models", "last_client": "last client"}
_LAZY = ("ntk_drift", "local_ntk_drift", "parameter_drift")
_LINEAR = ("linearization_gap", "local_linearization_gap")
CAPTIONS = {
    "gap": "The non-IID gap against width, with 95% intervals of the seeds' noise only.",
    "scaling_laws": "Largest values over the rounds: geometric means, with 95% intervals.",
    "fedavg_vs_centralized": "FedAvg beside what it matches at infinite width (Fig. 5).",
    "lazy_training": "Drift of the kernels and the parameters (Fig. 3).",
    "linearization": "RMS distance of the networks' outputs from their linear models' (Fig. 4).",
    "probes": "What your probes and aggregator measured along training.",
    "probes_by_width": "The same in the last 5% of rounds, with 95% intervals over the seeds.",
    "traffic": "Each width and message at its best rate.",
    "privacy": "Each width and budget at its best rate, with 95% intervals over the seeds.",
    "curves": "Means and ranges over seeds, on the test rows that all curves have. A thin line "
    "that ends in × is an unfinished run.",
    "costs": "Each width and variant at its best rate, against rounds, traffic and compute.",
    "splits": "Examples of each class at each client.",
    "options": "Each option's gain over the one on the line at 0, and its traffic.",
    "reliability": "Held-out rows in equal parts, with 95% intervals. On the line is right.",
    "client_gains": "Each client's gain over training alone. It is clear if its bar leaves out 0.",
    "answer": "A width meets the bound if its gap's whole interval is in the shaded area.",
}


def draw(section: Section, tables: Mapping[str, pd.DataFrame]) -> Iterator[tuple[str, Figure]]:
    """Each figure that the runs and their tables allow, with its name among `CAPTIONS`."""
    metric, log = section.metric, not section.metric.higher_is_better
    if "gaps" in tables:
        yield "gap", _gap(_with_lines(tables["gaps"]), metric)
    if "slopes" in tables:
        yield "scaling_laws", _scaling(tables["summary"], exponents.at_equal_loss(section))
    if "centralized" in tables:
        yield "fedavg_vs_centralized", curves.against_centralized(section)
    for name, drifts in (("lazy_training", _LAZY), ("linearization", _LINEAR)):
        if section.has(drifts[0]):
            yield name, curves.drifts(section, drifts, tables.get("slopes"))
    stored = (c for r in section.finished for c in r.metrics if MEASURES["last_client"] not in c)
    if probed := {c: c for c in own_columns(dict.fromkeys(stored)) if section.has(c)}:
        yield "probes", curves.by_round(section, probed, log=False)
        yield "probes_by_width", _probes_by_width(section, list(probed))
    if "traffic" in tables:
        yield "traffic", _in_its_form(_traffic(section, tables["traffic"]), metric)
    if "privacy" in tables:
        yield "privacy", _privacy(_with_lines(tables["privacy"]), metric)
    if section.has(metric.column()):
        whose = "aggregate", "last_client" if "authors" in tables else "local"
        names = {metric.column(MEASURES[m]): f"test {metric.title}, {_MODELS[m]}" for m in whose}
        yield "curves", _in_its_form(curves.by_round(section, names, log), metric)
    if "costs" in tables:
        yield "costs", _in_its_form(curves.by_cost(section), metric)
    if runs := [run for run in section.started if run.class_counts is not None]:
        yield "splits", _splits(section, runs)


def _in_its_form(figure: Figure, metric: Metric) -> Figure:
    """With the scores on its axes as the text beside it writes them."""
    for panel in figure.axes if metric.unit == "%" else ():
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _with_lines(table: pd.DataFrame, x: str = "width_factor") -> pd.DataFrame:
    """A table as `against_width` takes it, with a line for each split and variant."""
    return table.assign(
        line=(table["split"] + ", " + table["variant"]).str.rstrip(", "), x=table[x]
    )


def _gap(table: pd.DataFrame, metric: Metric) -> Figure:
    """The gap against width, with a panel for each `measure` of a table for `against_width`."""
    table = table.assign(**{column: 100 * table[column] for column in with_ends("gap")})
    measures = table.groupby("measure")
    figure, axes = panels(len(measures))
    for panel, (measure, rows) in zip(axes, measures, strict=True):
        against_width(panel, rows, "gap", table["line"])
        panel.axhline(0, color="black", linewidth=0.6)
        label(panel, "width factor", f"gap in {metric.title}, {metric.gap_unit}", _MODELS[measure])
    return figure


def _scaling(at_equal_rounds: pd.DataFrame, at_equal_loss: pd.DataFrame) -> Figure:
    """A panel for each quantity, beside the paper's slope."""
    table = pd.DataFrame(
        names
        | {"n": n, "split": f"{names['split']}, at equal {what}"}
        | {k: np.exp(v) for k, v in mean_columns("y", np.log(values[n])).items()}
        for what, summary in (("rounds", at_equal_rounds), ("loss", at_equal_loss))
        for names, values in exponents.power_laws(summary)
        for n in values
    ).pipe(_with_lines, "n")
    quantities = table.groupby("quantity", sort=False)
    figure, axes = panels(len(quantities), 4)
    for panel, (quantity, rows) in zip(axes, quantities, strict=True):
        against_width(panel, rows, "y", table["line"])
        if quantity != "residual_decay":
            n = np.unique(rows["n"])
            reference = rows["y"].iloc[0] * (n / rows["n"].iloc[0]) ** -0.5
            panel.plot(np.log(n), reference, color=ORANGE, lw=2.5, alpha=0.5, label="slope −½")
        panel.set_yscale("log")
        label(panel, "width n", QUANTITIES[quantity])
    return figure


def _probes_by_width(section: Section, columns: Sequence[str]) -> Figure:
    figure, axes = panels(len(columns))
    for panel, column in zip(axes, columns, strict=True):
        table = pd.DataFrame(
            key._asdict() | mean_columns("y", sweep_frames.seed_means(runs, column))
            for key, runs in grouped(section.finished, section.key).items()
        ).pipe(_with_lines)
        against_width(panel, table, "y", table["line"])
        label(panel, "width factor", column)
    return figure


def _traffic(section: Section, table: pd.DataFrame) -> Figure:
    figure, (panel,) = panels(1)
    table = _with_lines(table)
    against_width(panel, table, "score", table["line"])
    label(panel, "width factor", f"final test {section.metric.title}")
    return figure


def _privacy(table: pd.DataFrame, metric: Metric) -> Figure:
    figure, axes = panels(2)
    table = table.assign(**{column: 100 * table[column] for column in with_ends("gap")})
    table = table.assign(**{column: metric.scale * table[column] for column in with_ends("score")})
    names = {"score": f"test {metric.title}, {metric.unit}", "gap": f"gap, {metric.gap_unit}"}
    for panel, (column, name) in zip(axes, names.items(), strict=True):
        against_width(panel, table, column, table["line"])
        label(panel, "width factor", name.rstrip(", "))
    axes[1].axhline(0, color="black", linewidth=0.6)
    return figure


def _splits(section: Section, runs: list[Run]) -> Figure:
    """Each split's map for its first seed. Other seeds' follow while there is room."""
    maps: dict[tuple[str, bytes], Run] = {}
    for run in sorted(runs, key=lambda run: run.seed):
        maps.setdefault((section.key(run).split, np.asarray(run.class_counts).tobytes()), run)
    room = min(max(len({split for split, _ in maps}), _FEW_MAPS), _MOST_MAPS)
    shown = sorted(list(maps.items())[:room], key=lambda item: item[0][0])
    figure, axes = panels(len(shown), 4)
    for panel, ((split, _), run) in zip(axes, shown, strict=True):
        counts = np.asarray(run.class_counts)
        counts = counts * (counts.sum(axis=1, keepdims=True) >= FEWEST_ROWS)  # not one person's
        image = panel.imshow(counts, "Greys", vmin=0, aspect="auto", interpolation="none")
        figure.colorbar(image, ax=panel, label="examples")
        for axis, key in ((panel.xaxis, "class_names"), (panel.yaxis, "client_names")):
            names = style.drawable(dict(enumerate(getattr(run.config, key))))
            step = math.ceil(len(names) / 12)
            turn = 45 if key == "class_names" and max(map(len, names)) > 2 else 0
            look = {"rotation": turn, "ha": "right", "rotation_mode": "anchor"} if turn else {}
            axis.set_ticks(range(0, len(names), step), names[::step], fontsize=8, **look)
        panel.grid(False)
        groups = "class" if run.settings["task"] == "classification" else "target"
        label(panel, groups, "client", f"{split}, seed {run.seed}")
    return figure


def draw_answer(answer: Conclusions) -> Iterator[tuple[str, Figure]]:
    """Each figure of an answer, with its name among `CAPTIONS`."""
    if len(answer.options) > 1:
        yield "options", _options(answer)
    if found := answer.reliability:
        yield "reliability", reliability(found)
    if answer.clients:
        yield "client_gains", _clients(answer)
    if answer.verdict.focus:
        yield "answer", _gap_and_bound(answer)


def reliability(found: Reliability) -> Figure:
    figure, (panel,) = panels(1)
    figure.set_size_inches(5.5, 4.2)
    ends = np.array([0, 1]) if found.label is not None else np.array([found.raw.bins.min(), 1])
    ends = ends * min(1.1 * max(found.raw.bins.max(), found.delivered.bins.max()), 1)
    panel.plot(ends, ends, color="black", linewidth=0.6)
    if found.corrected:
        panel.plot(*found.raw.bins.T, "s--", color=GREY, markersize=4, label="uncorrected")
    predicted, observed = found.delivered.bins.T
    rows = found.rows // len(predicted)
    counts = observed * rows + 0.5, (1 - observed) * rows + 0.5
    low, high = scipy.special.betaincinv(*counts, [[0.025], [0.975]])  # Jeffreys's interval
    panel.vlines(predicted, low, high, BLUE, linewidth=1)
    panel.plot(predicted, observed, "o-", color=BLUE, markersize=5, label="as delivered")
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    event = "the likeliest class" if found.label is None else style.drawable({0: found.label})[0]
    label(panel, f"predicted probability of {event}", "share of the rows that had it")
    return figure


def _reach(gains: Sequence[Interval]) -> tuple[float, float]:
    """Limits in points that show every value. A very long interval runs off the edge."""
    value, low, high = np.array([(0, 0, 0), *(g for g in gains if math.isfinite(g.value))]).T
    usual = 2 * np.median((high - value)[high > value]) if (high > value).any() else 0
    bottom = np.fmin(value, np.maximum(low, value - usual)).min()
    top = np.fmax(value, np.minimum(high, value + usual)).max()
    margin = max(0.06 * (top - bottom), 1e-4)
    return 100 * (bottom - margin), 100 * (top + margin)


def _options(answer: Conclusions) -> Figure:
    options, metric = answer.options, answer.question.metric
    figure, (panel,) = panels(1)
    gains = [phrases.Units(metric).gain(option.gain) for option in options]
    figure.set_size_inches(7.2, 0.9 + 0.36 * len(options))
    names = [phrases.name(o.arm) + " (one seed)" * (o.seeds == 1) for o in options]
    panel.set_yticks(
        range(len(options)), [style.literal(textwrap.fill(n, 38)) for n in names], fontsize=9
    )
    for row, option in enumerate(options):
        colour = GREY if option.arm.way.method is Method.POOLED else BLUE
        if option is answer.recommended:
            panel.get_yticklabels()[row].set(color=(colour := GREEN), fontweight="bold")
        value, low, high = 100 * np.array(gains[row])
        panel.hlines(row, low, high, colour)
        panel.plot(value, row, "o", color=colour)
    right = panel.secondary_yaxis("right")
    right.set_ticks(range(len(options)), list(map(traffic, options)), fontsize=9)
    right.set_ylabel("traffic of a run")
    panel.axvline(0, color="black", linewidth=0.6)
    panel.set(xlim=_reach(gains), ylim=(len(options) - 0.5, -0.5))
    label(panel, f"gain in test {metric.title}, {metric.gap_unit}", "")
    return figure


def _clients(answer: Conclusions) -> Figure:
    """Of many clients, it shows those who gain least and most."""
    metric, series = answer.question.metric, list(answer.clients.items())
    gain, ends = phrases.Units(metric).gain, _MOST_CLIENTS // 2
    order = sorted(series[-1][1], key=lambda client: np.nan_to_num(client.gain.value))
    shown = order if len(order) <= _MOST_CLIENTS else order[:ends] + order[-ends:]
    places = {client.number: i for i, client in enumerate(shown)}
    figure, (panel,) = panels(1)
    figure.set_size_inches(7.2, 1.6 + 0.22 * len(shown))
    for i, ((arm, clients), colour) in enumerate(zip(series, (BLUE, GREEN), strict=False)):
        y = [places.get(c.number, math.nan) + 0.3 * (i - (len(series) - 1) / 2) for c in clients]
        value, low, high = 100 * np.array([gain(client.gain) for client in clients]).T
        panel.hlines(y, low, high, colour, linewidth=1.2)
        panel.plot(value, y, "o", color=colour, markersize=4, label=phrases.name(arm))
    panel.axvline(0, color="black", linewidth=0.6)
    names = style.drawable({client.number: client.name for client in shown})
    panel.set_yticks(range(len(names)), names, fontsize=9)
    reach = _reach([gain(c.gain) for _, clients in series for c in clients if c.number in places])
    panel.set(xlim=reach, ylim=(len(shown) - 0.4, -0.6))
    whom = (
        ""
        if shown is order
        else f"the {ends} of {len(order)} who gain least, and the {ends} who gain most"
    )
    label(panel, f"gain in {metric.title} over training alone, {metric.gap_unit}", whom)
    return figure


def _gap_and_bound(answer: Conclusions) -> Figure:
    question, verdict = answer.question, answer.verdict
    gaps = {gap.width_factor: verdict.interval(gap) for gap in verdict.gaps if gap.seeds}
    table = pd.DataFrame(gaps.values(), columns=with_ends("gap"))
    table = table.assign(x=list(gaps), line="gap", measure=question.gap_of)
    figure, bound = _gap(table, question.metric), 100 * question.max_gap
    bottom, top = _reach([*gaps.values(), Interval(question.max_gap, math.nan, math.nan)])
    (panel,) = figure.axes
    panel.axhspan(bottom, bound, color=GREEN, alpha=0.12, lw=0, label=f"under {question.bound}")
    panel.set_ylim(bottom, top)
    return figure
