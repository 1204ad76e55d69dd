"""NIID-Bench's split of MNIST with two classes for each client, as a data function."""

import numpy as np

from tasks.read.public_sets import load_tfds

# Client i holds class i and this one, as Flower's `niid_bench` draws them at its default seed.
_SECOND_CLASS = (7, 6, 4, 4, 8, 0, 2, 0, 5, 7)


def two_classes() -> dict[str, np.ndarray | None]:
    """The clients that hold a class share it equally."""
    mnist = load_tfds("mnist", None)
    clients = np.empty_like(mnist.y_train)
    for label in range(10):
        holders = [i for i, second in enumerate(_SECOND_CLASS) if label in (i, second)]
        rows = np.flatnonzero(mnist.y_train == label)
        clients[rows] = np.resize(holders, len(rows))
    parts = ("x_train", "y_train", "x_test", "y_test")
    return {name: getattr(mnist, name) for name in parts} | {"client_train": clients}
