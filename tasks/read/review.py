"""Puts a table through the checks: what they can mend is mended, and the rest become questions."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tasks.checks import of_labels, spelling
from tasks.checks.asking import question
from tasks.checks.of_inputs import NUMBERS_ROWS, Inputs
from tasks.read import columns, numerals
from tasks.read.table import TEXT, Table, distinct
from tasks.settings import ReadSettings
from tasks.source import Column, Schema, number
from tasks.wording import counted, listed


def respell(table: Table, name: str, known: Sequence[str] = (), most: float = np.inf) -> None:
    """Gives a column's texts one spelling each: a `known` one, or else the commonest.

    A column of more than `most` different texts is left as it is.
    """
    cells = table.frame[name]
    are_numbers = cells.dtype.kind in "iuf" or (
        cells.dtype == TEXT and numerals.plain(cells) is not None
    )
    if are_numbers or cells.nunique() > most:
        return
    codes, texts = distinct(cells)
    counts = pd.Series(np.bincount(codes), texts).add(pd.Series(np.inf, known), fill_value=0)
    usual, unclear = spelling.merged(list(counts.index), counts.to_numpy())
    renamed = dict(zip(counts.index, usual, strict=True))
    if unclear:
        text = (
            f"The column {name!r} has {' and '.join(map(repr, unclear))}. Spell them one way; or:"
        )
        answers = {f"--keep_columns={name}": "if they are different"}
        table.questions.append(question("spelling", text, answers))
    elif changed := sum(renamed[text] != text for text in texts):
        table.frame[name] = pd.array(np.array([renamed[t] for t in texts], object)[codes], TEXT)
        table.notes.append(f"In {name!r}, {counted(changed, 'other spelling')} joined the usual.")


def inputs_and_labels(
    table: Table,
    x: np.ndarray,
    schema: Schema,
    y: np.ndarray | None,
    clients: np.ndarray | None,
    labels: Sequence[Column],
    ignored: Sequence[str],
    settings: ReadSettings,
) -> tuple[np.ndarray, Schema]:
    """Returns the inputs without the columns that can be none, and notes the table's questions.

    Args:
        table: As it was read. It may have problems, which one message lists with the questions.
        x, schema: Its inputs.
        y: Its labels, or None if they could not be read.
        clients: Its ids of clients, if it has any.
        labels: The columns of `y`.
        ignored: The columns that may be ids of the rows although they are no inputs.
        settings: With the answers so far.
    """
    causes, asked, last = _names_of_rows(table, x, schema), [], []
    if y is not None and (rows := _labelled(table, labels, schema)).any():
        table.questions += of_labels.questions(y[rows], [c.name for c in labels], settings)
        classes = bool(of_labels.wants_classes(y[rows], settings))
        owners = np.zeros(len(x), int) if clients is None else number(clients).numbers
        targets = number(y).numbers if y.dtype.kind == "U" else y
        all_x = x if rows.all() else x[rows]
        inputs = Inputs(all_x, schema.columns, targets[rows], classes, owners[rows], settings)
        if not settings.input_shape:
            causes = inputs.left_out() | causes
            causes = causes if len(causes) < len(schema.columns) else {}
            others = {name: _as_numbers(table.frame[name])[rows] for name in ignored}
            asked = list(inputs.without(causes).questions(others))
            last = list(inputs.about_series([n for n in causes if causes[n] == NUMBERS_ROWS]))
    if causes:
        kept = [i for i, column in enumerate(schema.columns) if column.name not in causes]
        x = np.ascontiguousarray(x[:, kept])
        schema = dataclasses.replace(schema, columns=tuple(schema.columns[i] for i in kept))
        reasons = listed([f"{name!r} ({cause})" for name, cause in causes.items()])
        table.notes.append(f"Left out: {reasons}; --keep_columns makes one an input.")
    dated = columns.check_categories(table, x, schema, {q.fix.partition("=")[2] for q in asked})
    table.questions += [q for q in asked if q.fix.partition("=")[2] not in dated]
    table.questions = table.questions or last  # as another answer may settle it
    return x, schema


def _names_of_rows(table: Table, x: np.ndarray, schema: Schema) -> dict[str, str]:
    return {
        name: "another text in each row"
        for position, levels in schema.levels.items()
        if (name := schema.columns[position].name) not in table.declared
        if columns.names_rows(x[:, position], levels) and len(schema.columns) > 1
    }


def _labelled(table: Table, labels: Sequence[Column], schema: Schema) -> np.ndarray:
    return ~np.any([columns.numbers(table, label, schema.decimal)[1] for label in labels], axis=0)


def _as_numbers(cells: pd.Series) -> np.ndarray:
    """Numbers as they are, and anything else as codes."""
    if columns.kind_of(cells, ()) == "numbers":
        return numerals.parse(cells, "point")
    return distinct(cells)[0].astype(float)
