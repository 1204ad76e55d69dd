"""The outputs of several models, each on rows of its own, from one traced graph."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tqdm

from tff_wide.backend import parallelism, tf
from tff_wide.federated.values import unflattened
from tff_wide.models.network import Weights
from tff_wide.runtimes import traces
from tff_wide.training.trainer import Stacked, Trainer

_NUMBERS_PER_BATCH = 2**22  # keeps a batch's activations near the processor's cache
_FLOPS_PER_CALL = 10**11  # about a second, so that progress can be shown


def models_at_once(weights: Weights) -> int:
    """oneDNN's BatchNorm kernel keeps its statistics between calls, so such models take turns."""
    return 1 if weights.statistics else parallelism()


class Evaluator:
    """`progress` shows a bar during a long evaluation."""

    def __init__(self, trainer: Trainer, progress: bool = False) -> None:
        self._network, self._progress, size = trainer.network, progress, trainer.size
        self._batch = min(max(_NUMBERS_PER_BATCH // size.activations, 32), 2048)
        batches = math.ceil(_FLOPS_PER_CALL / (max(size.forward_flops, 1) * self._batch))
        self._batches_per_call = max(batches, parallelism())
        self._run = trainer.problem.shared(self._trace, "outputs")

    def __call__(self, models: Stacked, x: tf.Tensor, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Returns each model's outputs on its `rows` of `x`, end to end."""
        if not any(map(len, rows)):
            return np.zeros((0, self._network.outputs), self._network.dtype)
        ends = np.cumsum([0, *map(len, rows)]).tolist()
        batches = [
            (model, first, min(first + self._batch, ends[model + 1]))
            for model in range(len(rows))
            for first in range(ends[model], ends[model + 1], self._batch)
        ]
        # As one table, since a call spends longer on each argument than on a small model.
        table = np.hstack([array.reshape(len(rows), -1) for array in models])
        given = tf.constant(table), x, tf.constant(np.concatenate(rows), tf.int64)
        take_turns = len(rows) > 1 and models_at_once(self._network.spec) < parallelism()
        step = 1 if take_turns else self._batches_per_call
        calls = [tf.constant(batches[i : i + step]) for i in range(0, len(batches), step)]
        if self._progress and len(calls) > 1:
            calls = tqdm.tqdm(calls, desc="measuring", leave=False, disable=None)
        return np.concatenate([self._run(*given, call).numpy() for call in calls])

    def _trace(self) -> Callable[..., tf.Tensor]:
        network = self._network

        def outputs(
            models: tf.Tensor, x: tf.Tensor, rows: tf.Tensor, batches: tf.Tensor
        ) -> tf.Tensor:
            def add(i: tf.Tensor, parts: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
                model, first, end = tf.unstack(batches[i])
                tensors = unflattened(models[model], tuple(tf.nest.flatten(network.spec)))
                weights = tf.nest.pack_sequence_as(network.spec, tensors)
                return i + 1, parts.write(
                    i, network.predict(weights, tf.gather(x, rows[first:end]))
                )

            count, shape = tf.shape(batches)[0], [None, network.outputs]
            parts = tf.TensorArray(network.dtype, count, element_shape=shape, infer_shape=False)
            return tf.while_loop(
                lambda i, _: i < count, add, (0, parts), parallel_iterations=parallelism()
            )[1].concat()

        indices = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 3], tf.int32)
        return traces.traced(
            outputs, tf.TensorSpec([None, None], network.dtype), network.input_spec, *indices
        )
