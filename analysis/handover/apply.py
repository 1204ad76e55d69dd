"""Scores a data set into a CSV file: its own columns, and then what the model predicts."""

import fnmatch
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from analysis.handover.model import Predictions, TrainedModel
from tasks import forms
from tasks.read import public_sets, rows_to_predict
from tasks.read.rows_to_predict import Rows
from tasks.read.table import Table
from tasks.wording import key
from tff_wide.errors import UserError
from tff_wide.storage import files
from tff_wide.storage.csv_files import as_text

_ROWS_PER_WRITE = 20_000
_NUMBER = re.compile(r"[-+][0-9.,]*([0-9][eE][-+]?[0-9]+)?%?")  # or a lone sign
_PREDICTION = "prediction"


def apply(model: TrainedModel, dataset: str, output: Path, **flags: Any) -> int:
    """Writes a row for each of the data's, and returns their count. See `TrainedModel.reading`."""
    _require_free(output, dataset)
    reading = model.reading(dataset, **flags)
    is_public = forms.form_of(dataset) in forms.PUBLIC_SETS
    given = public_sets.read(dataset, reading.settings) if is_public else dataset
    frames, separator, decimal = [], ",", "."
    for name, part in rows_to_predict.sets_of(given, reading).items():
        rows, predictions = model.score(part, reading)
        own, predicted = _own_columns(rows), _predicted(model, predictions)
        if taken := [column for column in own if key(column) in set(map(key, predicted))]:
            raise UserError(f"{dataset} has a column {taken[0]!r} already. Rename or remove it.")
        frames.append(
            pd.DataFrame({**({"set": name} if name else {}), **own, **predicted}, copy=False)
        )
        if isinstance(rows.part, Table) and rows.part.separator == ";":
            separator, decimal = ";", "," if rows.schema and rows.schema.decimal == "comma" else "."
    scored = pd.concat(frames, ignore_index=True) if frames[1:] else frames[0]
    output.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(output) as file:
        for start in range(0, len(scored), _ROWS_PER_WRITE):
            some = scored.iloc[start : start + _ROWS_PER_WRITE].apply(_as_texts)
            header = not start and list(map(as_text, some.columns))
            text = some.to_csv(sep=separator, decimal=decimal, header=header, index=False)
            file.write(text.encode())
    return len(scored)


def _require_free(output: Path, dataset: str) -> None:
    """Refuses to write over the data, into it, or over any other file."""
    if output.suffix.lower() != ".csv":
        raise UserError(f"--output={output} must end in .csv.")
    source, target = forms.place(dataset), output.resolve()
    is_same = output.exists() and os.path.exists(source) and output.samefile(source)
    is_matched = target.match(source) or ("**" in source and fnmatch.fnmatch(str(target), source))
    if is_same or target.is_relative_to(source) or is_matched:
        raise UserError(f"--output={output} is in --dataset={dataset}. Choose another.")
    if output.exists():
        raise UserError(f"--output={output} exists. Remove it, or choose another.")


def _own_columns(rows: Rows) -> dict[str, object]:
    """A table's columns as they were read; or each image's file; or each example's number."""
    if isinstance(part := rows.part, Table):
        given = {name: part.given.get(name, part.frame[name]) for name in part.frame}
        given |= {name: part.given[name].map(_cell) for name in part.nested}
        return {name: column.array for name, column in given.items()}
    if part and part.files:
        return {"file": list(map(str, part.files))}
    ids = map(part.arrays.get, ("client_train", "client_test")) if part else ()
    clients = [np.ravel(one) for one in ids if one is not None and len(one) == len(rows.x)]
    return {"row": np.arange(len(rows.x))} | ({"client": clients[0]} if clients else {})


def _cell(nested: object) -> str:
    """A list's items, or an image's path."""
    if isinstance(nested, Mapping | bytes):
        return str(nested.get("path") or "") if isinstance(nested, Mapping) else ""
    return str(np.asarray(nested).tolist()) if pd.api.types.is_list_like(nested) else ""


def _predicted(model: TrainedModel, predictions: Predictions) -> dict[str, object]:
    values, probabilities = predictions
    if probabilities is not None:
        names = (f"probability_{label}" for label in model.classes)
        return {_PREDICTION: values} | dict(zip(names, probabilities.T, strict=True))
    if values.ndim == 1:
        return {_PREDICTION: values}
    return {f"{_PREDICTION}_{name}": v for name, v in zip(model.targets, values.T, strict=True)}


def _as_texts(column: pd.Series) -> pd.Series:
    """Marks the cells that a spreadsheet would run as formulas. A negative number is none."""
    if column.dtype.kind in "biufmM":
        return column
    return column.astype(object).map(_as_text, na_action="ignore")


def _as_text(cell: object) -> object:
    marked = as_text(cell)
    return cell if marked is cell or _NUMBER.fullmatch(str(cell)) else marked
