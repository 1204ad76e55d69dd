"""Keras 2 has no stateless call, so tensors stand in for each layer's variables during a call."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tff_wide.backend import tf
from tff_wide.models import random_layers
from tff_wide.models.convolutions import Convolution
from tff_wide.models.layer_hooks import swapped
from tff_wide.models.layer_kinds import all_layers


class StandIns:
    """What a model's layers hold during a call, in place of their variables and generators.

    Args:
        model: A built model.
        variables: Those whose values each call gives. The others keep today's values.
        convolutions: By layer, what stands in for its `convolution_op`.
    """

    def __init__(
        self,
        model: tf.keras.Model,
        variables: Sequence[tf.Variable],
        convolutions: Mapping[tf.keras.layers.Layer, Convolution],
    ) -> None:
        self._variables, self._convolutions = variables, convolutions
        self._weight_lists = {layer: _weight_lists(layer) for layer in all_layers(model)}
        # Frozen weights, and tensors such as a Normalization's mean, enter a graph as constants.
        changing = {id(variable) for variable in variables}
        held = [a for layer in all_layers(model) for a in vars(layer).values()]
        tensors = [a for a in held if isinstance(a, tf.__internal__.EagerTensor)]
        self._frozen = {id(c): c.numpy() for c in model.weights + tensors if id(c) not in changing}

    def by_variable(self, tensors: Sequence[tf.Tensor]) -> dict[int, Any]:
        """Every weight's value by the variable's `id`, given a tensor for each of `variables`."""
        pairs = zip(self._variables, tensors, strict=True)
        return self._frozen | {id(variable): value for variable, value in pairs}

    @contextlib.contextmanager
    def holding(self, tensors: Sequence[tf.Tensor], seed: Any) -> Iterator[None]:
        """The layers hold these tensors, and draw their random numbers from `seed`."""
        values, generator = self.by_variable(tensors), random_layers.StatelessNoise(seed)

        def replace(item: Any) -> Any:
            return tf.convert_to_tensor(values[id(item)]) if id(item) in values else item

        with contextlib.ExitStack() as stack:
            for layer, lists in self._weight_lists.items():
                held = {name: replace(a) for name, a in vars(layer).items() if id(a) in values}
                held |= {name: list(map(replace, vars(layer)[name])) for name in lists}
                if random_layers.has_generator(layer):
                    held["_random_generator"] = generator
                if isinstance(layer, tf.keras.layers.LayerNormalization):
                    # Fused, it has a channel for each example. oneDNN's kernel keeps that count
                    # between calls, so clients with unequal batches would corrupt its memory.
                    held["_fused"] = False
                if layer in self._convolutions:
                    held["convolution_op"] = self._convolutions[layer]
                stack.enter_context(swapped(layer, **held))
            yield


@contextlib.contextmanager
def new_statistics(
    batch_norms: Sequence[tf.keras.layers.Layer], statistics: Sequence[tf.Tensor]
) -> Iterator[list[tf.Tensor]]:
    """A copy of the `statistics` that the layers hold, into which their updates go."""
    updated = list(statistics)

    def assign(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        updated[next(i for i, tensor in enumerate(statistics) if tensor is old)] = new
        return new

    def average(old: tf.Tensor, batch: tf.Tensor, momentum: float, _: Any) -> tf.Tensor:
        return assign(old, old + (batch - old) * tf.cast(1 - _float64(momentum), old.dtype))

    with contextlib.ExitStack() as stack:
        for layer in batch_norms:
            stack.enter_context(
                swapped(layer, _assign_new_value=assign, _assign_moving_average=average)
            )
        yield updated


def _weight_lists(layer: tf.keras.layers.Layer) -> list[str]:
    """The attributes in which a custom layer keeps a list of variables."""
    return [
        name
        for name, value in vars(layer).items()
        if isinstance(value, list)
        and not name.endswith("trainable_weights")  # Keras's own
        and any(isinstance(item, tf.Variable) for item in value)
    ]


def _float64(value: Any) -> tf.Tensor:
    """`tf.cast` alone would round a Python float through float32."""
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)
