"""What the product asks of a version of Keras, beyond what the versions have in common."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

from tff_wide.backend import tf

# Of either version.
Layer: TypeAlias = Any
Model: TypeAlias = Any
Variable: TypeAlias = Any


class Call(NamedTuple):
    """A node of a functional model: a layer or an operation, applied to symbolic tensors."""

    operation: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    outputs: Any
    is_input: bool


class Regularizer(NamedTuple):
    """A term of the loss that is known before any call: `function(*weights)`."""

    function: Any
    weights: tuple[Variable, ...]


class Adapter(Protocol):
    """A version of Keras.

    Attributes:
        keras: Its top module.
        mark: What it adds to a model's hash.
    """

    keras: Any
    mark: str

    def layers(self, layer: Layer) -> list[Layer]:
        """The layer and all that it holds, each before its inner ones, in its own order."""

    def calls(self, model: Model) -> list[Call]:
        """The wiring of a functional model, from its inputs on. Empty for any other layer."""

    def weight(self, layer: Layer, name: str) -> Variable:
        """The variable that Keras 2's layer of this kind has under `name`."""

    def regularizers(self, layer: Layer) -> list[Regularizer]:
        """Those of the layer itself, and not of its inner layers."""

    def building(self, dtype: str, seed: int) -> AbstractContextManager[None]:
        """The scope in which a user's function runs, with its initializers seeded."""

    def build(self, model: Model, input_shape: tuple[int, ...], dtype: str) -> Any:
        """Makes the weights that the model still lacks, and gives its symbolic outputs."""

    def holding(
        self,
        model: Model,
        values: dict[int, tf.Tensor],
        seeds: Iterator[tf.Tensor],
        statistics: Sequence[Variable],
    ) -> AbstractContextManager[None]:
        """The scope in which a call of the model reads and changes no state of its own.

        Args:
            model: A built model.
            values: By a variable's `id`, the tensor that is read in its place.
            seeds: One for each random draw.
            statistics: The variables that the call may update. Their new values go to `values`.
        """
