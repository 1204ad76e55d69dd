"""Takes a step's batch from a client's data, and augments it."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tff_wide import authors
from tff_wide.backend import tf
from tff_wide.data import NO_EXAMPLE
from tff_wide.federated.values import ClientData, ClientResult
from tff_wide.models.network import Tensors, Weights
from tff_wide.settings import TrainingSettings

_PADDING = 4
_SHIFTS = 2 * _PADDING + 1


class Batch(NamedTuple):
    """`size` counts the real examples. `real` marks them, and is None where all are."""

    x: tf.Tensor
    y: tf.Tensor
    factors: tf.Tensor
    size: tf.Tensor
    real: tf.Tensor | None


class Batches:
    """A client's batch for each step of a round.

    With `fixed_shape`, a short batch keeps its filling, which then gets no gradient. That is only
    right for a model whose examples do not interact.
    """

    def __init__(self, data: ClientData, settings: TrainingSettings, fixed_shape: bool) -> None:
        self._data, self._fixed_shape = data, fixed_shape
        self._may_be_short = bool(settings.local_epochs)
        self._draws, self._black = None, bool(settings.protocol)
        if settings.augment:  # a full batch is augmented afresh for each step
            self._draws = draw_augmentations([data.steps, tf.shape(data.batches)[1]], data.seed - 1)

    def __getitem__(self, step: tf.Tensor) -> Batch:
        data = self._data
        rows = tf.gather(data.batches, step % tf.shape(data.batches)[0])
        size, real = tf.size(rows), None
        if self._fixed_shape or self._may_be_short:
            size = tf.reduce_sum(tf.cast(rows != NO_EXAMPLE, tf.int32))
        if self._fixed_shape:
            rows, real = tf.maximum(rows, 0), rows != NO_EXAMPLE
        elif self._may_be_short:
            rows = rows[:size]
        x = tf.gather(data.x, rows)
        if self._draws is not None:
            x = flip_and_crop(x, self._draws[step, : tf.size(rows)], self._black)
        return Batch(x, tf.gather(data.y, rows), tf.gather(data.factors, rows), size, real)


def with_least_filling(
    update: Callable[..., ClientResult], sizes: Sequence[int]
) -> Callable[..., ClientResult]:
    """A client update that cuts a client's batches to the first of `sizes` that holds them."""

    def cut(
        start: Weights, control: Tensors, rate: tf.Tensor, data: ClientData, pull: Tensors
    ) -> ClientResult:
        def at(size: int) -> ClientResult:
            return update(start, control, rate, data._replace(batches=data.batches[:, :size]), pull)

        # A client's first batch is its fullest.
        too_small = tf.gather(data.batches[0], sizes[:-1]) != NO_EXAMPLE
        branches = [functools.partial(at, size) for size in sizes]
        return tf.switch_case(tf.reduce_sum(tf.cast(too_small, tf.int32)), branches)

    return cut


def draw_augmentations(shape: list[tf.Tensor], seed: tf.Tensor) -> tf.Tensor:
    """For each image, one number that stands for its flip and its two shifts."""
    return tf.random.stateless_uniform(shape, seed, 0, 2 * _SHIFTS**2, tf.int32, alg="philox")


def flip_and_crop(images: tf.Tensor, draws: tf.Tensor, black: bool = False) -> tf.Tensor:
    """Mirrors half of the images, and shifts each by up to 4 pixels. Zeros come in, or black."""
    (height, width, channels), draw = images.shape[1:], draws[:, tf.newaxis]
    flip, top, left = draw % 2 == 1, draw // 2 % _SHIFTS, draw // 2 // _SHIFTS
    rows = top - _PADDING + tf.range(height)
    columns = left - _PADDING + tf.where(flip, tf.range(width - 1, -1, -1), tf.range(width))
    # All pixels in one list, with the padding's last. That takes half the time of a padded copy.
    padding = authors.black(channels) if black else np.zeros(channels)
    pixels = tf.concat([tf.reshape(images, [-1, channels]), padding[np.newaxis]], axis=0)
    last, image = tf.shape(pixels)[0] - 1, tf.range(tf.size(draws))[:, tf.newaxis]
    rows = tf.where((rows >= 0) & (rows < height), (image * height + rows) * width, last)
    columns = tf.where((columns >= 0) & (columns < width), columns, last)
    places = tf.minimum(rows[:, :, tf.newaxis] + columns[:, tf.newaxis], last)
    return tf.gather_nd(pixels, places[..., tf.newaxis])
