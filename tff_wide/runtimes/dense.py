"""Dense layers' gradients, arranged for XLA on a processor.

Its products read an operand in place, but copy a transposed one number by number. And it adds up
more than 32 rows without vector instructions, unless the sum is written as a product.
"""

import contextlib
from collections.abc import Callable, Sequence

from tff_wide.backend import tf
from tff_wide.models.adapters import Layer
from tff_wide.models.layer_hooks import observed
from tff_wide.models.layer_kinds import kind_of

# isort: split
from tensorflow.compiler.tf2xla.python import xla

_FEWEST_NUMBERS = 2**10  # in a kernel; a smaller one's products cost no more than calling them


def rearranged(layers: Sequence[Layer]) -> contextlib.AbstractContextManager[None]:
    """What is traced in this scope runs only under XLA."""

    def dense(layer: Layer, h: tf.Tensor, call: Callable[[], tf.Tensor]) -> tf.Tensor:
        if h.shape.rank != 2 or layer.kernel.shape.num_elements() < _FEWEST_NUMBERS:
            return call()
        return layer.activation(_affine(h, *map(tf.identity, (layer.kernel, layer.bias))))

    return observed([x for x in layers if kind_of(x) == "Dense" and x.use_bias], dense)


@tf.custom_gradient
def _affine(h: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, object]:
    inputs, units = kernel.shape

    def gradients(delta: tf.Tensor) -> tuple[tf.Tensor, ...]:
        if inputs > 2 * units:
            by_kernel = _transposed(tf.matmul(delta, h, transpose_a=True))
        else:
            by_kernel = tf.matmul(h, delta, transpose_a=True)
        by_bias = tf.matmul(tf.ones_like(delta[:, :1]), delta, transpose_a=True)[0]
        if inputs > 64:
            return _transposed(tf.matmul(kernel, delta, transpose_b=True)), by_kernel, by_bias
        return tf.matmul(delta, kernel, transpose_b=True), by_kernel, by_bias

    return h @ kernel + bias, gradients


def _transposed(product: tf.Tensor) -> tf.Tensor:
    """The barrier keeps XLA from transposing the operands in its place."""
    return tf.transpose(xla.optimization_barrier(product)[0])
