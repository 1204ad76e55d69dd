"""A Keras model as a pure function of its weights.

Keras 2.14 has no stateless call, so tensors stand in for each layer's variables during a call.
"""

import contextlib
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.models.building import all_layers, count_outputs, hidden_width

Tensors = tuple[tf.Tensor, ...]
Observer = Callable[[tf.keras.layers.Layer, Any, Callable[[], Any]], Any]


class Weights(NamedTuple):
    """The parameters θ, and BatchNorm's running statistics."""

    trainable: Tensors
    statistics: Tensors


class Network:
    """Calls a Keras model with given weights, and leaves the model's own untouched.

    Attributes:
        model: The Keras model.
        width: The paper's n.
        parameters: The length of θ.
    """

    def __init__(self, model: tf.keras.Model, input_shape: Sequence[int]) -> None:
        self.model, self.input_shape, self.dtype = model, tuple(input_shape), model.dtype
        self.outputs = count_outputs(model, self.input_shape)
        self.layers = all_layers(model)
        self.width = hidden_width(model, self.outputs)
        self.variables = Weights(
            tuple(model.trainable_variables),
            tuple(
                statistic
                for layer in self._batch_norms
                for statistic in (layer.moving_mean, layer.moving_variance)
            ),
        )
        self.parameters = sum(math.prod(v.shape) for v in self.variables.trainable)
        self.spec = tf.nest.map_structure(lambda v: tf.TensorSpec(v.shape, v.dtype), self.variables)
        self.input_spec = tf.TensorSpec([None, *input_shape], self.dtype)
        # Frozen weights, and tensors such as a Normalization's mean, enter a graph as constants.
        changing = {id(variable) for variable in tf.nest.flatten(self.variables)}
        held = [a for layer in self.layers for a in vars(layer).values()]
        constants = [
            *model.weights,
            *(a for a in held if isinstance(a, tf.__internal__.EagerTensor)),
        ]
        self._frozen = {id(c): c.numpy() for c in constants if id(c) not in changing}
        self._weight_lists = {layer: _weight_lists(layer) for layer in self.layers}

    @property
    def _batch_norms(self) -> list[tf.keras.layers.Layer]:
        kind = tf.keras.layers.BatchNormalization
        return [layer for layer in self.layers if isinstance(layer, kind) and layer.trainable]

    @property
    def modal_layers(self) -> list[tf.keras.layers.Layer]:
        """The layers that act differently in training: BatchNorm, dropout and noise."""
        noisy = [
            layer
            for layer in self.layers
            for name in ("rate", "stddev", "dropout", "recurrent_dropout")
            if isinstance(amount := getattr(layer, name, None), float) and amount
        ]
        return self._batch_norms + noisy

    def initial_weights(self) -> Weights:
        """The weights that the Keras model holds."""
        return tf.nest.map_structure(tf.convert_to_tensor, self.variables)

    def index(self, variable: tf.Variable) -> int:
        """The position of a trainable variable in `Weights.trainable`."""
        return [id(v) for v in self.variables.trainable].index(id(variable))

    @functools.cached_property
    def plain_layers(self) -> list[tf.keras.layers.Layer]:
        """Trainable Dense and Conv2D layers that run once, on a batch, and share no weight.

        The gradient of such a layer is a product of its input and its output's gradient.
        """
        ranks = {tf.keras.layers.Dense: 2, tf.keras.layers.Conv2D: 4}
        candidates = [
            layer
            for layer in self.layers
            if type(layer) in ranks
            and layer.trainable_weights
            and getattr(layer, "groups", 1) == 1
            and getattr(layer, "data_format", "channels_last") == "channels_last"
        ]
        plain: list[tf.keras.layers.Layer] = []

        def trace(weights: Weights, x: tf.Tensor) -> None:
            graph, batched = tf.compat.v1.get_default_graph(), set()

            def note(layer: tf.keras.layers.Layer, inputs: Any, call: Callable[[], Any]) -> Any:
                fits = inputs.shape.rank == ranks[type(layer)] and inputs.shape[0] == x.shape[0]
                if fits and inputs.graph is graph:
                    batched.add(layer)
                return call()

            with observed(candidates, note):
                self.predict(weights, x)
            for layer in filter(batched.__contains__, candidates):
                tensors = [weights.trainable[self.index(v)] for v in layer.trainable_weights]
                if all(len(tensor.consumers()) == 1 for tensor in tensors):
                    plain.append(layer)

        spec = tf.TensorSpec([7, *self.input_shape], self.dtype)
        tf.function(trace, autograph=False).get_concrete_function(self.spec, spec)
        return plain

    def digest(self) -> str:
        """A SHA-256 of the layers' kinds, simple options and weight shapes."""

        def outline(layer: tf.keras.layers.Layer) -> object:
            options = {}
            with contextlib.suppress(NotImplementedError):
                options = {k: v for k, v in layer.get_config().items() if np.isscalar(v)}
            shapes = [tuple(weight.shape) for weight in layer.weights]
            return type(layer).__name__, options | {"name": None}, shapes

        layers = [layer for layer in self.layers if not isinstance(layer, tf.keras.Model)]
        return hashlib.sha256(repr(list(map(outline, layers))).encode()).hexdigest()

    def to_keras(self, weights: Weights) -> list[np.ndarray]:
        """The arrays in the order of the model's `get_weights()`."""
        values = self._by_variable(weights)
        return [np.asarray(values[id(variable)]) for variable in self.model.weights]

    def from_keras(self, arrays: Sequence[np.ndarray]) -> Weights:
        """The inverse of `to_keras`."""
        values = {id(v): array for v, array in zip(self.model.weights, arrays, strict=True)}
        return tf.nest.map_structure(lambda v: tf.constant(values[id(v)], v.dtype), self.variables)

    def predict(self, weights: Weights, x: tf.Tensor) -> tf.Tensor:
        """f(x, θ) in inference mode, of shape [examples, outputs]."""
        with self._holding(weights):
            return self.model(x, training=False)

    def train(self, weights: Weights, x: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        """f(x, θ) in training mode, and the new statistics. `seed` is two int64s, for dropout."""
        statistics = list(weights.statistics)

        def assign(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            index = next(i for i, tensor in enumerate(weights.statistics) if tensor is old)
            statistics[index] = new
            return new

        def average(old: tf.Tensor, batch: tf.Tensor, momentum: float, _: Any) -> tf.Tensor:
            return assign(old, old + (batch - old) * tf.cast(1 - _float64(momentum), old.dtype))

        noise = _StatelessNoise(seed)
        with self._holding(weights), contextlib.ExitStack() as stack:
            for layer in self._batch_norms:
                stack.enter_context(
                    swapped(layer, _assign_new_value=assign, _assign_moving_average=average)
                )
            for layer in self.layers:
                if "_random_generator" in vars(layer):
                    stack.enter_context(swapped(layer, _random_generator=noise))
            outputs = self.model(x, training=True)
        return outputs, tuple(statistics)

    def _by_variable(self, weights: Weights) -> dict[int, Any]:
        pairs = zip(tf.nest.flatten(self.variables), tf.nest.flatten(weights), strict=True)
        return self._frozen | {id(variable): value for variable, value in pairs}

    @contextlib.contextmanager
    def _holding(self, weights: Weights) -> Iterator[None]:
        values = self._by_variable(weights)

        def replace(item: Any) -> Any:
            return tf.convert_to_tensor(values[id(item)]) if id(item) in values else item

        with contextlib.ExitStack() as stack:
            for layer in self.layers:
                held = {}
                for name, value in vars(layer).items():
                    if id(value) in values:
                        held[name] = replace(value)
                    elif name in self._weight_lists[layer]:
                        held[name] = [replace(item) for item in value]
                stack.enter_context(swapped(layer, **held))
            yield


@contextlib.contextmanager
def observed(layers: Sequence[tf.keras.layers.Layer], observer: Observer) -> Iterator[None]:
    """Has `observer(layer, inputs, call)` answer each call of the layers; `call()` runs it."""

    def tap(layer: tf.keras.layers.Layer) -> Callable[..., Any]:
        call = layer.call

        @tf.autograph.experimental.do_not_convert
        def tapped(*args: Any, **kwargs: Any) -> Any:
            return observer(layer, args[0], lambda: call(*args, **kwargs))

        return tapped

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(swapped(layer, call=tap(layer)))
        yield


@contextlib.contextmanager
def swapped(layer: tf.keras.layers.Layer, **attributes: Any) -> Iterator[None]:
    """Replaces attributes for a while, out of sight of Keras's tracking."""
    namespace = vars(layer)
    before = {name: namespace[name] for name in attributes if name in namespace}
    namespace.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del namespace[name]
        namespace.update(before)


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


class _StatelessNoise:
    """Stands in for a Keras layer's random generator; each draw gets its own seed."""

    def __init__(self, seed: tf.Tensor) -> None:
        self._seeds = (tf.random.fold_in(seed, draw) for draw in itertools.count())

    def dropout(self, inputs: tf.Tensor, rate: float, noise_shape: Any = None) -> tf.Tensor:
        seed = next(self._seeds)
        return tf.nn.experimental.stateless_dropout(inputs, rate, seed, "philox", noise_shape)

    def random_normal(
        self, shape: Any, mean: float = 0.0, stddev: float = 1.0, dtype: Any = "float32"
    ) -> tf.Tensor:
        return tf.random.stateless_normal(shape, next(self._seeds), mean, stddev, dtype)

    def random_uniform(
        self, shape: Any, minval: float = 0, maxval: float | None = None, dtype: Any = "float32"
    ) -> tf.Tensor:
        return tf.random.stateless_uniform(shape, next(self._seeds), minval, maxval, dtype)

    def __getattr__(self, name: str) -> Any:
        raise UserError(f"it draws random numbers through {name}, which cannot be seeded")
