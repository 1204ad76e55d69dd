"""Local steps that never write a wide Dense kernel.

A batch with inputs H and output gradients Δ changes a kernel by HᵀΔ, of rank at most the batch
size. Where τ batches are far fewer rows than the kernel has, the client keeps the factors,
W = scale · W_start − HᵀΔ, and forms W's change once, after its last step. That is the same
arithmetic in another order, with about half the memory traffic.
"""

from typing import NamedTuple

from tff_wide.backend import tf
from tff_wide.models.adapters import Layer
from tff_wide.models.layer_kinds import is_a
from tff_wide.models.network import Network

_SMALLEST_KERNEL = 2**18  # a smaller one stays in the processor's cache anyway


class FactoredKernel(NamedTuple):
    scale: tf.Tensor
    inputs: tf.Tensor  # H: [rows so far, kernel inputs]
    gradients: tf.Tensor  # Δ: [rows so far, kernel outputs]

    @classmethod
    def unchanged(cls, start: tf.Tensor) -> "FactoredKernel":
        return cls(tf.ones([], start.dtype), *(tf.zeros([0, n], start.dtype) for n in start.shape))

    def multiply(self, start: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        """x W."""
        overlaps = tf.matmul(x, self.inputs, transpose_b=True)
        # As a batch of one: oneDNN's batched product is twice as fast on the backward pass here.
        product = tf.squeeze(tf.expand_dims(x, 0) @ tf.expand_dims(start, 0), 0)
        return product * self.scale - overlaps @ self.gradients

    def step(
        self, keep: tf.Tensor, pull: tf.Tensor, x: tf.Tensor, delta: tf.Tensor
    ) -> "FactoredKernel":
        """keep · W − xᵀ delta + pull · W_start."""
        return FactoredKernel(
            self.scale * keep + pull,
            tf.concat([self.inputs, x], axis=0),
            tf.concat([self.gradients * keep, delta], axis=0),
        )

    def change(self, start: tf.Tensor, scaled: bool) -> tf.Tensor:
        """W − W_start. `scaled` is false where the scale is known to be 1."""
        change = tf.matmul(self.inputs, -self.gradients, transpose_a=True)
        return change + start * (self.scale - 1) if scaled else change


def factored_layers(network: Network, rows: int) -> dict[int, Layer]:
    """The Dense layers worth factoring over `rows` examples, by their kernel's index in θ."""

    def pays(inputs: int, outputs: int) -> bool:
        return inputs * outputs >= max(_SMALLEST_KERNEL, 4 * rows * (inputs + outputs))

    kernels = (v.shape for v in network.variables.trainable if v.shape.rank == 2)
    if not any(pays(*shape) for shape in kernels):
        return {}  # without tracing the model
    if network.penalized:  # a penalty's gradient need not be of low rank
        return {}
    return {
        network.index(layer.kernel): layer
        for layer in network.plain_layers
        if is_a(layer, "Dense") and pays(*layer.kernel.shape)
    }


def squared_norm(x: tf.Tensor, delta: tf.Tensor) -> tf.Tensor:
    """‖xᵀ delta‖², without forming it."""
    return tf.reduce_sum(
        tf.matmul(x, x, transpose_b=True) * tf.matmul(delta, delta, transpose_b=True)
    )
