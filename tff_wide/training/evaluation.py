"""Compiled, batched scores of one model or of all of a round's clients."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tqdm

from tff_wide.backend import parallelism, tf
from tff_wide.federated import values
from tff_wide.federated.computation import round_specs
from tff_wide.models.network import Network, Tensors, Weights
from tff_wide.models.size_counts import ModelSize
from tff_wide.runtimes import traces
from tff_wide.runtimes.contract import Problem
from tff_wide.runtimes.lowering import ClientStore

_NUMBERS_PER_BATCH = 2**22  # keeps a batch's activations near the processor's cache
_FLOPS_PER_CALL = 10**11  # about a second, so that progress can be shown
_COMPILED_FROM = 16  # clients, whose scores then take longer to dispatch than to compile


class Evaluation(NamedTuple):
    """`scores` are those of `metrics.OF_LOCAL_MODELS`; `outputs` is [examples, outputs]."""

    scores: list[float]
    outputs: np.ndarray


def models_at_once(weights: Weights) -> int:
    """oneDNN's BatchNorm kernel keeps its statistics between calls, so such models take turns."""
    return 1 if weights.statistics else parallelism()


def _correct(outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Which examples are classified correctly. A single output is cut at ½."""
    if targets.shape[1] == 1:
        return tf.equal(outputs[:, 0] > 0.5, targets[:, 0] > 0.5)
    return tf.equal(tf.argmax(outputs, axis=1), tf.argmax(targets, axis=1))


def _batched_outputs(network: Network, weights: Weights, x: tf.Tensor, batch: int) -> tf.Tensor:
    """f(x, θ) in a graph, `batch` examples at a time."""

    def add(i: tf.Tensor, parts: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        return i + 1, parts.write(i, network.predict(weights, x[i * batch : (i + 1) * batch]))

    count = (tf.shape(x)[0] + batch - 1) // batch
    parts = tf.TensorArray(
        network.dtype, count, element_shape=[None, network.outputs], infer_shape=False
    )
    loop = tf.while_loop(lambda i, _: i < count, add, (0, parts), parallel_iterations=parallelism())
    return loop[1].concat()


class Evaluator:
    """`compiled` says that the rounds run under XLA."""

    def __init__(self, problem: Problem, size: ModelSize, progress: bool, compiled: bool) -> None:
        self._problem, self._progress, self._compiled = problem.untrained(), progress, compiled
        self._specs = round_specs(problem.network, self._problem.settings)
        self._batch = min(max(_NUMBERS_PER_BATCH // size.activations, 32), 2048)
        batches = math.ceil(_FLOPS_PER_CALL / (max(size.forward_flops, 1) * self._batch))
        self._rows_per_call = self._batch * max(batches, parallelism())
        rows = len(problem.data.x_train) + len(problem.data.x_test)
        self._at_once = rows * size.activations <= _NUMBERS_PER_BATCH // 4  # a loop would cost more
        self._one = traces.shared(self._problem, self._trace_one, "one model", self._at_once)
        self._clients: Callable[..., tf.Tensor] | None = None

    def __call__(self, weights: Weights, x: tf.Tensor, y: tf.Tensor) -> Evaluation:
        rows, step = x.shape[0], self._rows_per_call
        if rows <= step:
            parts = [self._one(weights, x, y)]
        else:
            starts = tqdm.trange(
                0,
                rows,
                step,
                desc="measuring",
                leave=False,
                disable=None if self._progress else True,
            )
            parts = [self._one(weights, x[i : i + step], y[i : i + step]) for i in starts]
        totals = np.sum([total.numpy() for total, _ in parts], axis=0)
        return Evaluation((totals / rows).tolist(), np.concatenate([f.numpy() for _, f in parts]))

    def clients(
        self, start: Weights, results: ClientStore, aggregate: Weights, x: tf.Tensor, y: tf.Tensor
    ) -> np.ndarray:
        """A row for each client of a round: its scores, and its distance from `aggregate`."""
        tensors = results.tensors[: len(tf.nest.flatten(start))]  # without the clients' memory
        if self._clients is None:
            held = tuple(map(tf.TensorSpec.from_tensor, tensors))
            trace = functools.partial(self._trace_clients, held)
            details = held, self._at_once, self._compiled
            self._clients = traces.shared(self._problem, trace, "clients", *details)
        return self._clients(start, tensors, aggregate, x, y).numpy()

    def each(
        self, models: Sequence[np.ndarray], x: tf.Tensor, y: tf.Tensor, rows: Sequence[np.ndarray]
    ) -> list[Evaluation]:
        """Several models in one call. `models` are flattened weights, stacked; each has `rows`."""
        ends = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        arrays = tuple(models), np.concatenate(rows, dtype=np.int32), ends
        evaluate = traces.shared(self._problem, self._trace_each, "each model", self._at_once)
        totals, outputs = evaluate(*tf.nest.map_structure(tf.constant, arrays), x, y)
        scores = totals.numpy() / np.diff(ends)[:, np.newaxis]
        return list(map(Evaluation, scores.tolist(), np.split(outputs.numpy(), ends[1:-1])))

    def _totals(self, weights: Weights, x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The sums of the scores over the examples, and the outputs."""
        network, loss = self._problem.network, self._problem.settings.criterion
        if self._at_once:
            outputs = network.predict(weights, x)
        else:
            outputs = _batched_outputs(network, weights, x, self._batch)
        parts = tf.reduce_sum(loss.terms(tf.nn, outputs, y), axis=1), _correct(outputs, y)
        return tf.stack([tf.reduce_sum(tf.cast(part, tf.float64)) for part in parts]), outputs

    def _trace_one(self) -> Callable[..., tuple[tf.Tensor, tf.Tensor]]:
        return traces.traced(self._totals, self._specs.state.weights, *self._specs.data[:2])

    def _trace_each(self) -> Callable[..., tuple[tf.Tensor, tf.Tensor]]:
        spec, data = self._specs.state.weights, self._specs.data

        def evaluate(
            models: Tensors, rows: tf.Tensor, ends: tf.Tensor, x: tf.Tensor, y: tf.Tensor
        ) -> tuple[tf.Tensor, tf.Tensor]:
            def add(i: tf.Tensor, *parts: tf.TensorArray) -> tuple[tf.Tensor, ...]:
                own = rows[ends[i] : ends[i + 1]]
                found = self._totals(
                    ClientStore(spec, models)[i], *(tf.gather(a, own) for a in (x, y))
                )
                return i + 1, *(part.write(i, new) for part, new in zip(parts, found, strict=True))

            count = tf.size(ends) - 1
            outputs = tf.TensorArray(y.dtype, count, element_shape=data.y.shape, infer_shape=False)
            _, totals, outputs = tf.while_loop(
                lambda i, *_: i < count,
                add,
                (0, tf.TensorArray(tf.float64, count), outputs),
                parallel_iterations=models_at_once(spec),
            )
            return totals.stack(), outputs.concat()

        stacked = tuple(tf.TensorSpec([None, *s.shape], s.dtype) for s in tf.nest.flatten(spec))
        indices = tf.TensorSpec([None], tf.int32)
        return traces.traced(evaluate, stacked, indices, indices, data.x, data.y)

    def _trace_clients(self, held: tuple[tf.TensorSpec, ...]) -> Callable[..., tf.Tensor]:
        def table(
            start: Weights, tensors: Tensors, aggregate: Weights, x: tf.Tensor, y: tf.Tensor
        ) -> tf.Tensor:
            results = ClientStore(self._specs.result, tensors)

            def row(position: tf.Tensor) -> tf.Tensor:
                weights = results[position].weights(start)
                scores = self._totals(weights, x, y)[0] / tf.cast(tf.shape(x)[0], tf.float64)
                distance = values.distance(weights.trainable, aggregate.trainable)
                return tf.concat([scores, [tf.cast(distance, tf.float64)]], axis=0)

            positions = tf.range(results.count())
            return tf.map_fn(
                row,
                positions,
                fn_output_signature=tf.float64,
                parallel_iterations=models_at_once(start),
            )

        xla = self._compiled and self._at_once and held[0].shape[0] >= _COMPILED_FROM
        weights = self._specs.state.weights
        return traces.traced(table, weights, held, weights, *self._specs.data[:2], xla=xla)
