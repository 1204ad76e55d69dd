"""Takes a step's batch from a client's data, and augments it."""

from typing import NamedTuple

import numpy as np

from tff_wide import authors
from tff_wide.backend import tf
from tff_wide.federated.values import ClientData
from tff_wide.plans import NO_EXAMPLE
from tff_wide.settings import StepSettings

_PADDING = 4
_SHIFTS = 2 * _PADDING + 1


class Batch(NamedTuple):
    """A batch's loss is the sum of its examples' losses, each times its weight."""

    x: tf.Tensor
    y: tf.Tensor
    weights: tf.Tensor


class Batches:
    """A client's batch for each step of a round.

    With `fixed_shape`, a short batch is filled up with examples of weight 0. That is only
    right for a model whose examples do not interact. A `summed` batch has any size, even 0, and
    its weights are not divided by that.
    """

    def __init__(
        self, data: ClientData, settings: StepSettings, fixed_shape: bool, summed: bool = False
    ) -> None:
        self._data, self._fixed_shape, self._summed = data, fixed_shape, summed
        self._may_be_short = bool(settings.local_epochs) or summed
        self._draws, self._black = None, bool(settings.protocol)
        if settings.augment:  # a full batch is augmented afresh for each step
            self._draws = draw_augmentations([data.steps, tf.shape(data.batches)[1]], data.seed - 1)

    def __getitem__(self, step: tf.Tensor) -> Batch:
        data = self._data
        rows = tf.gather(data.batches, step % tf.shape(data.batches)[0])
        real = rows != NO_EXAMPLE
        if self._fixed_shape:
            rows = tf.where(real, rows, tf.maximum(rows[0], 0))
        elif self._may_be_short:
            count = tf.math.count_nonzero(real, dtype=tf.int32)  # which come first
            rows, real = rows[:count], real[:count]
        x = tf.gather(data.x, rows)
        if self._draws is not None:
            x = flip_and_crop(x, self._draws[step, : tf.size(rows)], self._black)
        counted = tf.cast(real, data.y.dtype)
        weights = tf.gather(data.factors, rows) * counted
        weights /= 1 if self._summed else tf.reduce_sum(counted)
        return Batch(x, tf.gather(data.y, rows), weights)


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
