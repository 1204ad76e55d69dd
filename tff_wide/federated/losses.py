"""Losses and accuracy. Targets always have the shape of the outputs, [examples, outputs]."""

from tff_wide.backend import tf


def example_losses(loss: str, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """½‖f − y‖² (Eq. 2) or the cross-entropy of logits, for each example."""
    if loss == "mse":
        return tf.reduce_sum(tf.square(outputs - targets), axis=1) / 2
    return -tf.reduce_sum(targets * tf.nn.log_softmax(outputs), axis=1)


def residual(loss: str, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """The derivative of each example's loss by its outputs: g of Eq. 7 under MSE."""
    return (outputs if loss == "mse" else tf.nn.softmax(outputs)) - targets


def correct(outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Which examples are classified correctly. A single output is cut at ½."""
    if targets.shape[1] == 1:
        return tf.equal(outputs[:, 0] > 0.5, targets[:, 0] > 0.5)
    return tf.equal(tf.argmax(outputs, axis=1), tf.argmax(targets, axis=1))
