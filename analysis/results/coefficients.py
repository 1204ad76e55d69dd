"""A linear model of a table, in the units of its columns and of its label."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from analysis.results.load import Run
from tasks.encode.inputs import Features, Scaling
from tasks.settings import FEWEST_ROWS
from tff_wide.storage import files, run_folder

SHARED, OF_A_CLIENT = "shared", "client "


def table(run: Run) -> pd.DataFrame | None:
    """A row for each output and input: the shared coefficient, and what each client adds to it.

    Clients that trained alone add to nothing. A client of under 3 rows is left out.
    """
    path, counts = run.path / run_folder.ENCODING, run.class_counts
    if not (run.finished and run.settings["model"] == "linear" and path.exists()) or counts is None:
        return None
    encoding, final = files.read_json(path), run.arrays(run_folder.FINAL_WEIGHTS)
    is_table = encoding.get("features") and len(encoding["layout"]["shape"]) == 1
    if not is_table or encoding["scaling"]["unit_norm"]:
        return None
    alone = run.algorithm == "local"
    names = ["intercept", *_inputs(Features.from_json(encoding["features"]))]
    own = final if alone else run.arrays(run_folder.PERSONAL_WEIGHTS)

    def in_units(arrays: dict[str, np.ndarray], fitted: bool = True) -> np.ndarray:
        return _in_units(arrays, encoding, run, fitted)[: len(names)].T.ravel()

    # Where clients have their own models, `--calibration` was fitted for those.
    columns = {} if alone else {SHARED: in_units(final, fitted=not own)}
    for client in np.flatnonzero((counts.sum(axis=1) >= FEWEST_ROWS) & bool(own)):
        whole = in_units(final | {name: stacked[client] for name, stacked in own.items()})
        columns[OF_A_CLIENT + run.config.client_names[client]] = whole - columns.get(SHARED, 0)
    rows = pd.MultiIndex.from_product([_outputs(run), names], names=["of", "input"])
    return pd.DataFrame(columns, rows).reset_index()


def _in_units(
    arrays: dict[str, np.ndarray], encoding: files.Json, run: Run, fitted: bool
) -> np.ndarray:
    """[1 + inputs, outputs], for raw inputs, and the targets or the delivered log-odds."""
    scaling = Scaling.from_json(encoding["scaling"])
    slopes, bias = arrays["arr_0"] / scaling.spread[:, np.newaxis], arrays["arr_1"]
    weights = np.vstack([bias - (scaling.shift[:, np.newaxis] * slopes).sum(axis=0), slopes])
    if encoding["target_scaling"]:
        targets = Scaling.from_json(encoding["target_scaling"])
        weights *= targets.spread
        weights[0] += targets.shift
    elif run.config.criterion.logits:
        if correction := run.config.correction(fitted):
            weights *= correction.slope
            weights[0] += correction.shifts or 0
        is_pair = weights.shape[1] == 2
        weights = np.diff(weights) if is_pair else weights - weights.mean(axis=1, keepdims=True)
    return weights


def _outputs(run: Run) -> list[str]:
    if run.settings["task"] == "regression":
        return run.config.target_names
    classes, what = run.config.class_names, "log-odds" if run.config.criterion.logits else "score"
    return [f"{what} of {name}" for name in classes[len(classes) == 2 :]]


def _inputs(features: Features) -> Iterator[str]:
    cycles = iter(features.cycles)
    for column, indicator in zip(features.schema.columns, features.indicators, strict=True):
        if column.date_order:
            yield f"{column.name}, years since 2000"
            waves = (f"{w} of the {c}" for c in next(cycles).split() for w in ("sine", "cosine"))
            yield from (f"{column.name}, {wave}" for wave in waves)
        elif column.levels is None:
            yield column.name
        else:
            yield from (f"{column.name} = {level}" for level in column.levels)
        if indicator:
            yield f"{column.name} is missing"
