"""What both versions of Keras share, and what takes TensorFlow's private interfaces."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from tff_wide.backend import tf

# isort: split
from tensorflow.python.ops.resource_variable_ops import UninitializedVariable

Layer: TypeAlias = Any
Model: TypeAlias = Any
Variable: TypeAlias = Any

_LARGE_VARIABLE = 2**20


class Call(NamedTuple):
    """A node of a functional model: a layer or an operation, applied to symbolic tensors."""

    operation: Any
    arguments: Any
    outputs: Any


class Regularizer(NamedTuple):
    """A term of the loss that is known before any call: `function(*weights)`."""

    function: Any
    weights: tuple[Variable, ...]


def seeds(seed: Any, outside: tf.Graph) -> Iterator[tf.Tensor]:
    """Yields a seed for each draw. A loop's body is traced once, so there its counter joins in."""
    for draw in itertools.count():
        folded, graph = tf.random.fold_in(seed, draw), tf.compat.v1.get_default_graph()
        while graph not in (outside, None):
            if type(graph).__name__ == "WhileBodyFuncGraph":  # its first input counts the passes
                folded = tf.random.fold_in(folded, graph.get_operations()[0].outputs[0])
            graph = getattr(graph, "outer_graph", None)
        yield folded


def unallocated_variables() -> contextlib.AbstractContextManager[None]:
    """Returns a scope in which large variables get a shape and no memory."""

    def create(make: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        if options.get("shape") is None or math.prod(options["shape"]) < _LARGE_VARIABLE:
            return make(**options)
        kept = {name: options[name] for name in ("trainable", "name", "shape", "dtype")}
        return UninitializedVariable(**kept)

    return tf.variable_creator_scope(create)
