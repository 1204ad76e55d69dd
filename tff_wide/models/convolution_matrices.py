"""The constant matrices that turn a correlation into an elementwise product: U((Tx) ⊙ (Gw))."""

import functools
import math
from typing import NamedTuple

import numpy as np

Pair = tuple[int, int]  # along the height, and along the width


class Transforms(NamedTuple):
    """One axis's T [products, inputs], G [products, window] and U [outputs, products]."""

    image: np.ndarray
    kernel: np.ndarray
    output: np.ndarray


def output_size(size: Pair, window: Pair, padding: str) -> Pair:
    return size if padding == "same" else (size[0] - window[0] + 1, size[1] - window[1] + 1)


def period(size: Pair, window: Pair, padding: str) -> Pair:
    """That of the circular correlation, even across. One margin of zeros serves both ends."""
    margins = [side // 2 if padding == "same" else 0 for side in window]
    return size[0] + margins[0], 2 * math.ceil((size[1] + margins[1]) / 2)


@functools.cache
def fourier(size: Pair, window: Pair, padding: str) -> tuple[Transforms, Transforms]:
    """The step across the width, from reals to (real, imaginary) pairs, and then the step down.

    Across, the frequencies lie halfway between the usual ones, so that each has a distinct
    conjugate and half of them suffice. Down, each complex product is made of three real ones:
    (a + ib)(c + id) = (k₁ − k₃) + i(k₁ + k₂), with k = ((a + b)c, a(d − c), b(c + d)).
    """
    periods = period(size, window, padding)
    outputs = output_size(size, window, padding)

    def waves(axis: int, frequencies: np.ndarray) -> list[np.ndarray]:
        margin = (window[axis] - 1) // 2 if padding == "same" else 0
        places = -np.arange(size[axis]) - margin, np.arange(window[axis]), np.arange(outputs[axis])
        return [np.exp(2j * np.pi * np.outer(frequencies, p) / periods[axis]) for p in places]

    def pairs(wave: np.ndarray) -> np.ndarray:
        return np.stack([wave.real, wave.imag], axis=1).reshape(-1, wave.shape[1])

    def parts(wave: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.hstack([wave.real, -wave.imag]), np.hstack([wave.imag, wave.real])

    x, w, y = waves(1, np.arange(periods[1] // 2) + 0.5)
    across = Transforms(pairs(x), pairs(w), pairs(y.conj()).T * 2 / periods[1])
    x, w, y = waves(0, np.arange(periods[0]))
    (a, b), (c, d), (of_real, of_imaginary) = parts(x), parts(w), parts(y.conj() / periods[0])
    inverse = np.vstack([of_real + of_imaginary, of_imaginary, -of_real]).T
    return across, Transforms(np.vstack([a + b, a, b]), np.vstack([c, d - c, c + d]), inverse)


@functools.cache
def winograd(size: int, padding: str) -> Transforms:
    """Along one axis, for all its tiles: interpolation at five points and at infinity."""
    points = np.array([0, 1, -1, 2, -2], float)

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    margin = int(padding == "same")
    outputs = size + 2 * margin - 2
    tiles = math.ceil(outputs / 4)
    image, output = np.zeros((6, tiles, 4 * tiles + 2)), np.zeros((4 * tiles, 6, tiles))
    for tile in range(tiles):
        image[:, tile, 4 * tile : 4 * tile + 6] = np.linalg.inv(evaluation(6)).T
        output[4 * tile : 4 * tile + 4, :, tile] = evaluation(4).T
    return Transforms(
        image[:, :, margin : margin + size].reshape(-1, size),
        evaluation(3),
        output[:outputs].reshape(outputs, -1),
    )
