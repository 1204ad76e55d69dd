"""Traces graphs, and keeps them so that runs which differ in seed, split, rate or μ trace once."""

import collections
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from tff_wide.backend import tf

# These treat each example on its own and draw no random numbers, which XLA would draw differently.
DENSE_LAYERS = {"InputLayer", "Flatten", "Dense", "Activation", "ReLU", "LeakyReLU", "Softmax"}
DENSE_LAYERS |= {"Add", "Concatenate"}
# The graphs of these hold nothing but what their options say.
KNOWN_LAYERS = DENSE_LAYERS | {"Dropout", "GaussianNoise", "BatchNormalization"}
KNOWN_LAYERS |= {"Reshape", "Conv1D", "Conv2D", "MaxPooling2D"}
MOST_PARAMETERS = 10**6  # a trace keeps its first run's model alive
_MOST_TRACES = 48
_TRACES: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_T = TypeVar("_T")


def traced(function: Callable[..., _T], *specs: object, xla: bool = False) -> Callable[..., _T]:
    """`function` as a graph, for arguments that are tensors in the structures of `specs`."""
    return tf.function(function, autograph=False, jit_compile=xla).get_concrete_function(*specs)


def kept(key: Hashable, trace: Callable[[], _T]) -> _T:
    """Returns `trace()`, or what it gave for the same key."""
    if key not in _TRACES:
        _TRACES[key] = trace()
        if len(_TRACES) > _MOST_TRACES:
            _TRACES.popitem(last=False)
    _TRACES.move_to_end(key)
    return _TRACES[key]
