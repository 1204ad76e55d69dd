"""Keras 2, which is `tf.keras`. It has no stateless call, so its layers are lent tensors."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from tff_wide import backend
from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.models.adapters.common import Call, Layer, Model, Regularizer, Variable
from tff_wide.models.layer_hooks import swapped


class Keras2:
    keras = tf.keras

    def layers(self, layer: Layer) -> list[Layer]:
        """Returns the layer and all that it holds, each before its inner ones."""
        return list(layer._flatten_layers())

    def calls(self, model: Model) -> list[Call]:
        """Returns the wiring of a functional model from its inputs on; of another layer, none."""
        by_depth = model._nodes_by_depth if getattr(model, "_is_graph_network", False) else {}
        nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
        return [Call(n.layer, (n.call_args, n.call_kwargs), n.outputs) for n in nodes]

    def weight(self, layer: Layer, name: str) -> Variable:
        """Returns the variable that Keras 2's layer of this kind has under `name`."""
        return getattr(layer, name)

    def regularizers(self, layer: Layer) -> list[Regularizer]:
        """Returns those of the layer itself, and not of its inner layers."""
        return [_regularizer(wrapped.args[0]) for wrapped in layer._callable_losses]

    @contextlib.contextmanager
    def building(self, dtype: str, seed: int) -> Iterator[None]:
        """The scope in which a user's function runs, with its initializers seeded."""
        tf.keras.utils.set_random_seed(seed)
        with precision(dtype), _float32_draws(), _plain_recurrence():
            yield

    def build(self, model: Model, input_shape: tuple[int, ...], dtype: str) -> Any:
        """Makes the weights that the model still lacks, and returns its symbolic outputs."""
        with _plain_recurrence():
            return model(tf.keras.Input(input_shape, dtype=dtype))

    @contextlib.contextmanager
    def holding(
        self,
        model: Model,
        values: dict[int, tf.Tensor],
        seeds: Iterator[tf.Tensor],
        statistics: Sequence[Variable],
    ) -> Iterator[None]:
        """The scope in which a call of the model reads and changes no state of its own.

        Args:
            model: A built model.
            values: By a variable's `id`, the tensor that is read in its place.
            seeds: One for each random draw.
            statistics: The variables that the call may update. Their new values go to `values`.
        """
        changing = {id(variable) for variable in statistics}
        with _plain_recurrence(), contextlib.ExitStack() as stack:
            for layer in self.layers(model):
                held = _in_place_of_variables(layer, values)
                if "_random_generator" in vars(layer):
                    held["_random_generator"] = _StatelessNoise(seeds)
                if isinstance(layer, tf.keras.layers.LayerNormalization):
                    # Fused, it has a channel for each example. oneDNN's kernel keeps that count
                    # between calls, so clients with unequal batches would corrupt its memory.
                    held["_fused"] = False
                if id(vars(layer).get("moving_mean")) in changing:
                    held |= _updates_into(values, layer)
                stack.enter_context(swapped(layer, **held))
            yield


KERAS_2 = Keras2()


def unrolled(rnn: Layer) -> contextlib.AbstractContextManager[None]:
    """Returns a scope in which a recurrent layer of either version runs with no loop or cuDNN."""
    return swapped(rnn, unroll=True, _could_use_gpu_kernel=False)


@contextlib.contextmanager
def precision(dtype: str) -> Iterator[None]:
    """The layers and models of `tf.keras` that are made in this scope compute in `dtype`."""
    before = tf.keras.backend.floatx()
    tf.keras.backend.set_floatx(dtype)
    try:
        yield
    finally:
        tf.keras.backend.set_floatx(before)


def _regularizer(loss: Any) -> Regularizer:
    """Keras binds a weight's regularizer to the variable. A user's own loss takes no argument."""
    if getattr(getattr(loss, "func", None), "__name__", "") != "_loss_for_variable":
        return Regularizer(loss, ())
    return Regularizer(inspect.getclosurevars(loss.func).nonlocals["regularizer"], loss.args)


def _in_place_of_variables(layer: Layer, values: dict[int, tf.Tensor]) -> dict[str, Any]:
    """The layer's attributes that are a variable or a list of them, with tensors for those."""
    held: dict[str, Any] = {}
    for name, item in vars(layer).items():
        if isinstance(item, tf.Variable) and id(item) in values:
            held[name] = values[id(item)]
        elif (
            isinstance(item, list)
            and not name.endswith("trainable_weights")  # Keras's own
            and any(id(part) in values for part in item)
        ):
            held[name] = [values.get(id(part), part) for part in item]
    return held


def _updates_into(values: dict[int, tf.Tensor], batch_norm: Layer) -> dict[str, Any]:
    """What stands in for a BatchNorm's methods that assign its statistics."""
    mean, variance = batch_norm.moving_mean, batch_norm.moving_variance

    def assign(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        values[id(mean if old is batch_norm.moving_mean else variance)] = new
        return new

    def average(old: tf.Tensor, batch: tf.Tensor, momentum: Any, _: Any) -> tf.Tensor:
        # `tf.cast` alone would round a Python float through float32.
        momentum = tf.cast(tf.convert_to_tensor(momentum, dtype_hint=tf.float64), tf.float64)
        return assign(old, old + (batch - old) * tf.cast(1 - momentum, old.dtype))

    return {"_assign_new_value": assign, "_assign_moving_average": average}


@contextlib.contextmanager
def _plain_recurrence() -> Iterator[None]:
    """On the CPU, spares each call of an LSTM or a GRU the trace of cuDNN's and its gradient."""
    with contextlib.ExitStack() as stack:
        for kind in ("lstm", "gru") if backend.device().startswith("CPU") else ():
            module = inspect.getmodule(getattr(tf.keras.layers, kind.upper()))
            plain = {f"{kind}_with_backend_selection": getattr(module, f"standard_{kind}")}
            stack.enter_context(swapped(module, **plain))
        yield


def _float32_draws() -> contextlib.AbstractContextManager[object]:
    """Lets RandomRotation and its kin be built in float64. They take their draws to be float32."""
    generator = vars(inspect.getmodule(tf.keras.backend.dropout))["RandomGenerator"]
    draw = generator.random_uniform

    def random_uniform(self: Any, *args: Any, **options: Any) -> tf.Tensor:
        return draw(self, *args, **({} if len(args) > 3 else {"dtype": "float32"}) | options)

    # An initializer names its dtype, so θ⁰ is not affected.
    return mock.patch.object(generator, "random_uniform", random_uniform)


class _StatelessNoise:
    """Stands in for a layer's random generator."""

    def __init__(self, seeds: Iterator[tf.Tensor]) -> None:
        self._seeds = seeds

    def make_seed_for_stateless_op(self) -> tf.Tensor:
        return next(self._seeds)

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
