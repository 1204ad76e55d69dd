"""A Keras model as a pure function of its weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tff_wide.backend import tf
from tff_wide.models import convolutions, output_head
from tff_wide.models.adapters import Layer, Model, Variable
from tff_wide.models.keras_models import count_outputs
from tff_wide.models.layer_hooks import Trace, observed, trace
from tff_wide.models.layer_kinds import all_layers, batch_norms, hidden_width, kind_of
from tff_wide.models.output_head import Head
from tff_wide.models.size_counts import ModelSize, count_parameters, model_size
from tff_wide.models.stateless import Forward, StatelessModel, running_statistics

Tensors = tuple[tf.Tensor, ...]
SEED_SPEC = tf.TensorSpec([2], tf.int64)


class Weights(NamedTuple):
    """The parameters θ, and BatchNorm's running statistics."""

    trainable: Tensors
    statistics: Tensors


class Network:
    """Calls a Keras model with given weights, and leaves the model's own untouched.

    Args:
        model: A built model of either version of Keras.
        input_shape: The shape of one example.
        logits: Whether to give the logits before a final softmax or sigmoid, and two for one unit.
        width: The paper's n. Default: read off the layers.
        fast_convolutions: Whether wide convolutions may take fewer products.

    Attributes:
        model: The Keras model, as its function built it.
        outputs: The columns that `predict` and `train` give.
        width: The paper's n.
        parameters: The length of θ.
        head: How the model's outputs stand to its logits. None if they are used as they are.
        fast_convolutions: Whether some convolution does take fewer products.
    """

    def __init__(
        self,
        model: Model,
        input_shape: Sequence[int],
        *,
        logits: bool = False,
        width: int | None = None,
        fast_convolutions: bool = True,
    ) -> None:
        self.model, self.input_shape, self.dtype = model, tuple(input_shape), model.dtype
        units = count_outputs(model, self.input_shape)
        self.outputs = 2 if logits and units == 1 else units
        self.layers = all_layers(model)
        self.width = width or hidden_width(model, units)
        self.variables = Weights(tuple(model.trainable_weights), running_statistics(model))
        self.parameters = count_parameters(model)
        self.spec = tf.nest.map_structure(lambda v: tf.TensorSpec(v.shape, v.dtype), self.variables)
        self.input_spec = tf.TensorSpec([None, *input_shape], self.dtype)
        faster = convolutions.faster(self.layers) if fast_convolutions else {}
        self.fast_convolutions = bool(faster)
        self._stateless = StatelessModel(model, *self.variables, faster)
        self.head = output_head.find_head(*self.probe()) if logits else None
        if self.head is Head.ACTIVATION:
            _ = self._training_pass  # refuses a layer that acts on the probabilities in training

    @functools.cached_property
    def size(self) -> ModelSize:
        """Parameters, activations and arithmetic, with every convolution counted as plain."""
        return model_size(self.model, self.input_shape)

    @functools.cached_property
    def _training_pass(self) -> Trace:
        return trace(self.train, self.layers, self.spec, self.input_spec, SEED_SPEC)

    @property
    def modal_layers(self) -> list[Layer]:
        """The layers that act differently in training: BatchNorm, and those that use the seed."""
        function, makers = self._training_pass
        seed = function.inputs[len(tf.nest.flatten(self.spec)) + 1]
        drawing = {makers.get(operation) for operation in seed.consumers()}
        noisy = [x for x in self.layers if x in drawing and getattr(x, "stddev", None) != 0]
        return batch_norms(self.model) + noisy

    @property
    def penalized(self) -> bool:
        """Whether the model adds to the loss in training, by a regularizer or `add_loss`."""
        return self._training_pass.function.structured_outputs.penalty is not None

    @property
    def trainable_arrays(self) -> list[int]:
        """Which arrays of `to_keras` are θ."""
        theta = {id(variable) for variable in self.variables.trainable}
        return [i for i, variable in enumerate(self.model.weights) if id(variable) in theta]

    def initial_weights(self) -> Weights:
        """The weights that the Keras model holds."""
        return tf.nest.map_structure(tf.convert_to_tensor, self.variables)

    def index(self, variable: Variable) -> int:
        """The position of a trainable variable in `Weights.trainable`."""
        return [id(v) for v in self.variables.trainable].index(id(variable))

    @functools.cached_property
    def plain_layers(self) -> list[Layer]:
        """Trainable Dense and Conv2D layers that run once, on a batch, and share no weight.

        The gradient of such a layer is a product of its input and its output's gradient.
        """
        ranks = {"Dense": 2, "Conv2D": 4}
        candidates = [
            layer
            for layer in self.layers
            if kind_of(layer) in ranks
            and layer.built
            and len(layer.trainable_weights) == len(layer.weights)
            and getattr(layer, "groups", 1) == 1
            and getattr(layer, "data_format", "channels_last") == "channels_last"
        ]
        plain: list[Layer] = []

        def forward(weights: Weights, x: tf.Tensor) -> None:
            graph, batched = tf.compat.v1.get_default_graph(), set()

            def note(layer: Layer, inputs: Any, call: Callable[[], Any]) -> Any:
                has_rank = inputs.shape.rank == ranks[type(layer).__name__]
                if has_rank and inputs.shape[0] == x.shape[0] and inputs.graph is graph:
                    batched.add(layer)
                return call()

            with observed(candidates, note):
                self.predict(weights, x)
            for layer in filter(batched.__contains__, candidates):
                tensors = [weights.trainable[self.index(v)] for v in layer.trainable_weights]
                if all(len(tensor.consumers()) == 1 for tensor in tensors):
                    plain.append(layer)

        spec = tf.TensorSpec([7, *self.input_shape], self.dtype)
        trace(forward, [], self.spec, spec)
        return plain

    def to_keras(self, weights: Weights) -> list[np.ndarray]:
        """The arrays in the order of the model's `get_weights()`."""
        values = self._stateless.by_variable(tf.nest.flatten(weights))
        return [np.asarray(values[id(variable)]) for variable in self.model.weights]

    def from_keras(self, arrays: Sequence[np.ndarray]) -> Weights:
        """The inverse of `to_keras`."""
        values = {id(v): array for v, array in zip(self.model.weights, arrays, strict=True)}
        return tf.nest.map_structure(lambda v: tf.constant(values[id(v)], v.dtype), self.variables)

    def predict(self, weights: Weights, x: tf.Tensor) -> tf.Tensor:
        """f(x, θ) in inference mode, of shape [examples, outputs]."""
        if self.head is Head.ACTIVATION and tf.executing_eagerly():
            return _in_graph(self.predict, weights, tf.cast(x, self.dtype))
        return self._finish(self._call(weights, x).outputs)

    def train(self, weights: Weights, x: tf.Tensor, seed: tf.Tensor | None) -> Forward:
        """A step's forward pass. `seed` is two int64s, for dropout; None means inference mode."""
        if self.head is Head.ACTIVATION and tf.executing_eagerly():
            return _in_graph(self.train, weights, tf.cast(x, self.dtype), seed)
        forward = self._call(weights, x, seed, penalize=True)
        return forward._replace(outputs=self._finish(forward.outputs))

    def _call(
        self, weights: Weights, x: tf.Tensor, seed: tf.Tensor | None = None, penalize: bool = False
    ) -> Forward:
        """A lone output leaves its dict or list, and a number for each example is a column."""
        forward = self._stateless(tf.nest.flatten(weights), x, seed, penalize)
        outputs = tf.nest.flatten(forward.outputs)
        if len(outputs) == 1:
            outputs = tf.reshape(outputs[0], [-1, 1]) if outputs[0].shape.rank == 1 else outputs[0]
        return forward._replace(outputs=outputs)

    def _finish(self, outputs: tf.Tensor) -> tf.Tensor:
        return output_head.logits(self.head, outputs) if self.head else outputs

    def probe(self) -> tuple[Callable[..., tf.Tensor], Tensors, tf.Tensor]:
        """The model's own outputs, traced as a function of θ and inputs; θ⁰; and a few inputs."""
        weights = self.initial_weights()

        def call(theta: Tensors, x: tf.Tensor) -> tf.Tensor:
            return self._call(weights._replace(trainable=theta), x).outputs

        function = trace(call, [], self.spec.trainable, self.input_spec).function
        # Zeros and ones suit numbers and token ids alike.
        x = np.random.default_rng(0).integers(2, size=(4, *self.input_shape))
        return function, weights.trainable, tf.constant(x, self.dtype)


def _in_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """Only a graph shows what went into the last activation."""
    return trace(function, [], *arguments).function(*arguments)
