"""The same round under XLA, several rounds for each call.

A small model's round is thousands of tiny operations, and dispatching them costs far more than
their arithmetic. XLA needs fixed shapes, so plans and data are filled up to sizes that runs with
other seeds and splits share. The filling takes no step and gets no gradient.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tff_wide import backend
from tff_wide.backend import tf
from tff_wide.data import NO_EXAMPLE, Plan, batch_sizes, cohort_size, step_counts
from tff_wide.federated.computation import build_round, round_specs
from tff_wide.federated.values import ClientData, ServerState
from tff_wide.models.layer_kinds import is_made_of
from tff_wide.models.network import Tensors, Weights
from tff_wide.runtimes import dense, lanes, lowering, traces
from tff_wide.runtimes.contract import Advance, Memory, Problem, as_tensor
from tff_wide.settings import TrainingSettings

_MOST_FLOPS = 4e6  # of a forward pass on a batch; past it, TensorFlow's own products are as fast
_MOST_NUMBERS = 2**22  # in a round's plan, and in the clients' memory
_SMALL_DATA = 2**18  # numbers, up to which a copy of the inputs costs nothing
# Each group of clients is compiled apart, which pays from these parameters and this share of them.
_GROUPED_FROM, _SMALLEST_GROUP = 2**12, 0.2
_LANE_WORK = 10**7  # parameters times examples, from which a lane saves more than its call costs
_BLOCK = 10


def suits(problem: Problem, forward_flops: int) -> bool:
    """Whether compiling pays, and gives the results of the plain graph."""
    network, settings, shape = problem.network, problem.settings, _Shape.of(problem)
    return (
        settings.runtime == "graph"
        and backend.device().startswith("CPU")
        and is_made_of(network.model, traces.DENSE_LAYERS)
        and not (settings.augment or settings.compresses)
        and forward_flops * shape.size <= _MOST_FLOPS
        and shape.cohort * shape.batches * shape.size <= _MOST_NUMBERS
        and problem.data.clients * network.parameters <= _MOST_NUMBERS
    )


class _Shape(NamedTuple):
    """The fixed sizes: clients in a round, batches of each, and examples in a batch."""

    cohort: int
    batches: int
    size: int

    @classmethod
    def of(cls, problem: Problem) -> "_Shape":
        data, settings = problem.data, problem.settings
        steps = int(step_counts(data, settings).max())
        usual = TrainingSettings.local_steps  # so that fewer steps share its trace
        batches = rounded_up(steps) if settings.local_epochs else max(steps, usual)
        return cls(int(cohort_size(data, settings)), batches, batch_size(problem))


def batch_size(problem: Problem) -> int:
    """The size to which every batch is filled up."""
    size = int(batch_sizes(problem.data, problem.settings).max())
    return size if size == problem.settings.batch_size else rounded_up(size)


def _group_sizes(problem: Problem) -> tuple[int, ...]:
    """The full batch, after its quarter and its half where enough clients need no more."""
    full, needed = batch_size(problem), batch_sizes(problem.data, problem.settings)
    sizes = [0]
    for size in (full // 4, full // 2) if problem.network.parameters >= _GROUPED_FROM else ():
        group = (sizes[-1] < needed) & (needed <= size)
        if group.sum() >= _SMALLEST_GROUP * np.count_nonzero(needed):
            sizes.append(size)
    return (*sizes[1:], full)


def _lane_count(problem: Problem) -> int:
    """The cores that a round has work for."""
    shape = _Shape.of(problem)
    work = problem.network.parameters * math.prod(shape)
    return max(min(backend.parallelism(), shape.cohort // 2, work // _LANE_WORK), 1)


def resident(problem: Problem) -> Tensors:
    """`data.examples` as tensors, filled up so that a table's folds and splits have one shape."""
    x = problem.data.x_train
    small = 1 << (_SMALL_DATA // max(x[0].size, problem.data.outputs)).bit_length()
    rows = small if len(x) <= small else rounded_up(len(x))
    filled = (
        np.pad(a, [(0, rows - len(x))] + [(0, 0)] * (a.ndim - 1)) for a in problem.data.examples
    )
    return tuple(map(as_tensor, filled))


def rounded_up(count: int) -> int:
    """The next number with at most three significant bits."""
    unit = 1 << max(count.bit_length() - 3, 0)
    return -(-count // unit) * unit


class _Plans(NamedTuple):
    """A block of plans. Each field has the shape [rounds, cohort, ...]."""

    clients: tf.Tensor
    steps: tf.Tensor
    shares: tf.Tensor
    batches: tf.Tensor


class _Progress(NamedTuple):
    """`Advance`, with the clients' results stacked and their memory."""

    rounds: tf.Tensor
    state: ServerState
    divergence: tf.Tensor
    start: Weights
    clients: Tensors
    memory: Tensors


class CompiledRuntime:
    """With `arranged`, a round has groups by size, `dense`'s gradients and `lanes`.

    The first two change the last digits, so runs from before format 3 resume without it.
    """

    block = _BLOCK

    def __init__(self, problem: Problem, arranged: bool) -> None:
        self._problem, self._shape, self._arranged = problem, _Shape.of(problem), arranged
        self._specs = round_specs(problem.network, problem.settings)
        self._resident = resident(problem)
        self._sizes = _group_sizes(problem) if arranged else (self._shape.size,)
        self._lanes = _lane_count(problem) if arranged else 1
        details = self._shape, self._sizes, self._lanes, arranged, problem.data.clients
        self._rounds = traces.shared(problem, self._trace, "xla", *details)

    def __call__(self, state: ServerState, plans: Sequence[Plan], memory: Memory) -> Advance:
        arrays = np.int32(len(plans)), self._packed(plans), tuple(memory)
        given = state, self._resident, *tf.nest.map_structure(tf.constant, arrays)
        last = self._rounds(*given)
        for kept, tensor in zip(memory, last.memory, strict=True):
            kept[...] = tensor
        clients = lowering.ClientStore(self._specs.result, last.clients)
        return Advance(int(last.rounds), last.state, float(last.divergence), last.start, clients)

    def _packed(self, plans: Sequence[Plan]) -> _Plans:
        clients, steps = np.zeros((2, _BLOCK, self._shape.cohort), np.int32)
        batches = np.full((_BLOCK, *self._shape), NO_EXAMPLE, np.int32)
        for r, plan in enumerate(plans):
            clients[r], steps[r] = plan.clients, plan.steps
            for i, (own, count) in enumerate(zip(plan.batches, plan.steps.tolist(), strict=True)):
                batches[r, i, :count, : own.shape[1]] = own  # a full batch goes to every step
        return _Plans(clients, steps, self._problem.data.shares[clients], batches)

    def _trace(self) -> Callable[..., _Progress]:
        problem, specs, cohort = self._problem, self._specs, self._shape.cohort
        with dense.rearranged(problem.network.layers if self._arranged else ()):
            computation = build_round(problem.network, problem.settings, sizes=self._sizes)

        def one_round(
            examples: Tensors, plans: _Plans, last: _Progress, first_map: lowering.Collect | None
        ) -> _Progress:
            def read(i: tf.Tensor) -> ClientData:
                client, steps, share, batches = (tf.gather_nd(p, [last.rounds, i]) for p in plans)
                memory = tuple(tf.gather(kept, client) for kept in last.memory)
                seed = tf.zeros(2, tf.int64)
                return ClientData._make((*examples, batches, steps, share, seed, memory))

            lowered = lowering.lower(computation, clients=cohort, first_map=first_map)
            output = lowered(last.state, lowering.AtClients(read))
            results = lowering.ClientStore.collect(output.clients, specs.result, cohort).stacked(
                cohort
            )
            memory = tuple(
                tf.tensor_scatter_nd_update(kept, plans.clients[last.rounds, :, tf.newaxis], new)
                for kept, new in zip(last.memory, results.memory, strict=True)
            )
            clients = tuple(tf.nest.flatten(results))
            start = last.state.weights
            return _Progress(
                last.rounds + 1, output.state, output.divergence, start, clients, memory
            )

        def run(
            state: ServerState,
            examples: Tensors,
            count: tf.Tensor,
            plans: _Plans,
            memory: Tensors,
        ) -> _Progress:
            none = tuple(
                tf.zeros([cohort, *s.shape], s.dtype) for s in tf.nest.flatten(specs.result)
            )

            def body(last: _Progress) -> list[_Progress]:
                own = functools.partial(one_round, examples, plans, last)
                return [lanes.in_lanes(own, self._lanes) if self._lanes > 1 else own(None)]

            return tf.while_loop(
                lambda last: (last.rounds < count) & tf.math.is_finite(last.divergence),
                body,
                [
                    _Progress(
                        0, state, tf.zeros([], specs.data.y.dtype), state.weights, none, memory
                    )
                ],
            )[0]

        def spec(shape: Sequence[int], dtype: tf.DType = tf.int32) -> tf.TensorSpec:
            return tf.TensorSpec(shape, dtype)

        each = [_BLOCK, cohort]
        plans = _Plans(
            spec(each), spec(each), spec(each, specs.data.y.dtype), spec([_BLOCK, *self._shape])
        )
        memory = tuple(spec([problem.data.clients, *s.shape], s.dtype) for s in specs.data.memory)
        given = specs.state, specs.data[:3], spec([]), plans, memory
        return traces.traced(run, *given, xla=self._lanes == 1)
