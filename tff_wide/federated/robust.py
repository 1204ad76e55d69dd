"""The aggregators that a few wild clients cannot move far (Yin et al., 2018)."""

from tff_wide.algorithms import Aggregator, Vector
from tff_wide.backend import tf


def _mean_of_middle(changes: tf.Tensor, cut: int) -> tf.Tensor:
    """By coordinate, the mean of [clients, ...] without its `cut` highest and lowest values."""
    return tf.reduce_mean(tf.sort(changes, axis=0)[cut : changes.shape[0] - cut], axis=0)


def _median(changes: Vector, shares: tf.Tensor) -> Vector:
    return changes.map(lambda tensor: _mean_of_middle(tensor, (shares.shape[0] - 1) // 2))


def _trimmed_mean(changes: Vector, shares: tf.Tensor) -> Vector:
    return changes.map(lambda tensor: _mean_of_middle(tensor, shares.shape[0] // 5))


AGGREGATORS = {
    "median": Aggregator(combine=_median),
    "trimmed_mean": Aggregator(combine=_trimmed_mean),
}
