"""Reads `--public_dataset`: rows in the data's form, on which the encoding is fitted."""

import dataclasses

import numpy as np

from tasks.read import columns, images, nested, targets
from tasks.read.reading import Examples, Pair, Reading
from tasks.read.table import Table, require_sound
from tasks.source import Public, Schema, Source
from tff_wide.errors import UserError


def like(source: Source, part: Table | Examples | Source | Pair, reading: Reading) -> Public:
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
    has_targets = source.y_train.dtype.kind != "U" and targets.are_in(part, reading.settings)
    outputs, decimal = source.y_train[0].size, schema.decimal if schema else None
    y = targets.numbers(part, reading.settings, outputs, decimal) if has_targets else None
    return Public(x, schema, y)


def _of_table(table: Table, schema: Schema, reading: Reading) -> tuple[np.ndarray, Schema]:
    """With its own categories alone, so that their order says nothing of the protected ones."""
    nested.spread_lists(table, table.find(*reading.wanted))
    x, read = columns.read_like(table, schema, reading.settings.decimal)
    require_sound(table)
    kept = list(read.columns)
    for position, levels in read.levels.items():
        present = ~np.isnan(x[:, position])
        texts, x[present, position] = np.unique(
            np.array(levels, str)[x[present, position].astype(int)], return_inverse=True
        )
        kept[position] = dataclasses.replace(kept[position], levels=tuple(texts.tolist()))
    return x, dataclasses.replace(read, columns=tuple(kept), separator=table.separator)
