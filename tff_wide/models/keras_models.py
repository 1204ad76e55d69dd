"""Builds a built-in or a user's Keras model at a width, and draws its θ⁰."""

import contextlib
import dataclasses
import functools
import inspect
import math
import random
from collections.abc import Callable, Iterator

import numpy as np

from tff_wide import reuse, streams, user_code
from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.models import adapters, families
from tff_wide.models.adapters import Model, common
from tff_wide.models.adapters.keras_2 import precision
from tff_wide.models.layer_kinds import all_layers, hidden_width, linear_maps
from tff_wide.settings import FAMILIES, ModelSettings

Shape = tuple[int, ...]
_ARGUMENTS = "(width_factor, input_shape, outputs)"
_BYTES_OF_LAYERS = 2**20
_ALL_DRAWN = ("fnn", "cnn", "linear")  # `_initialize` leaves nothing of an earlier run in these
_ONE_VERSION = (
    "The model, its Input and every layer must all be of Keras 3, which is `import keras` here, or "
    "all of Keras 2, which is `tf.keras`."
)


def build_model(settings: ModelSettings, input_shape: Shape, outputs: int) -> Model:
    """Returns the Keras model that `settings` name, holding θ⁰."""
    make = functools.partial(construct, settings, input_shape, outputs)
    if settings.model in _ALL_DRAWN:
        key = dataclasses.replace(settings.part(ModelSettings), seed=0), input_shape, outputs
        model = reuse.kept(key, make, lambda model: 8 * model.count_params() + _BYTES_OF_LAYERS)
    else:
        model = make()
    if settings.initialization:
        _initialize(model, settings, hidden_width(model, count_outputs(model, input_shape)))
    return model


def sketch_model(settings: ModelSettings, input_shape: Shape, outputs: int) -> Model:
    """Returns the model with no memory behind its large weights, to be sized and never run."""
    with common.unallocated_variables():
        return construct(settings, input_shape, outputs)


def construct(settings: ModelSettings, input_shape: Shape, outputs: int) -> Model:
    """Returns the model with the weights of its own initializers, whatever `--init` says."""
    try:
        if settings.model not in FAMILIES:
            return _users_model(settings, input_shape, outputs)
        with precision(settings.dtype):
            return families.build_family(settings, input_shape, outputs)
    except UserError:
        raise
    except Exception as error:
        hints = [_layout_hint(input_shape)] if isinstance(error, ValueError) else []
        hints += [_ONE_VERSION] if len(adapters.imported()) > 1 else []
        cause = "\n".join(filter(None, [user_code.in_words(error), *hints]))
        raise UserError(
            f"--model={settings.model} could not be built at --width_factor="
            f"{settings.width_factor} for examples of shape {input_shape}: {cause}"
        ) from error


def count_outputs(model: Model, input_shape: Shape) -> int:
    """The length of the last axis of the model's output."""
    outputs = getattr(model, "outputs", None)
    if not outputs or outputs[0].shape[-1] is None:
        outputs = tf.nest.flatten(adapters.of(model).build(model, input_shape, model.dtype))
    return 1 if len(outputs[0].shape) == 1 else outputs[0].shape[-1]


def _initialize(model: Model, settings: ModelSettings, width: int) -> None:
    """Draws the layers' kernels and biases as `--init` says, for a network whose n is `width`."""
    rng = streams.generator(settings.seed, streams.Stream.INITIALIZATION)
    for part in (part for layer in all_layers(model) for part in linear_maps(layer)):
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


def _users_model(settings: ModelSettings, input_shape: Shape, outputs: int) -> Model:
    function, versions = _function(settings), adapters.imported()
    with _building(settings):
        model = function(settings.width_factor, input_shape, outputs, **settings.model_arguments)
        if adapters.imported() == versions:
            return _built(model, settings, input_shape)
    return _users_model(settings, input_shape, outputs)  # it imported a Keras that was not set up


def _function(settings: ModelSettings) -> Callable[..., Model]:
    """Loads the function of `--model`, and refuses one that does not take what it will be given."""
    function = user_code.load_function(settings.model, "model")
    if _is_model(function):
        raise UserError(
            f"--model is a built model. Give a function {_ARGUMENTS} that builds one, so that it "
            "can be made at each width and seed."
        )
    signature = inspect.signature(function)
    try:
        signature.bind(1, (), 1, **settings.model_arguments)
    except TypeError as error:
        raise UserError(
            f"--model={settings.model} must take the three arguments {_ARGUMENTS}, and then those "
            f"of --model_args, but it takes {signature}: {error}.",
            "model_arguments",
        ) from None
    return function


def _built(model: Model, settings: ModelSettings, input_shape: Shape) -> Model:
    """Makes the weights of what a user's function returned, unless it cannot serve as a model."""
    if not _is_model(model):
        raise TypeError(f"it returned a {type(model).__name__}, not a Keras model")
    adapter, inputs = adapters.of(model), tf.nest.flatten(getattr(model, "inputs", None))
    parameters = inspect.signature(model.call).parameters.values()
    required = {p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL}
    if len(inputs) > 1 or len(required - {"training", "mask"}) > 1:
        raise UserError(
            f"--model={settings.model} has several inputs, and a model gets one, of shape "
            f"{input_shape} for each example. Give it one Input, and slice that: x[:, :3]."
        )
    others = tuple(a.keras.layers.Layer for a in adapters.imported() if a is not adapter)
    for layer in all_layers(model):
        held = [v if isinstance(v, list | tuple) else [v] for v in vars(layer).values()]
        if any(isinstance(item, others) for items in held for item in items):
            raise TypeError("it mixes the versions of Keras")
    adapter.build(model, input_shape, settings.dtype)
    given = tf.nest.flatten([call.arguments for call in adapter.calls(model)])
    if {id(v) for v in given if hasattr(type(v), "handle")} - set(map(id, model.weights)):
        raise TypeError("an operation in it reads a variable that none of its layers holds")
    for layer in all_layers(model):
        # Under @tf.function a layer would go on reading the variables of its first trace.
        if plain := getattr(type(layer).call, "python_function", None):
            layer.__dict__["call"] = plain.__get__(layer)
    return model


@contextlib.contextmanager
def _building(settings: ModelSettings) -> Iterator[None]:
    """Sets the precision, and seeds the global generators on which initializers draw."""
    seed = int(streams.generator(settings.seed, streams.Stream.INITIALIZATION, 1).integers(2**31))
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for adapter in adapters.imported():
            stack.enter_context(adapter.building(settings.dtype, seed))
        yield


def _is_model(thing: object) -> bool:
    return any(isinstance(thing, adapter.keras.Model) for adapter in adapters.imported())


def _layout_hint(shape: Shape) -> str:
    """Names the flags that give the same examples another shape."""
    if len(shape) == 1:
        return f"If it takes steps × features, add --input_shape={shape[0]},1 --sequences."
    if len(shape) == 2:
        return "If it takes images, leave out --sequences."
    return "If it takes steps × features, add --sequences." if shape[2:] == (1,) else ""
