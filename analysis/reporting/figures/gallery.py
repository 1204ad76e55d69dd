"""Chooses the figures that a section of stored runs allows, and maps its splits."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from analysis.reporting.figures.by_round import against_centralized, costs, curves, traffic
from analysis.reporting.figures.by_width import gap, scaling
from analysis.reporting.figures.style import drawable, label, panels
from analysis.results.group import Section
from analysis.results.load import Run
from analysis.results.variants import split_name

_FEW_MAPS, _MOST_MAPS = 4, 24
_LAZY = {
    "ntk_drift": "global NTK drift, relative",
    "local_ntk_drift": "local NTK drift, relative",
    "parameter_drift": "parameter drift ‖θ − θ⁰‖",
}
_LINEAR = {
    "linearization_gap": "RMS of linear − network, global",
    "local_linearization_gap": "RMS of linear − network, local",
}


_CAPTIONS = {
    "gap": "The non-IID gap against width, with 95% intervals of the seeds' noise only.",
    "scaling_laws": "Largest values over the rounds: geometric means, 95% intervals and slopes.",
    "fedavg_vs_centralized": "FedAvg beside what it matches at infinite width (Fig. 5).",
    "lazy_training": "Drift of the kernels and the parameters (Fig. 3).",
    "linearization": "The networks against their linear models (Fig. 4).",
    "traffic": "Each width and message at its best rate.",
    "curves": "Means and ranges over seeds.",
    "costs": "The same runs against rounds, traffic and compute.",
    "splits": "Examples of each class at each client.",
}


def draw(section: Section, tables: Mapping[str, pd.DataFrame]) -> Iterator[tuple[str, str, Figure]]:
    """(name, caption, figure) for each figure."""
    for name, figure in _figures(section, tables) if section.started else ():
        cut = name == "curves" and len(section.finished) < len(section.started)
        yield (
            name,
            _CAPTIONS[name] + " A thin line that ends in × is an unfinished run." * cut,
            figure,
        )


def _figures(section: Section, tables: Mapping[str, pd.DataFrame]) -> Iterator[tuple[str, Figure]]:
    if tables["gaps"].size:
        yield "gap", gap(section, tables["gaps"])
    if tables["slopes"].size:
        yield "scaling_laws", scaling(section, tables["slopes"])
    if tables["centralized"].size:
        yield "fedavg_vs_centralized", against_centralized(section, tables["centralized"])
    if section.has("ntk_drift"):
        yield "lazy_training", curves(section, _LAZY, log=True)
    if section.has("linearization_gap"):
        yield "linearization", curves(section, _LINEAR, log=True)
    if tables["traffic"].size:
        yield "traffic", traffic(section, tables["traffic"])
    metric = section.metric
    columns = {
        metric.column(): f"test {metric.title}, aggregate",
        metric.column("local_test"): f"test {metric.title}, local models",
    }
    if tables["authors"].size:
        del columns[metric.column("local_test")]
        columns[metric.column("last_client_test")] = f"test {metric.title}, last client"
    if section.has(metric.column()):
        yield "curves", curves(section, columns, log=not metric.higher_is_better)
    if tables["costs"].size:
        yield "costs", costs(section)
    if runs := [run for run in section.started if run.class_counts is not None]:
        yield "splits", _splits(runs)


def _splits(runs: list[Run]) -> Figure:
    """Each split's map for its first seed. Other seeds' follow while there is room."""
    maps: dict[tuple[str, bytes], tuple[Run, np.ndarray]] = {}
    for run in sorted(runs, key=lambda run: (run.seed, split_name(run))):
        counts = np.asarray(run.class_counts)
        maps.setdefault((split_name(run), counts.tobytes()), (run, counts))
    room = min(max(len({name for name, _ in maps}), _FEW_MAPS), _MOST_MAPS)
    shown = sorted(list(maps.values())[:room], key=lambda pair: split_name(pair[0]))
    figure, axes = panels(len(shown), 4)
    for panel, (run, counts) in zip(axes, shown, strict=False):
        image = panel.imshow(counts, cmap="Greys", vmin=0, aspect="auto", interpolation="nearest")
        figure.colorbar(image, ax=panel, label="examples")
        for axis, key in ((panel.xaxis, "class_names"), (panel.yaxis, "client_names")):
            names = [drawable(name, f"no. {i}") for i, name in enumerate(getattr(run.config, key))]
            step = math.ceil(len(names) / 12)
            turn = 45 if key == "class_names" and max(map(len, names)) > 2 else 0
            axis.set_ticks(range(0, len(names), step), names[::step], rotation=turn, fontsize=8)
        panel.grid(False)
        groups = "class" if run.settings["task"] == "classification" else "target"
        label(panel, groups, "client", f"{split_name(run)}, seed {run.seed}")
    return figure
