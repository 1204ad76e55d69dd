"""Calls a user's function for its model, and says why where that fails."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from tff_wide import streams
from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.fields import InMemory
from tff_wide.models import adapters
from tff_wide.models.adapters import Model
from tff_wide.models.layer_kinds import all_layers
from tff_wide.settings import ModelSettings
from tff_wide.user_code import load_function

Shape = tuple[int, ...]
_ARGUMENTS = "(width_factor, input_shape, outputs)"
_MIXED = (
    "mixes Keras 3, which is `import keras` here, with Keras 2, which is `tf.keras`. Take the "
    "model, its Input and every layer from one of them."
)


def users_model(settings: ModelSettings, input_shape: Shape, outputs: int) -> Model:
    """What the function of `--model` gives, built for examples of this shape.

    Raises:
        UserError: Where the cause is known. Any other error is the function's own.
    """
    make = functools.partial(_make, _function(settings), settings, outputs)
    try:
        return make(input_shape)
    except UserError:
        raise
    except Exception as error:
        if _uses_both_versions(lambda: make(input_shape)):
            raise UserError(f"--model={settings.model} {_MIXED}") from error
        for shape, flags in _other_layouts(input_shape) if isinstance(error, ValueError) else ():
            if _succeeds(functools.partial(make, shape)):
                raise UserError(
                    f"--model={settings.model} does not take examples of shape {input_shape}, but "
                    f"it does take {shape}. To give it those, {flags}."
                ) from error
        raise


def _function(settings: ModelSettings) -> Callable[..., Any]:
    given = settings.model
    function: Any = given.value if isinstance(given, InMemory) else load_function(given, "model")
    if _is_model(function):
        raise UserError(
            f"--model is a built model. Give a function {_ARGUMENTS} that builds one, so that it "
            "can be made at each width and seed."
        )
    try:
        inspect.signature(function).bind(1, (), 1)
    except TypeError:
        raise UserError(
            f"--model={given} must take the three arguments {_ARGUMENTS}, but it takes "
            f"{inspect.signature(function)}."
        ) from None
    return function


def _make(
    function: Callable[..., Any], settings: ModelSettings, outputs: int, input_shape: Shape
) -> Model:
    versions = adapters.imported()
    with _building(settings):
        model = function(settings.width_factor, input_shape, outputs)
        if adapters.imported() == versions:
            return _built(model, settings, input_shape)
    return _make(
        function, settings, outputs, input_shape
    )  # it imported a Keras that was not set up


def _built(model: Model, settings: ModelSettings, input_shape: Shape) -> Model:
    if not _is_model(model):
        raise TypeError(f"it returned a {type(model).__name__}, not a Keras model")
    adapter, inputs = adapters.of(model), tf.nest.flatten(getattr(model, "inputs", None))
    if len(inputs) > 1 or len(set(_required(model.call)) - {"training", "mask"}) > 1:
        raise UserError(
            f"--model={settings.model} has several inputs, and a model gets one, of shape "
            f"{input_shape} for each example. Give it one Input, and slice that: x[:, :3]."
        )
    others = tuple(a.keras.layers.Layer for a in adapters.imported() if a is not adapter)
    for layer in all_layers(model):
        held = [v if isinstance(v, list | tuple) else [v] for v in vars(layer).values()]
        if any(isinstance(item, others) for items in held for item in items):
            raise UserError(f"--model={settings.model} {_MIXED}")
    adapter.build(model, input_shape, settings.dtype)
    given = tf.nest.flatten([(call.args, call.kwargs) for call in adapter.calls(model)])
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
    rng = streams.generator(settings.seed, streams.Stream.INITIALIZATION, 1)
    seed = int(rng.integers(2**31))
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for adapter in adapters.imported():
            stack.enter_context(adapter.building(settings.dtype, seed))
        yield


def _is_model(thing: object) -> bool:
    return any(isinstance(thing, adapter.keras.Model) for adapter in adapters.imported())


def _required(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [
        p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]


def _succeeds(make: Callable[[], Model]) -> bool:
    with contextlib.suppress(Exception):
        make()
        return True
    return False


def _uses_both_versions(make: Callable[[], Model]) -> bool:
    """Whether layers of both are made before the failure, whose own words seldom say so."""
    kinds = [adapter.keras.layers.Layer for adapter in adapters.imported()]
    if len(kinds) == 1:
        return False
    with contextlib.ExitStack() as stack:
        spies = [
            stack.enter_context(
                mock.patch.object(kind, "__init__", autospec=True, side_effect=kind.__init__)
            )
            for kind in kinds
        ]
        _succeeds(make)
    return all(spy.called for spy in spies)


def _other_layouts(shape: Shape) -> list[tuple[Shape, str]]:
    """The shapes that flags can give the same examples, each with those flags."""
    if len(shape) == 3 and shape[2] == 1:
        return [(shape[:2], "add --sequences")]
    if len(shape) == 2:
        return [((*shape, 1), "leave out --sequences")]
    if len(shape) == 1:
        return [((*shape, 1), f"add --input_shape={shape[0]},1 --sequences")]
    return []
