"""Traces graphs, and keeps them so that runs which differ in seed, split, rate or μ trace once."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

from tff_wide.backend import tf
from tff_wide.runtimes.contract import Problem
from tff_wide.settings import PERSONAL, TrainingSettings

# These treat each example on its own and draw no random numbers, which XLA would draw differently.
DENSE_LAYERS = {"InputLayer", "Flatten", "Dense", "Activation", "ReLU", "LeakyReLU", "Softmax"}
DENSE_LAYERS |= {"Add", "Concatenate"}
# The graphs of these hold nothing but what their options say.
KNOWN_LAYERS = DENSE_LAYERS | {"Dropout", "GaussianNoise", "BatchNormalization"}
KNOWN_LAYERS |= {"Reshape", "Conv1D", "Conv2D", "MaxPooling2D"}
_MOST_TRACES = 48
_MOST_PARAMETERS = 10**6  # a trace keeps its first run's model alive
# Runs that differ in any other setting share no trace. The architecture stands for the model.
OUTSIDE_GRAPH = (
    *("model", "seed", "learning_rate", "eta0", "prox_mu", "local_steps", "threads", *PERSONAL),
    *("rounds", "eval_every", "final_eval_every", "checkpoint_every"),
)
_KEYED = [f.name for f in dataclasses.fields(TrainingSettings) if f.name not in OUTSIDE_GRAPH]
_TRACES: collections.OrderedDict[Hashable, object] = collections.OrderedDict()
_T = TypeVar("_T")


def traced(function: Callable[..., _T], *specs: object, xla: bool = False) -> Callable[..., _T]:
    """`function` as a graph, for arguments that are tensors in the structures of `specs`."""
    graph = tf.function(function, autograph=False, jit_compile=xla).get_concrete_function(*specs)
    # The public call checks its arguments in Python, for longer than a small model's round takes.
    return lambda *arguments: graph._call_flat(tf.nest.flatten(arguments), graph.captured_inputs)


def shared(problem: Problem, trace: Callable[[], _T], *details: Hashable) -> _T:
    """The result of `trace()`, or of an earlier call for the same graph.

    Args:
        problem: Gives the architecture and the settings.
        trace: Traces the graph. Weights, data and the rate must be its arguments, not constants.
        details: Whatever else `trace` depends on, and a name for the kind of graph.
    """
    network = problem.network
    if problem.architecture is None or network.parameters > _MOST_PARAMETERS:
        return trace()
    options = [getattr(problem.settings, name) for name in _KEYED] + [problem.settings.prox_mu == 0]
    key = (problem.architecture, network.input_shape, network.outputs, *options, *details)
    if key not in _TRACES:
        _TRACES[key] = trace()
        if len(_TRACES) > _MOST_TRACES:
            _TRACES.popitem(last=False)
    _TRACES.move_to_end(key)
    return cast(_T, _TRACES[key])
