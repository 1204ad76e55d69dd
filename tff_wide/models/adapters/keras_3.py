"""Keras 3, which is `import keras` on the portable stack. Its variables read from a scope."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.models.adapters.common import Call, Layer, Model, Regularizer, Variable
from tff_wide.user_code import USE_TENSORFLOW

_SEED = "seed_generator_state"


class Keras3:
    keras = keras

    def layers(self, layer: Layer) -> list[Layer]:
        """Keras's own recursion turns nested layers round."""
        inner = layer._flatten_layers(include_self=False, recursive=False)
        return list(dict.fromkeys([layer, *(x for part in inner for x in self.layers(part))]))

    def calls(self, model: Model) -> list[Call]:
        by_depth = model._nodes_by_depth if isinstance(model, keras.Function) else {}
        nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
        return [Call(n.operation, (n.arguments.args, n.arguments.kwargs), n.outputs) for n in nodes]

    def weight(self, layer: Layer, name: str) -> Variable:
        """Under LoRA, `kernel` is a sum. A depthwise convolution has just `kernel`."""
        return next(vars(layer)[key] for key in (f"_{name}", name, "kernel") if key in vars(layer))

    def regularizers(self, layer: Layer) -> list[Regularizer]:
        held = [*layer._trainable_variables, *layer._non_trainable_variables]
        return [Regularizer(v.regularizer, (v,)) for v in held if v.regularizer is not None]

    @contextlib.contextmanager
    def building(self, dtype: str, seed: int) -> Iterator[None]:
        keras.utils.set_random_seed(seed)
        with _precision(dtype):
            yield
        if keras.config.backend() == "tensorflow":
            keras.random.uniform(())  # makes the global generator, which must not be a graph's

    def build(self, model: Model, input_shape: tuple[int, ...], dtype: str) -> Any:
        if keras.config.backend() != "tensorflow":
            raise UserError(
                f"--model uses Keras 3's {keras.config.backend()} back end, and tff-wide trains "
                f"with TensorFlow. {USE_TENSORFLOW}"
            )
        with _precision(dtype):
            outputs = model(keras.Input(input_shape, dtype=dtype))
            # A layer that states its output's shape has not run, so it may have built no inner one.
            if not all(layer.built for layer in self.layers(model)):
                with keras.StatelessScope(), tf.__internal__.FuncGraph("build").as_default():
                    model(tf.compat.v1.placeholder(dtype, [None, *input_shape]))
        return outputs

    @contextlib.contextmanager
    def holding(
        self,
        model: Model,
        values: dict[int, tf.Tensor],
        seeds: Iterator[tf.Tensor],
        statistics: Sequence[Variable],
    ) -> Iterator[None]:
        with _precision(model.dtype), _Scope(values, seeds, statistics):
            yield


KERAS_3 = Keras3()


class _Scope(keras.StatelessScope):
    """Also answers for every seed generator, the global one included: a read, then an update."""

    def __init__(
        self,
        values: dict[int, tf.Tensor],
        seeds: Iterator[tf.Tensor],
        statistics: Sequence[Variable],
    ) -> None:
        super().__init__()
        self._values, self._seeds, self._seed = values, seeds, None
        self._changing = {id(variable) for variable in statistics}

    def get_current_value(self, variable: Variable) -> tf.Tensor | None:
        if variable.name != _SEED:
            return self._values.get(id(variable))
        if self._seed is None:
            self._seed = tf.cast(next(self._seeds), variable.dtype)
        return self._seed

    def add_update(self, update: tuple[Variable, tf.Tensor]) -> None:
        variable, value = update
        if variable.name == _SEED:
            self._seed = None
        elif id(variable) in self._changing:
            self._values[id(variable)] = value
        else:
            raise RuntimeError(
                f"it assigns to its variable {variable.name!r}, but a client update cannot have "
                "hidden state"
            )


@contextlib.contextmanager
def _precision(dtype: str) -> Iterator[None]:
    """Layers take the policy when they are made, and operations take floatx when they run."""
    floatx, policy = keras.config.floatx(), keras.config.dtype_policy()
    keras.config.set_floatx(dtype)
    keras.config.set_dtype_policy(dtype)
    try:
        yield
    finally:
        keras.config.set_floatx(floatx)
        keras.config.set_dtype_policy(policy)
