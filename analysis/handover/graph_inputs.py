"""A run's encoding as Keras operations: from raw columns, or raw examples, to a model's inputs."""

import math

import numpy as np
import pandas as pd

from analysis.handover.graph_ops import Ops, Tensor
from tasks.encode.encoding import Encoding
from tasks.encode.inputs import DAY, YEAR, Features
from tasks.read import columns, numerals
from tasks.read.table import TEXT, Table
from tasks.source import Column, Schema

EXAMPLES = "inputs"  # the name of the one input of a model that takes no table
_MISSING = ("", "NA", "N/A", "#N/A", "NaN", "NULL", "?", ".")
_NO_MARKER = float(np.finfo(np.float32).max)


def specs(encoding: Encoding) -> dict[str, tuple[tuple[int, ...], str]]:
    """By its name, the shape of each input without the rows, and its type."""
    if not encoding.features:
        return {EXAMPLES: (encoding.layout.given, "float32")}
    return {
        column.name: (
            (),
            "float64" if column.date_order else "float32" if column.is_numeric else "string",
        )
        for column in encoding.features.schema.columns
    }


def encoded(ops: Ops, raw: list[Tensor], encoding: Encoding) -> Tensor:
    """`Encoding.encode` in float64, for the inputs of `specs`."""
    layout, scaling = encoding.layout, encoding.scaling
    x = _features(ops, raw, encoding.features) if encoding.features else ops.double(raw[0])
    if layout.channels_first:
        x = ops.reshape(x, (-1, layout.shape[2], *layout.shape[:2]))
        x = ops.transpose(x, (0, 2, 3, 1))
    elif len(layout.shape) > 1 or not encoding.features:
        x = ops.reshape(x, (-1, *layout.shape))
    x = (x - scaling.shift) / scaling.spread
    if scaling.bound is not None:
        x = ops.minimum(ops.maximum(x, -scaling.bound), scaling.bound)
    if scaling.unit_norm:
        squares = ops.sum(x * x, axis=list(range(1, len(x.shape))), keepdims=True)
        x = x / ops.maximum(ops.sqrt(squares), 1e-30)
    return x


def _features(ops: Ops, raw: list[Tensor], features: Features) -> Tensor:
    """The columns of numbers go together, and one last step puts all inputs in their order."""
    schema, spans, cycles = features.schema, features.spans, iter(features.cycles)
    numeric = [i for i, column in enumerate(schema.columns) if column.is_numeric]
    parts: list[Tensor] = []
    places: list[int] = []  # of the parts' columns among the inputs; -1 for one that is not needed

    def indicators(positions: list[int]) -> list[int]:
        return [spans[i][-1] if features.indicators[i] else -1 for i in positions]

    if numeric:
        parts += _filled(ops, raw, features, numeric)
        places += [*(spans[i][0] for i in numeric), *indicators(numeric)]
    for i, column in enumerate(schema.columns):
        if column.date_order:
            seconds, missing = _filled(ops, raw, features, [i])
            parts += [*_of_dates(ops, seconds, next(cycles)), missing]
        elif column.levels is not None:
            parts.append(_one_hot(ops, raw[i], column))
        else:
            continue
        places += [*spans[i][: len(spans[i]) - features.indicators[i]], *indicators([i])]
    x, order = ops.joined(parts), {place: i for i, place in enumerate(places)}
    width = len(features.binary)
    x = ops.take(x, np.array([order.get(place, 0) for place in range(width)]), axis=1)
    return x * (np.arange(width) < width - features.blanks).astype(float)


def _filled(ops: Ops, raw: list[Tensor], features: Features, positions: list[int]) -> list[Tensor]:
    """These columns with their medians for missing cells, and 1 where that was done."""
    x = ops.joined([ops.expand_dims(raw[i], 1) for i in positions])
    absent, columns_ = ops.isnan(x), [features.schema.columns[i] for i in positions]
    markers = pd.DataFrame([numerals.number(m, "point") for m in c.markers] for c in columns_)
    # tf2onnx turns any other form of this choice into a product, which keeps the NaN.
    x, kept = ops.native.where(absent, ops.zeros_like(x), x), ops.double(absent) * -1.0 + 1.0
    for marker in markers.fillna(_NO_MARKER).to_numpy(np.float32).T:
        kept = kept - kept * ops.double(ops.equal(ops.cast(x, "float32"), marker))
    missing = kept * -1.0 + 1.0
    return [ops.double(x) * kept + missing * np.array(features.fills)[positions], missing]


def _of_dates(ops: Ops, seconds: Tensor, cycles: str) -> list[Tensor]:
    days = seconds / float(DAY)

    def new_year(since_1970: Tensor) -> Tensor:
        """The day on which a year begins. The halves keep rounding away from the floors."""
        leaps = [
            ops.floor((since_1970 + lead + 0.5) / n) for lead, n in ((1, 4), (69, 100), (369, 400))
        ]
        return since_1970 * 365.0 + leaps[0] - leaps[1] + leaps[2]

    year = ops.floor((days - 3.0) / (YEAR / DAY))  # or the one after it
    year = year + ops.double(days >= new_year(year + 1.0))
    start = new_year(year)
    turns = {"day": days, "week": (days + 3.0) / 7.0}
    turns["year"] = (days - start) / (new_year(year + 1.0) - start)
    angles = [turns[cycle] * (2 * math.pi) for cycle in cycles.split()]
    return [seconds / YEAR - 30.0, *(wave(a) for a in angles for wave in (ops.sin, ops.cos))]


def _one_hot(ops: Ops, texts: Tensor, column: Column) -> Tensor:
    """A column for each level, and then one for a missing cell. An unknown text has none."""
    layers, codes, count = ops.keras.layers, _spellings(column), len(column.levels or ())
    table = layers.Embedding(len(codes) + 1, 1, dtype="float32")
    code = table(layers.StringLookup(vocabulary=list(codes))(texts))
    table.set_weights([np.array([[-1, *codes.values()]], np.float32).T])
    return ops.double(ops.equal(code, np.arange(count + 1, dtype=np.float32)))


def _spellings(column: Column) -> dict[str, float]:
    """The usual spellings of each level and of a missing cell, as the reader takes them."""
    levels = column.levels or ()
    usual = [*levels, *_MISSING, *column.markers]
    usual += [f"{text}.0" for text in (*levels, *column.markers) if text.lstrip("-").isdecimal()]
    forms = ((t, t.lower(), t.upper(), t.title(), t.capitalize()) for t in usual)
    texts = list(dict.fromkeys(text for spelt in forms for text in spelt))
    table = Table("", np.arange(len(texts)), pd.DataFrame({column.name: pd.array(texts, TEXT)}))
    codes = columns.read_inputs(table, Schema((column,)))[0][:, 0]
    pairs = zip(texts, codes, strict=True)
    return {t: len(levels) if np.isnan(c) else c for t, c in pairs if not c >= len(levels)}
