"""The aggregators that a few wild clients cannot move far (Yin et al., 2018)."""

import functools
from collections.abc import Callable, Iterator

from tff_wide.algorithms import Aggregator, Vector
from tff_wide.backend import tf
from tff_wide.federated.values import unflattened

_MOST_IN_A_NETWORK = 100  # clients; past it, the network's graph takes too long to build


def sort_clients(change: tf.Tensor) -> tf.Tensor:
    """`tf.sort(change, axis=0)` for a tensor [clients, ...], many times faster for few clients.

    Args:
        change: One of the tensors that an aggregator is given.
    """
    if change.shape[0] > _MOST_IN_A_NETWORK:
        return tf.sort(change, axis=0)
    rows = tf.unstack(change)
    for i, j in _comparisons(len(rows)):
        rows[i], rows[j] = tf.minimum(rows[i], rows[j]), tf.maximum(rows[i], rows[j])
    return tf.stack(rows)


def _comparisons(count: int) -> Iterator[tuple[int, int]]:
    """The pairs of Batcher's odd-even merge sort, which are the same for any values."""
    for level in range((count - 1).bit_length()):
        merged = 2 ** (level + 1)
        for gap in (2**k for k in range(level, -1, -1)):
            for first in range(gap % 2**level, count - gap, 2 * gap):
                for i in range(first, min(first + gap, count - gap)):
                    if i // merged == (i + gap) // merged:
                        yield i, i + gap


def _mean_of_middle(cut_of: Callable[[int], int], changes: Vector, shares: tf.Tensor) -> Vector:
    """By coordinate, the mean without the `cut_of(clients)` highest and lowest values."""
    clients = shares.shape[0]
    rows = tf.concat([tf.reshape(tensor, [clients, -1]) for tensor in changes], axis=1)
    middle = tf.unstack(sort_clients(rows))[cut_of(clients) : clients - cut_of(clients)]
    return Vector(unflattened(tf.add_n(middle) / len(middle), changes.map(lambda t: t[0])))


AGGREGATORS = {
    "median": Aggregator(combine=functools.partial(_mean_of_middle, lambda n: (n - 1) // 2)),
    "trimmed_mean": Aggregator(combine=functools.partial(_mean_of_middle, lambda n: n // 5)),
}
