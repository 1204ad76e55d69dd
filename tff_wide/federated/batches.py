"""Gathers a client's batches from resident tensors, and augments them."""

from tff_wide.backend import tf
from tff_wide.data import Plan
from tff_wide.federated.values import ClientData
from tff_wide.settings import TrainingSettings

_PADDING = 4


def client_data(
    x: tf.Tensor, y: tf.Tensor, plan: Plan, position: tf.Tensor, settings: TrainingSettings
) -> ClientData:
    """The data of the client at `position` in the plan."""
    shape, start = tf.gather(plan.shapes, position), tf.gather(plan.starts, position)
    examples = tf.reshape(tf.slice(plan.examples, [start], [tf.reduce_prod(shape)]), shape)
    examples = tf.ensure_shape(examples, [None, None])
    seed = tf.gather(plan.seeds, position)
    if settings.augment:
        # A full batch is augmented afresh for each step.
        examples = tf.broadcast_to(examples, [settings.local_steps, shape[1]])
        inputs = flip_and_crop(tf.gather(x, tf.reshape(examples, [-1])), seed - 1)
        inputs = tf.reshape(inputs, [settings.local_steps, -1, *x.shape[1:]])
    else:
        inputs = tf.gather(x, examples)
    return ClientData(inputs, tf.gather(y, examples), tf.gather(plan.shares, position), seed)


def flip_and_crop(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Mirrors half of the images, and shifts each by up to 4 pixels with zeros coming in."""
    count, (height, width) = tf.shape(images)[0], images.shape[1:3]
    shifts = 2 * _PADDING + 1
    draw = tf.random.stateless_uniform([count, 1], seed, 0, 2 * shifts**2, tf.int32, alg="philox")
    flip, top, left = draw % 2 == 1, draw // 2 % shifts, draw // 2 // shifts
    columns = left + tf.where(flip, tf.range(width - 1, -1, -1), tf.range(width))
    padded = tf.pad(images, [[0, 0], [_PADDING] * 2, [_PADDING] * 2, [0, 0]])
    rows = tf.gather(padded, top + tf.range(height), axis=1, batch_dims=1)
    return tf.gather(rows, columns, axis=2, batch_dims=1)
