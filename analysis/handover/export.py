"""Writes a model as one .onnx or .keras file, and checks that file against the run."""

import contextlib
import importlib
import json
import logging
import os
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from analysis.handover import graph_inputs, graph_model
from analysis.handover.graph_model import PREDICTION, PROBABILITIES
from analysis.handover.stored import Predictor
from tasks.encode.encoding import Encoding
from tff_wide import calibration, user_code
from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.models.keras_models import precision

_OPSET, _MADE_UP_ROWS, _MOST_ERROR = 18, 16, 1e-3
_Columns = dict[str, np.ndarray]


def write(predictor: Predictor, path: Path, client: str | None) -> None:
    """Writes nothing, unless the file predicts as the run does."""
    run, suffix = predictor.run, path.suffix.lower()
    if suffix not in (".onnx", ".keras"):
        raise UserError(f"{path} must end in .onnx or .keras.")
    if path.exists():
        raise UserError(f"{path} exists, and may be another model. Remove it, or choose another.")
    if run.basis and not run.settings.solves:
        raise UserError(
            "A model of infinite width by descent holds training rows as its landmarks, so it is "
            "not exported. Use a finite --width_factor, or --solver=newton.",
            "holds_rows",
        )
    if suffix == ".keras" and run.config.needs_its_function:
        raise UserError("The model has code of yours, which a .keras file cannot hold. Use .onnx.")
    facts = {
        k: text for k, text in {"client": client, "privacy": predictor.privacy}.items() if text
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial, (given, x) = Path(scratch) / f"model{suffix}", _made_up(run.encoding)
        with _converting(suffix):
            results = (_onnx if suffix == ".onnx" else _keras)(predictor, partial, given, facts)
        _require_same(predictor, x, results, suffix)
        partial.replace(path)


@contextlib.contextmanager
def _converting(suffix: str) -> Iterator[None]:
    """The converters say much, and fail in many ways on a layer that they do not know."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), precision("float32"):
            yield
    except (UserError, OSError):
        raise
    except Exception as error:
        cause = user_code.in_words(error)[:500]
        raise UserError(f"The model cannot be written as {suffix}: {cause}") from error
    finally:
        logging.disable(before)


def _onnx(predictor: Predictor, path: Path, given: _Columns, facts: dict[str, str]) -> _Columns:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        onnx, runtime, tf2onnx = map(importlib.import_module, ("onnx", "onnxruntime", "tf2onnx"))
    except ImportError as error:
        text = (
            "An .onnx file needs the onnx extra: pip install 'tff-wide[onnx]'. .keras needs none."
        )
        raise UserError(text) from error
    run = predictor.run
    model = graph_model.build(predictor, tf.keras)  # as Keras 3's own operations do not convert
    specs = enumerate(graph_inputs.specs(run.encoding).values())
    signature = [tf.TensorSpec((None, *shape), kind, f"column_{i}") for i, (shape, kind) in specs]
    proto = tf2onnx.convert.from_keras(model, [signature], opset=_OPSET)[0]
    proto = onnx.compose.add_prefix(proto, "model/")  # so that no name is a column's
    graph, classes = proto.graph, list(run.encoding.classes)
    outputs = sorted([PREDICTION, PROBABILITIES] if classes else [PREDICTION])  # as it orders them
    for value, name in zip(graph.input, given, strict=True):
        graph.node.insert(0, onnx.helper.make_node("Identity", [name], [value.name]))
        value.name, value.type.tensor_type.shape.dim[0].dim_param = name, "rows"
    for value, name in zip(graph.output, outputs, strict=True):
        node = onnx.helper.make_node("Identity", [value.name], [name])
        if classes and name == PREDICTION:
            names = np.array(list(map(str, classes)), object)
            graph.initializer.append(onnx.numpy_helper.from_array(names, "model/classes"))
            node = onnx.helper.make_node("Gather", ["model/classes", value.name], [name])
            value.type.tensor_type.elem_type = onnx.TensorProto.STRING
        graph.node.append(node)
        value.name, value.type.tensor_type.shape.dim[0].dim_param = name, "rows"
    graph.output.reverse()
    onnx.helper.set_model_props(
        proto, facts | ({"classes": json.dumps(classes)} if classes else {})
    )
    onnx.save(proto, path)
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return dict(zip(outputs, session.run(outputs, given), strict=True))


def _keras(predictor: Predictor, path: Path, given: _Columns, facts: dict[str, str]) -> _Columns:
    """In the version that `import keras` gives, which need not be the one that trained it."""
    keras: Any = importlib.import_module("keras")
    encoding = predictor.run.encoding
    inputs = {
        name: keras.Input(shape, dtype=kind, name=name.replace("/", "_"))
        for name, (shape, kind) in graph_inputs.specs(encoding).items()
    }
    outputs = dict(graph_model.build(predictor, keras)(list(inputs.values())))
    if names := list(map(str, encoding.classes)):
        options = {"invert": True, "num_oov_indices": 0, "name": "classes"}
        outputs[PREDICTION] = keras.layers.StringLookup(vocabulary=names, **options)(
            outputs[PREDICTION]
        )
    keras.Model(inputs, outputs).save(path)
    with zipfile.ZipFile(path, "a") as archive:
        for name, text in facts.items():
            archive.writestr(f"{name}.txt", text)
    results = keras.models.load_model(path)({name: tf.constant(a) for name, a in given.items()})
    return {name: np.asarray(tensor) for name, tensor in results.items()}


def _made_up(encoding: Encoding) -> tuple[_Columns, np.ndarray]:
    """A few rows near the data's centre: as the file takes them, and as the run's reader would."""
    rng, features, layout = np.random.default_rng(0), encoding.features, encoding.layout
    if not features:  # zeros and ones suit numbers and token ids alike
        x = rng.integers(2, size=(_MADE_UP_ROWS, *layout.given)).astype(np.float32)
        return {graph_inputs.EXAMPLES: x}, layout.arrange(x)
    given, read = {}, []
    for column, fill in zip(features.schema.columns, features.fills, strict=True):
        if column.levels is None:
            cells = (fill + 0.01) * rng.uniform(0.9, 1.1, _MADE_UP_ROWS)
            cells[0] = np.nan if len(layout.shape) == 1 else fill
            given[column.name] = cells = cells.astype(float if column.date_order else np.float32)
        else:
            codes = rng.integers(len(column.levels) + 1, size=_MADE_UP_ROWS)
            given[column.name] = np.array([*column.levels, ""], object)[codes]
            cells = np.where(codes < len(column.levels), codes, np.nan)
        read.append(cells)
    x = np.column_stack(read).astype(float)
    return given, layout.arrange(x) if len(layout.shape) > 1 else x


def _require_same(predictor: Predictor, x: np.ndarray, results: _Columns, suffix: str) -> None:
    encoding, loss = predictor.run.encoding, predictor.run.config.criterion
    schema = encoding.features.schema if encoding.features else None
    outputs = predictor.outputs(x, schema, np.arange(len(x)))
    if encoding.classes:
        name, ours = PROBABILITIES, calibration.probabilities(outputs, loss, predictor.correction)
    else:
        name, ours = PREDICTION, encoding.targets(outputs)
    if not np.abs(results[name] - ours).max() <= _MOST_ERROR * np.abs(ours).max():
        raise UserError(f"As {suffix} the model would predict otherwise, so no file was written.")
