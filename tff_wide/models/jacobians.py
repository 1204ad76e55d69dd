"""Products with a network's Jacobian J, and its factors, as TensorFlow operations. J is not formed.

A Dense layer's share of the kernel is (H Hᵀ + 1) ⊙ (Δ Δᵀ), with H its inputs and Δ the Jacobian of
the outputs by its pre-activations. A convolution's rows of J come from its input patches and Δ. Any
other weight takes a backward pass for each example and output. The model runs as in inference.
"""

import contextlib
from collections.abc import Callable, Iterator

from tff_wide.backend import tf
from tff_wide.models.adapters import Layer, keras_2
from tff_wide.models.layer_hooks import observed, swapped
from tff_wide.models.layer_kinds import is_a
from tff_wide.models.network import Network, Tensors, Weights

_ByLayer = dict[Layer, tf.Tensor]


def push_forward(
    network: Network, weights: Weights, x: tf.Tensor, step: Tensors
) -> tuple[tf.Tensor, tf.Tensor]:
    """f(x, θ), and its change to first order under a step of θ: both [examples, outputs]."""
    with contextlib.ExitStack() as stack:
        for layer in network.layers:
            if is_a(layer, "RNN"):  # forward mode cannot enter its loop
                stack.enter_context(keras_2.unrolled(layer))
        accumulator = stack.enter_context(tf.autodiff.ForwardAccumulator(weights.trainable, step))
        outputs = network.predict(weights, x)
    return outputs, accumulator.jvp(outputs)


def pull_back(network: Network, weights: Weights, x: tf.Tensor, slopes: tf.Tensor) -> Tensors:
    """The gradient by θ of the outputs' sum, weighted by `slopes` [examples, outputs]."""
    with tf.GradientTape() as tape:
        tape.watch(weights.trainable)
        outputs = network.predict(weights, x)
    return tuple(
        map(tf.convert_to_tensor, tape.gradient(outputs, weights.trainable, slopes, "zero"))
    )


def unfactored(network: Network, layers: list[Layer]) -> list[int]:
    """The indices in θ that none of these layers holds."""
    covered = {network.index(v) for layer in layers for v in layer.trainable_weights}
    return [i for i in range(len(network.spec.trainable)) if i not in covered]


@contextlib.contextmanager
def recording(layers: list[Layer], tape: tf.GradientTape) -> Iterator[tuple[_ByLayer, _ByLayer]]:
    """Gathers these layers' inputs, and their pre-activations, which the tape watches."""
    inputs, preactivations = {}, {}

    def record(layer: Layer, h: tf.Tensor, call: Callable[[], tf.Tensor]) -> tf.Tensor:
        with swapped(layer, activation=None):
            inputs[layer], preactivations[layer] = h, call()
        tape.watch(preactivations[layer])
        return layer.activation(preactivations[layer])

    with observed(layers, record):
        yield inputs, preactivations


def factors(
    network: Network, weights: Weights, x: tf.Tensor, directions: tf.Tensor
) -> tuple[list[tuple[tf.Tensor, tf.Tensor]], list[tf.Tensor]]:
    """Each plain Dense layer's H, with ones for the bias, and Δ; and the other tensors' rows.

    Args:
        network: Whose `plain_layers` have been found already, outside any trace.
        weights: θ.
        x: The inputs.
        directions: [count, outputs]. Δ and the rows are [examples, count, ...], and are those of
            the outputs' product with each direction.
    """
    layers = network.plain_layers
    others = [weights.trainable[i] for i in unfactored(network, layers)]

    def of_example(example: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(others)
            outputs = network.predict(weights, example[tf.newaxis])[0]
        return _backward(tape, outputs, others, directions)

    with tf.GradientTape(persistent=True) as tape, recording(layers, tape) as recorded:
        # Examples are independent in inference mode, so the sum's Jacobian holds each one's.
        total = tf.reduce_sum(network.predict(weights, x), axis=0)
    inputs, preactivations = recorded
    dense, dtypes = [], [source.dtype for source in others]
    rows = tf.map_fn(of_example, x, fn_output_signature=dtypes) if others else []
    deltas = _backward(tape, total, [preactivations[layer] for layer in layers], directions)
    for layer, delta in zip(layers, deltas, strict=True):
        h, delta = inputs[layer], tf.experimental.numpy.swapaxes(delta, 0, 1)
        if is_a(layer, "Dense"):
            ones = tf.ones_like(h[:, : int(layer.use_bias)])
            dense.append((tf.concat([h, ones], axis=1), delta))
        else:
            rows.extend(_convolution_rows(layer, h, delta))
    return dense, rows


def _backward(
    tape: tf.GradientTape, outputs: tf.Tensor, sources: list[tf.Tensor], directions: tf.Tensor
) -> list[tf.Tensor]:
    """For each source, [directions, ...]: one backward pass for each, in a loop."""

    def along(direction: tf.Tensor) -> list[tf.Tensor]:
        gradients = tape.gradient(outputs, sources, direction, "zero")
        return [tf.ensure_shape(g, s.shape) for g, s in zip(gradients, sources, strict=True)]

    dtypes = [source.dtype for source in sources]
    return tf.map_fn(along, directions, fn_output_signature=dtypes) if sources else []


def _convolution_rows(layer: Layer, h: tf.Tensor, delta: tf.Tensor) -> list[tf.Tensor]:
    window, strides, rates = (
        [1, *pair, 1] for pair in (layer.kernel_size, layer.strides, layer.dilation_rate)
    )
    patches = tf.image.extract_patches(h, window, strides, rates, layer.padding.upper())
    kernel_rows = tf.einsum("bhwi,bkhwo->bkio", patches, delta)
    return [kernel_rows, tf.reduce_sum(delta, axis=(2, 3))] if layer.use_bias else [kernel_rows]
