"""Facts of the code behind the paper's Fig. 1, which `--protocol=authors` follows."""

import numpy as np

SPLIT_SEED = 6  # of NumPy's legacy generator
SPARE = 10  # examples of each class that their Dirichlet split leaves out, before rounding
FINAL_ROUNDS = 100  # their moving mean
# By the number of channels, for pixels from 0 to 1. They are Fashion-MNIST's and ImageNet's.
MEANS = {1: np.array([0.2860]), 3: np.array([0.485, 0.456, 0.406])}
DEVIATIONS = {1: np.array([0.3530]), 3: np.array([0.229, 0.224, 0.225])}
# The paper's drops in percent: by the model and the shape of its images, and then by width factor.
DROPS: dict[tuple[str, tuple[int, ...]], dict[float, float]] = {
    ("fnn", (28, 28, 1)): {1: 17.4, 2: 9.5, 4: 6.3, 16: 2.0},
    ("cnn", (32, 32, 3)): {1: 44.9, 2: 26.7, 8: 5.1, 32: 2.4},
}


def black(channels: int) -> np.ndarray:
    """A black pixel after scaling."""
    return -MEANS[channels] / DEVIATIONS[channels]
