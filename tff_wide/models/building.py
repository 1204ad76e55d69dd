"""Builds a built-in or a user's Keras model at a width, and draws its θ⁰."""

import contextlib
import importlib
import importlib.util
import math
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tff_wide import streams
from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.models import families
from tff_wide.settings import FAMILIES, ModelSettings

# isort: split
from tensorflow.python.ops import resource_variable_ops

_LARGE_VARIABLE = 2**20
layers = tf.keras.layers
_AFFINE = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)


def build_model(
    settings: ModelSettings, input_shape: tuple[int, ...], outputs: int
) -> tf.keras.Model:
    """The Keras model that `settings` name, holding θ⁰, for examples of `input_shape`."""
    model = _construct(settings, input_shape, outputs)
    if settings.initialization:
        _initialize(model, settings, hidden_width(model, outputs))
    return model


def sketch_model(
    settings: ModelSettings, input_shape: tuple[int, ...], outputs: int
) -> tf.keras.Model:
    """The same model with no memory behind its large weights, to be sized and never run."""
    with _unallocated_variables():
        return _construct(settings, input_shape, outputs)


def all_layers(model: tf.keras.Model) -> list[tf.keras.layers.Layer]:
    """Every layer, nested ones too, in the order in which the model lists them."""
    return list(model._flatten_layers())


def count_outputs(model: tf.keras.Model, input_shape: tuple[int, ...]) -> int:
    return tf.nest.flatten(model(tf.keras.Input(input_shape, dtype=model.dtype)))[0].shape[-1]


def hidden_width(model: tf.keras.Model, outputs: int) -> int:
    """The paper's n: the smallest width of a hidden Dense or convolutional layer.

    A model with no such layer takes its recurrent layers' width, or else 1.
    """
    widths = [layer.kernel.shape[-1] for layer in _affine_layers(model)]
    if outputs in widths:
        widths.remove(outputs)
    recurrent = [layer.units for layer in all_layers(model) if hasattr(layer, "recurrent_kernel")]
    return min(widths or recurrent, default=1)


def _affine_layers(model: tf.keras.Model) -> list[tf.keras.layers.Layer]:
    return [layer for layer in all_layers(model) if isinstance(layer, _AFFINE) and layer.built]


def _initialize(model: tf.keras.Model, settings: ModelSettings, width: int) -> None:
    rng = streams.generator(settings.seed, streams.Stream.INITIALIZATION)
    for layer in _affine_layers(model):
        *window, inputs, outputs = layer.kernel.shape
        fan_in, fan_out = math.prod(window) * inputs, math.prod(window) * outputs
        # Drawn in float64, so that both precisions start from the same θ⁰.
        if settings.initialization == "uniform":
            kernel = rng.uniform(-(fan_in**-0.5), fan_in**-0.5, layer.kernel.shape)
            bias = rng.uniform(-(fan_in**-0.5), fan_in**-0.5, outputs)
        else:
            divisor = {"width": width, "fan_out": fan_out}.get(settings.init or "", fan_in)
            kernel = rng.normal(0, settings.sigma_w / math.sqrt(divisor), layer.kernel.shape)
            bias = rng.normal(0, settings.sigma_b, outputs)
        layer.kernel.assign(kernel.astype(settings.dtype))
        if layer.use_bias:
            layer.bias.assign(bias.astype(settings.dtype))


def _construct(
    settings: ModelSettings, input_shape: tuple[int, ...], outputs: int
) -> tf.keras.Model:
    with _keras_defaults(settings):
        try:
            if settings.model in FAMILIES:
                return families.build_family(settings, input_shape, outputs)
            model = _load_function(settings)(settings.width_factor, input_shape, outputs)
            if not isinstance(model, tf.keras.Model):
                raise TypeError(f"it returned a {type(model).__name__}, not a tf.keras.Model")
            model(tf.keras.Input(input_shape))  # builds a model that declares no input
            return model
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"--model={settings.model} could not be built at --width_factor="
                f"{settings.width_factor} for examples of shape {input_shape}: "
                f"{type(error).__name__}: {error}"
            ) from error


@contextlib.contextmanager
def _keras_defaults(settings: ModelSettings) -> Iterator[None]:
    """Sets the precision, and seeds the global generators on which Keras initializers draw."""
    floatx, python_state, numpy_state = (
        tf.keras.backend.floatx(),
        random.getstate(),
        np.random.get_state(),
    )
    rng = streams.generator(settings.seed, streams.Stream.INITIALIZATION, 1)
    tf.keras.backend.set_floatx(settings.dtype)
    tf.keras.utils.set_random_seed(int(rng.integers(2**31)))
    try:
        yield
    finally:
        tf.keras.backend.set_floatx(floatx)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _load_function(settings: ModelSettings) -> Callable[..., tf.keras.Model]:
    """Finds `package.module:function`, first as a file under the current folder."""
    (name, _, function), path = settings.model.rpartition(":"), settings.model_file
    # Last on the path, so that the user's files can import each other but shadow nothing.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    dotted = "." in name and not name.endswith(".py")
    if path is None or (dotted and path.with_name("__init__.py").is_file()):
        return getattr(importlib.import_module(name), function)
    spec = importlib.util.spec_from_file_location(f"tff_wide_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, function)


@contextlib.contextmanager
def _unallocated_variables() -> Iterator[None]:
    """Large variables made in this scope have a shape and no memory."""

    def create(make: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        shape = options.get("shape")
        if shape is None or math.prod(shape) < _LARGE_VARIABLE:
            return make(**options)
        return resource_variable_ops.UninitializedVariable(
            options["trainable"], name=options["name"], shape=shape, dtype=options["dtype"]
        )

    with tf.variable_creator_scope(create):
        yield
