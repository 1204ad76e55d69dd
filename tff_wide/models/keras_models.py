"""Builds a built-in or a user's Keras model at a width, and draws its θ⁰."""

import contextlib
import math
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tff_wide import streams
from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.fields import InMemory
from tff_wide.models import families, random_layers
from tff_wide.models.layer_kinds import LinearMap, all_layers, hidden_width, linear_maps
from tff_wide.models.user_code import load_function
from tff_wide.settings import FAMILIES, ModelSettings

# isort: split
from tensorflow.python.ops import resource_variable_ops

_LARGE_VARIABLE = 2**20
_USE_TF_KERAS = (
    "Build it with tf.keras, which is Keras 2 here: write `from tff_wide.backend import tf` in "
    "place of `import keras`, and take every layer from `tf.keras.layers`."
)


def build_model(
    settings: ModelSettings, input_shape: tuple[int, ...], outputs: int
) -> tf.keras.Model:
    """The Keras model that `settings` name, holding θ⁰.

    Args:
        settings: The model, its width factor, its initialization and the seed.
        input_shape: The shape of one example.
        outputs: The number of classes or targets.
    """
    model = construct(settings, input_shape, outputs)
    if settings.initialization:
        maps = [part for layer in all_layers(model) for part in linear_maps(layer)]
        initialize(maps, settings, hidden_width(model, count_outputs(model, input_shape)))
    return model


def sketch_model(
    settings: ModelSettings, input_shape: tuple[int, ...], outputs: int
) -> tf.keras.Model:
    """The same model with no memory behind its large weights, to be sized and never run."""
    with _unallocated_variables():
        return construct(settings, input_shape, outputs)


def construct(
    settings: ModelSettings, input_shape: tuple[int, ...], outputs: int
) -> tf.keras.Model:
    """The same model with the weights of its own initializers, whatever `--init` says."""
    try:
        with precision(settings.dtype):
            if settings.model in FAMILIES:
                return families.build_family(settings, input_shape, outputs)
            with _seeded(settings.seed), random_layers.float32_draws():
                return _users_model(settings, input_shape, outputs)
    except UserError:
        raise
    except Exception as error:
        mixed = _has_keras_3() and "keras" in str(error).lower()
        raise UserError(
            f"--model={settings.model} could not be built at --width_factor="
            f"{settings.width_factor} for examples of shape {input_shape}: "
            f"{type(error).__name__}: {error}"
            + (f"\nDoes it use Keras 3? {_USE_TF_KERAS}" if mixed else "")
        ) from error


def count_outputs(model: tf.keras.Model, input_shape: tuple[int, ...]) -> int:
    """The length of the last axis of the model's output."""
    outputs = model.outputs if model._is_graph_network else None
    if not outputs or outputs[0].shape[-1] is None:
        outputs = tf.nest.flatten(model(tf.keras.Input(input_shape, dtype=model.dtype)))
    return 1 if outputs[0].shape.rank == 1 else outputs[0].shape[-1]


def initialize(maps: Sequence[LinearMap], settings: ModelSettings, width: int) -> None:
    """Draws the maps' kernels and biases as `--init` says, for a network whose n is `width`."""
    rng = streams.generator(settings.seed, streams.Stream.INITIALIZATION)
    for part in maps:
        biases = part.units if part.bias is None else part.bias.shape
        # Drawn in float64, so that both precisions start from the same θ⁰.
        if settings.initialization == "uniform":
            limit = part.fan_in**-0.5
            kernel = rng.uniform(-limit, limit, part.kernel.shape)
            bias = rng.uniform(-limit, limit, biases)
        else:
            divisors = {"width": width, "fan_out": part.fan_out}
            divisor = divisors.get(settings.init or "", part.fan_in)
            kernel = rng.normal(0, settings.sigma_w / math.sqrt(divisor), part.kernel.shape)
            bias = rng.normal(0, settings.sigma_b, biases)
        part.kernel.assign(kernel.astype(settings.dtype))
        if part.bias is not None:
            part.bias.assign(bias.astype(settings.dtype))


def _users_model(
    settings: ModelSettings, input_shape: tuple[int, ...], outputs: int
) -> tf.keras.Model:
    given = settings.model
    function: Any = given.value if isinstance(given, InMemory) else load_function(given, "model")
    if isinstance(function, tf.keras.Model) or _is_keras_3(function):
        raise UserError(
            "--model is a built model. Give a function (width_factor, input_shape, outputs) that "
            "builds one, so that it can be made at each width and seed."
        )
    model = function(settings.width_factor, input_shape, outputs)
    if _is_keras_3(model):
        raise UserError(f"--model={given} returned a Keras 3 model. {_USE_TF_KERAS}")
    if not isinstance(model, tf.keras.Model):
        raise TypeError(f"it returned a {type(model).__name__}, not a tf.keras.Model")
    model(tf.keras.Input(input_shape))  # builds a model that declares no input
    for layer in all_layers(model):
        # Under @tf.function a layer would go on reading the variables of its first trace.
        if plain := getattr(type(layer).call, "python_function", None):
            vars(layer)["call"] = plain.__get__(layer)
    return model


def _has_keras_3() -> bool:
    return int(getattr(sys.modules.get("keras"), "__version__", "0").partition(".")[0]) >= 3


def _is_keras_3(model: object) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    return "keras" in packages and _has_keras_3()


@contextlib.contextmanager
def precision(dtype: str) -> Iterator[None]:
    """Keras layers and models that are made in this scope compute in `dtype`."""
    before = tf.keras.backend.floatx()
    tf.keras.backend.set_floatx(dtype)
    try:
        yield
    finally:
        tf.keras.backend.set_floatx(before)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators on which Keras initializers draw."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    rng = streams.generator(seed, streams.Stream.INITIALIZATION, 1)
    tf.keras.utils.set_random_seed(int(rng.integers(2**31)))
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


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
