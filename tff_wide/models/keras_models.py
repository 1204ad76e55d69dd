"""Builds a built-in or a user's Keras model at a width, and draws its θ⁰."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tff_wide import reuse, streams
from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.models import adapters, families
from tff_wide.models.adapters import Model
from tff_wide.models.adapters.keras_2 import precision
from tff_wide.models.layer_kinds import LinearMap, all_layers, hidden_width, linear_maps
from tff_wide.models.model_function import users_model
from tff_wide.settings import FAMILIES, ModelSettings
from tff_wide.user_code import in_words

# isort: split
from tensorflow.python.ops import resource_variable_ops

_LARGE_VARIABLE = 2**20
_BYTES_OF_LAYERS = 2**20
_ALL_DRAWN = ("fnn", "cnn", "linear")  # `initialize` leaves nothing of an earlier run in these


def build_model(
    settings: ModelSettings, input_shape: tuple[int, ...], outputs: int, width: int | None = None
) -> Model:
    """The Keras model that `settings` name, holding θ⁰.

    Args:
        settings: The model, its width factor, its initialization and the seed.
        input_shape: The shape of one example.
        outputs: The number of classes or targets.
        width: The n of a stored run. Default: read off the layers.
    """
    model = (
        reuse.kept(
            (settings.family, settings.dtype, input_shape, outputs),
            lambda: construct(settings, input_shape, outputs),
            lambda model: 8 * model.count_params() + _BYTES_OF_LAYERS,
        )
        if settings.model in _ALL_DRAWN
        else construct(settings, input_shape, outputs)
    )
    if settings.initialization:
        maps = [part for layer in all_layers(model) for part in linear_maps(layer)]
        initialize(maps, settings, width or hidden_width(model, count_outputs(model, input_shape)))
    return model


def sketch_model(settings: ModelSettings, input_shape: tuple[int, ...], outputs: int) -> Model:
    """The same model with no memory behind its large weights, to be sized and never run."""
    with _unallocated_variables():
        return construct(settings, input_shape, outputs)


def construct(settings: ModelSettings, input_shape: tuple[int, ...], outputs: int) -> Model:
    """The same model with the weights of its own initializers, whatever `--init` says."""
    try:
        if settings.model not in FAMILIES:
            return users_model(settings, input_shape, outputs)
        with precision(settings.dtype):
            return families.build_family(settings, input_shape, outputs)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"--model={settings.model} could not be built at --width_factor="
            f"{settings.width_factor} for examples of shape {input_shape}: "
            f"{in_words(error)}"
        ) from error


def count_outputs(model: Model, input_shape: tuple[int, ...]) -> int:
    """The length of the last axis of the model's output."""
    outputs = getattr(model, "outputs", None)
    if not outputs or outputs[0].shape[-1] is None:
        outputs = tf.nest.flatten(adapters.of(model).build(model, input_shape, model.dtype))
    return 1 if len(outputs[0].shape) == 1 else outputs[0].shape[-1]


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
