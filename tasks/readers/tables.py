"""Turns the cells of a user's .csv into inputs, labels and client ids."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tasks.readers import delimited, numerals
from tasks.settings import TaskSettings
from tasks.source import Source
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)
_LABEL_NAMES = ("label", "target", "class", "y")
_CLIENT_NAMES = ("client", "client_id")


def read_csv(path: Path, settings: TaskSettings) -> Source:
    """Every column but the label, the client id and the ignored ones is a numeric input."""
    named = [settings.label_column] if settings.label_column else _LABEL_NAMES
    cells, separator = delimited.read_cells(path, named)
    label = _column(cells, path, "label_column", settings.label_column, _LABEL_NAMES)
    client = _column(cells, path, "client_column", settings.client_column, _CLIENT_NAMES)
    if label is None:
        raise UserError(f"{path}: give --label_column, one of: {_listed(cells)}.")
    if label == client:
        raise UserError(f"--label_column and --client_column both name {label!r}.")
    ignored = [_column(cells, path, "ignore_columns", name, ()) for name in settings.ignore_columns]
    inputs = [name for name in cells if name not in (label, client, *ignored)]
    if not inputs:
        raise UserError(f"{path} has no input column.")
    _LOG.info(
        "%s: %d rows, %d inputs, the label in %r%s.",
        *(path, len(cells), len(inputs), label, f", client ids in {client!r}" if client else ""),
    )

    def refuse(column: str, bad: pd.Series, problem: str) -> None:
        if bad.any():
            line = bad.idxmax()
            raise UserError(
                f"{path}, row {line}, column {column!r}: {cells[column][line]!r} {problem}."
            )

    decimal = settings.decimal or numerals.decimal_mark(cells[[*inputs, label]], separator, path)
    x = np.empty((len(cells), len(inputs)))
    for i, name in enumerate(inputs):
        x[:, i] = values = numerals.parse(cells[name], decimal, booleans=True)
        if not np.isfinite(values).all():
            refuse(name, numerals.is_missing(cells[name]), "is a missing value")
            hint = "is not a finite number. Mend it, or leave the column out with --ignore_columns"
            refuse(name, ~np.isfinite(values), hint)

    def identifiers(name: str, as_text: bool) -> np.ndarray:
        """Numbers where all cells are numbers, and otherwise text."""
        refuse(name, numerals.is_missing(cells[name]), "is a missing value")
        values = numerals.parse(cells[name], decimal)
        refuse(name, np.isinf(values), "is not finite")
        if values.notna().all() and not as_text:
            return values.to_numpy()
        numeric = settings.task == "regression" or values.notna().mean() > 0.5
        if name == label and numeric and settings.task != "classification":
            hint = "is text among numbers. If it is a class, give --task=classification"
            refuse(name, values.isna(), hint)
        spellings = cells[name].drop_duplicates()
        refuse(name, spellings.str.casefold().duplicated(), "is also written in other letter case")
        return cells[name].to_numpy(str)

    # Client ids stay text: 01 is not 1, and a long id has more digits than a float holds.
    clients = None if client is None else identifiers(client, as_text=True)
    return Source(x, identifiers(label, as_text=False), client_train=clients)


def _column(
    cells: pd.DataFrame, path: Path, flag: str, given: str | None, usual: Sequence[str]
) -> str | None:
    wanted = {delimited.key(name) for name in ([given] if given else usual)}
    found = [name for name in cells if delimited.key(name) in wanted]
    if len(found) > 1:
        raise UserError(f"{path}: give --{flag}, as it could be {found[0]!r} or {found[1]!r}.")
    if given and not found:
        raise UserError(f"--{flag}={given}: {path} has no such column. It has: {_listed(cells)}.")
    return found[0] if found else None


def _listed(cells: pd.DataFrame) -> str:
    names = list(cells.columns)
    return ", ".join(names if len(names) <= 20 else [*names[:10], "...", *names[-10:]])
