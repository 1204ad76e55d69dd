"""Calls a model on given tensors in place of its variables, and gathers what the call changes."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tff_wide.backend import tf
from tff_wide.models import adapters
from tff_wide.models.adapters import Layer, Model, Variable, common
from tff_wide.models.convolutions import Convolution
from tff_wide.models.layer_hooks import swapped
from tff_wide.models.layer_kinds import all_layers, batch_norms, regularizers


class Forward(NamedTuple):
    """The result of a call.

    Attributes:
        outputs: f(x, θ).
        statistics: BatchNorm's running statistics after it.
        penalty: The sum of the regularizers and of `add_loss`. None without any.
    """

    outputs: tf.Tensor
    statistics: tuple[tf.Tensor, ...]
    penalty: tf.Tensor | None


class StatelessModel:
    """A model whose calls leave it as it is.

    Args:
        model: A built model.
        theta: Its trainable variables. Each call gives their values.
        statistics: Those that training updates, which are given too. The rest keep today's values.
        convolutions: By layer, what stands in for its `convolution_op`.
    """

    def __init__(
        self,
        model: Model,
        theta: Sequence[Variable],
        statistics: Sequence[Variable],
        convolutions: Mapping[Layer, Convolution],
    ) -> None:
        self._model, self._statistics, self._convolutions = model, statistics, convolutions
        self._given = [id(variable) for variable in (*theta, *statistics)]
        self._regularizers = regularizers(model)
        self._layers = all_layers(model)
        # Frozen weights, and tensors such as a Normalization's mean, enter a graph as constants.
        parts = [*self._layers, *(layer.activity_regularizer for layer in self._layers)]
        parts += [function for function, _ in self._regularizers]
        self._tensors = [(part, named) for part in parts if (named := _tensors_of(part))]
        held = [tensor for _, named in self._tensors for tensor in named.values()]
        self._frozen = {id(c): c.numpy() for c in model.weights + held if id(c) not in self._given}

    def by_variable(self, tensors: Sequence[tf.Tensor]) -> dict[int, Any]:
        """Every weight's value by the variable's `id`, given those of θ and the statistics."""
        return self._frozen | dict(zip(self._given, tensors, strict=True))

    def __call__(
        self, tensors: Sequence[tf.Tensor], x: tf.Tensor, seed: tf.Tensor | None, penalize: bool
    ) -> Forward:
        """In training mode if there is a `seed`. The penalty is left out unless it is asked for."""
        values = {key: tf.convert_to_tensor(v) for key, v in self.by_variable(tensors).items()}
        training, losses = seed is not None, []
        # RandomCrop, for one, traces its draw in inference too.
        seeds = common.seeds(seed if training else (0, 0), tf.compat.v1.get_default_graph())
        with contextlib.ExitStack() as stack:
            for part, named in self._tensors:
                stack.enter_context(swapped(part, **{k: values[id(v)] for k, v in named.items()}))
            for layer in self._layers:
                stack.enter_context(swapped(layer, add_loss=lambda loss, **_: losses.append(loss)))
            for layer, convolution in self._convolutions.items():
                stack.enter_context(swapped(layer, convolution_op=convolution))
            changing = self._statistics if training else ()
            with adapters.of(self._model).holding(self._model, values, seeds, changing):
                outputs = self._model(x, training=training)
                penalty = self._penalty(losses, values) if penalize else None
        return Forward(outputs, tuple(values[id(v)] for v in self._statistics), penalty)

    def _penalty(self, losses: list[Any], values: dict[int, tf.Tensor]) -> tf.Tensor | None:
        """As Keras's own training step sums it."""
        terms = [loss() if callable(loss) else loss for loss in tf.nest.flatten(losses)]
        terms += [f(*(values[id(w)] for w in weights)) for f, weights in self._regularizers]
        sums = [tf.cast(tf.reduce_sum(t), self._model.dtype) for t in terms if t is not None]
        return tf.add_n(sums) if sums else None


def running_statistics(model: Model) -> tuple[Variable, ...]:
    """Returns the variables that a training pass updates."""
    return tuple(v for x in batch_norms(model) for v in (x.moving_mean, x.moving_variance))


def _tensors_of(part: object) -> dict[str, tf.Tensor]:
    tensors = {k: v for k, v in getattr(part, "__dict__", {}).items() if isinstance(v, tf.Tensor)}
    return {name: tensor for name, tensor in tensors.items() if not tf.is_symbolic_tensor(tensor)}
