"""Compiled, batched loss and accuracy of any weights on a whole data set."""

from typing import NamedTuple

from tff_wide.backend import parallelism, tf
from tff_wide.federated import losses
from tff_wide.models.network import Network, Weights

_NUMBERS_PER_BATCH = 2**22  # keeps a batch's activations near the processor's cache


class Score(NamedTuple):
    loss: float
    accuracy: float


class Evaluator:
    def __init__(self, network: Network, loss: str, activations: int) -> None:
        batch = min(max(_NUMBERS_PER_BATCH // activations, 32), 2048)

        def totals(weights: Weights, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
            def add(start: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                outputs = network.predict(weights, x[start : start + batch])
                targets = y[start : start + batch]
                values = (
                    losses.example_losses(loss, outputs, targets),
                    losses.correct(outputs, targets),
                )
                sums = [tf.reduce_sum(tf.cast(value, tf.float64)) for value in values]
                return start + batch, total + tf.stack(sums)

            initial = (0, tf.zeros(2, tf.float64))
            return tf.while_loop(
                lambda start, _: start < tf.shape(x)[0],
                add,
                initial,
                parallel_iterations=parallelism(),
            )[1]

        self._totals = tf.function(totals, autograph=False).get_concrete_function(
            network.spec,
            network.input_spec,
            tf.TensorSpec([None, network.outputs], network.dtype),
        )

    def __call__(self, weights: Weights, x: tf.Tensor, y: tf.Tensor) -> Score:
        return Score(*(self._totals(weights, x, y).numpy() / len(x)).tolist())
