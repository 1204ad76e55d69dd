"""One of a run's models as a Keras model of its own: raw inputs in, and predictions out."""

import dataclasses
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from analysis.handover import graph_inputs
from analysis.handover.graph_ops import Ops, Tensor
from analysis.handover.stored import Predictor, StoredRun
from analysis.theory import analytic
from analysis.theory.limit import SolverBasis
from tff_wide import calibration
from tff_wide.backend import tf
from tff_wide.models import adapters, assembly, keras_models, stored_layers
from tff_wide.models.adapters import Model
from tff_wide.models.output_head import Head

PROBABILITIES, PREDICTION = "probabilities", "prediction"
_TINY = 1e-30


def build(predictor: Predictor, keras: Any) -> Model:
    """Takes a list of the inputs of `graph_inputs.specs`, under names that any format allows.

    Its outputs are a dict. For classes, the prediction is a position among them.
    """
    run, ops = predictor.run, Ops(keras)
    specs = enumerate(graph_inputs.specs(run.encoding).values())
    raw = [keras.Input(shape, dtype=dtype, name=f"column_{i}") for i, (shape, dtype) in specs]
    x = graph_inputs.encoded(ops, raw, run.encoding)
    outputs = (_solved if run.settings.solves else _network)(ops, x, predictor)
    if scaling := run.encoding.target_scaling:
        values = ops.cast(ops.double(outputs) * scaling.spread + scaling.shift, "float32")
        return keras.Model(
            raw, {PREDICTION: values if values.shape[1] > 1 else ops.reshape(values, (-1,))}
        )
    return keras.Model(raw, _classes(ops, ops.cast(outputs, "float32"), predictor))


def _solved(ops: Ops, x: Tensor, predictor: Predictor) -> Tensor:
    """In float64, as the kernel's weights are large and cancel."""
    basis, size = predictor.run.basis, math.prod(x.shape[1:])
    weights, x = np.vstack(predictor.arrays[::-1], dtype=float), ops.reshape(x, (-1, size))
    outputs = ops.affine(x, weights[1 : 1 + size]) + weights[0]
    if not isinstance(basis, SolverBasis):
        return outputs
    z, squares = basis.landmarks, ops.sum(x * x, axis=1, keepdims=True)
    products = ops.affine(x, z.T), squares, np.square(z).sum(axis=1)
    kernel = analytic.of_products(predictor.run.settings, *products, size, 1, True, ops)
    return outputs + ops.affine(kernel, basis.on_kernel(weights[1 + size :]))


def _network(ops: Ops, x: Tensor, predictor: Predictor) -> Tensor:
    """The outputs that `Network.predict` gives."""
    run, head = predictor.run, predictor.run.network.head
    model = _in_float32(run)
    assembly.load_weights(model, predictor.arrays)
    activation = getattr(last := model.layers[-1], "activation", None)
    if head is Head.ACTIVATION and getattr(activation, "__name__", "") in ("sigmoid", "softmax"):
        last.activation, head = adapters.of(model).keras.activations.linear, Head.LOGITS
    units = keras_models.count_outputs(model, run.network.input_shape)
    if head is Head.ACTIVATION:
        function, theta, some = run.network.probe()
        sums_to_one = units > 1 and np.allclose(np.sum(function(theta, some), axis=1), 1)
        head = Head.DISTRIBUTION if sums_to_one else Head.PROBABILITIES
    (outputs,) = tf.nest.flatten(_as_saved(model, ops.keras)(ops.cast(x, "float32")))
    outputs = ops.reshape(outputs, (-1, units))
    if head in (Head.DISTRIBUTION, Head.PROBABILITIES):
        logs = ops.log(ops.maximum(outputs, _TINY))
        against = ops.log(ops.maximum(outputs * -1.0 + 1.0, _TINY))
        outputs = logs if head is Head.DISTRIBUTION else logs - against
    return (
        ops.joined([ops.zeros_like(outputs), outputs]) if units < run.network.outputs else outputs
    )


def _in_float32(run: StoredRun) -> Model:
    """A new copy of the model. ONNX Runtime has few layers in float64."""
    settings, stored = dataclasses.replace(run.settings, dtype="float32"), run.config.keras_model
    if stored:
        text = stored["json"].replace('"float64"', '"float32"')
        layers: Any = stored_layers.StoredLayers(stored | {"json": text})
        settings = dataclasses.replace(settings, model=layers)
    units = run.config.outputs or run.network.outputs
    return keras_models.construct(settings, run.network.input_shape, units)


def _as_saved(model: Model, keras: Any) -> Model:
    """The model in a form that this Keras saves and loads again. Neither knows `tf.math.erf`."""
    if keras is tf.keras and not isinstance(model, keras.Model):  # on its way to ONNX
        return keras.layers.Lambda(lambda x: model(x, training=False))
    if not isinstance(model, keras.Model):
        with tempfile.TemporaryDirectory() as scratch:
            tf.keras.models.save_model(model, path := Path(scratch) / "model.h5", save_format="h5")
            return keras.models.load_model(path, {"erf": keras.ops.erf}, compile=False)
    if not any(getattr(layer, "activation", None) is tf.math.erf for layer in model.layers):
        return model
    tensors = {id(model.input): model.input}
    for layer, (given, _), output in adapters.of(model).calls(model)[1:]:
        if is_erf := getattr(layer, "activation", None) is tf.math.erf:
            layer.activation = keras.activations.linear
        result = layer(*tf.nest.map_structure(lambda tensor: tensors[id(tensor)], given))
        tensors[id(output)] = tf.math.erf(result) if is_erf else result
    return keras.Model(model.input, result)


def _classes(ops: Ops, outputs: Tensor, predictor: Predictor) -> dict[str, Tensor]:
    """As `calibration.probabilities` and `metrics.class_of` have it."""
    correction, logs = predictor.correction, outputs
    if predictor.run.config.criterion.logits:
        probabilities = ops.softmax(outputs)
    else:
        outputs = ops.joined([outputs * -1.0 + 1.0, outputs]) if outputs.shape[1] == 1 else outputs
        shares = ops.maximum(outputs, _TINY)
        probabilities = shares / ops.sum(shares, axis=1, keepdims=True)
        logs = ops.log(ops.maximum(probabilities, calibration.FLOOR))
    if correction:
        shifts = np.array(correction.shifts or [0], np.float32)
        probabilities = ops.softmax(logs * float(correction.slope) + shifts)
    return {PROBABILITIES: probabilities, PREDICTION: ops.argmax(outputs, axis=1)}
