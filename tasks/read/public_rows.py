"""Reads `--public_dataset`: rows in the data's form, on which the encoding is fitted."""

import dataclasses

import numpy as np
import pandas as pd
import scipy.special

from tasks.checks import asking
from tasks.read import columns, images, nested, targets
from tasks.read.reading import Examples, Pair, Reading
from tasks.read.table import Table, require_sound
from tasks.source import Public, Schema, Source
from tff_wide.errors import UserError

_FALSE_ALARM, _MOST_COMPARED = 1e-4, 200


def added(source: Source, part: Table | Examples | Source | Pair, reading: Reading) -> Source:
    """The source with its `public` rows, in whose spelling its categories then are."""
    public = _like(source, part, reading)
    if source.schema and public.schema:
        spelt = list(source.schema.columns)
        for i, levels in source.schema.levels.items():
            known, places = (
                public.schema.levels[i],
                columns.positions(levels, public.schema.levels[i]),
            )
            names = (known[at] if at >= 0 else own for own, at in zip(levels, places, strict=True))
            spelt[i] = dataclasses.replace(spelt[i], levels=tuple(names))
        source = dataclasses.replace(
            source, schema=dataclasses.replace(source.schema, columns=tuple(spelt))
        )
    return dataclasses.replace(source, public=public)


def require_other_rows(source: Source) -> None:
    """Refuses public rows if more of them are protected ones than chance explains."""
    assert source.public
    protected, public = _hashes(source.x_train, source.schema), _hashes(*source.public[:2])
    repeated = pd.Series(protected).duplicated(keep=False).sum()
    chance = (repeated + 1) / (len(protected) + 1)  # that a new row equals one of them
    copies = np.isin(public, protected).sum()
    if scipy.special.bdtrc(copies - 1, len(public), chance) < _FALSE_ALARM:
        text = f"{copies:,} public rows are among those that --epsilon protects. Make rows up; or:"
        answers = {"--keep_columns=*": "if those very rows are public"}
        asking.refuse((), [asking.question("public_is_protected", text, answers)])


def _hashes(x: np.ndarray, schema: Schema | None) -> np.ndarray:
    rows = x.reshape(len(x), -1)
    frame = pd.DataFrame(
        rows[:, :: -(-rows.shape[1] // _MOST_COMPARED)] if not schema else rows, dtype=float
    )
    for i, levels in schema.levels.items() if schema else ():
        frame[i] = frame[i].map(dict(enumerate(levels))).astype(str)
    return pd.util.hash_pandas_object(frame, index=False).to_numpy()


def _like(source: Source, part: Table | Examples | Source | Pair, reading: Reading) -> Public:
    """The rows as `source` holds its own. They need labels only to scale numeric targets."""
    where, schema, layout = reading.named(reading.settings.public_dataset), None, source.layout
    if isinstance(part, Source):
        part = Examples(where, {"x_train": part.x_train})
    if isinstance(part, Table) and source.schema:
        x, schema = _of_table(part, source.schema, reading)
    elif isinstance(part, Examples) and not source.schema and "x_train" in part.arrays:
        x = np.asarray(part.arrays["x_train"])
        x = images.with_channels(x, source.x_train.shape[-1]) if part.decoded else x
    else:
        raise UserError(f"{where} must be one set of rows, in the form that --dataset has.")
    x = layout.arrange(x) if layout and x.shape[1:] == layout.given else x
    may_lack = schema is not None and x.ndim == 2
    if x.shape[1:] != source.x_train.shape[1:] or not (may_lack or np.isfinite(x).all()):
        raise UserError(f"{where} needs finite examples of shape {source.x_train.shape[1:]}.")
    if source.y_train.dtype.kind == "U" or not (known := targets.labelled(part, reading.settings)):
        return Public(x, schema, None)
    outputs, decimal = source.y_train[0].size, schema.decimal if schema else None
    return Public(x, schema, targets.numbers(known, reading.settings, outputs, decimal))


def _of_table(table: Table, schema: Schema, reading: Reading) -> tuple[np.ndarray, Schema]:
    """Its categories, their spelling and their order owe nothing to the other rows."""
    nested.spread_lists(table, table.find(*reading.wanted))
    declared = {*table.declared, *table.find(*reading.settings.categorical_columns)}
    for column in (schema.columns[position] for position in schema.levels):
        for name in set(table.find(column.name)) - declared:
            if columns.kind_of(table.frame[name], column.markers) == "numbers":
                table.problems.append(
                    f"the column {name!r} holds numbers here, and categories in --dataset. Write "
                    "it alike, or name it in --categorical_columns"
                )
    bare = tuple(dataclasses.replace(c, levels=c.levels and ()) for c in schema.columns)
    x, read = columns.read_like(
        table, dataclasses.replace(schema, columns=bare), reading.settings.decimal
    )
    require_sound(table)
    return x, dataclasses.replace(read, separator=table.separator)
