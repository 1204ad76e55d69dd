import numpy as np
import pytest

from tests.tff_wide.models.common import settings_for
from tff_wide.backend import tf
from tff_wide.models import keras_models, layer_kinds, size_counts

STEPS, IMAGE = (6, 2), (6, 6, 2)


def attention(layers, k):
    class Attention(layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = layers.MultiHeadAttention(4, 2 * k)

        def call(self, x):
            return self.inner(query=x, value=x)

    return Attention()


def custom(layers, k):
    class Own(layers.Layer):
        def build(self, shape):
            self.matrix = self.add_weight(name="matrix", shape=(shape[-1], 8 * k))

        def call(self, x):
            return x @ self.matrix

    return Own()


def before_head(keras, make):
    def model(k, shape, outputs):
        head = keras.layers.Flatten(), keras.layers.Dense(3)
        return keras.Sequential(
            [keras.Input(shape), *tf.nest.flatten(make(keras.layers, k)), *head]
        )

    return model


# The input's shape, the layer at width factor k, its multiply-adds at k = 1, its kernels' fan-ins.
KINDS = {
    "dense": (STEPS, lambda L, k: L.Dense(8 * k), 6 * 2 * 8, [2]),
    "embedding": ((6,), lambda L, k: L.Embedding(50, 8 * k), 0, [1]),
    "strided": (IMAGE, lambda L, k: L.Conv2D(8 * k, 2, 2), 9 * 8 * 8, [8]),
    "grouped": (IMAGE, lambda L, k: L.Conv2D(8 * k, 3, groups=2), 16 * 9 * 8, [9]),
    "transposed": (IMAGE, lambda L, k: L.Conv2DTranspose(8 * k, 3, 2), 36 * 18 * 8, [18]),
    "depthwise": (IMAGE, lambda L, k: L.DepthwiseConv2D(3, depth_multiplier=4 * k), 1152, [9]),
    "separable": (STEPS, lambda L, k: L.SeparableConv1D(8 * k, 3), 4 * (6 + 16), [3, 2]),
    "local": (STEPS, lambda L, k: L.LocallyConnected1D(8 * k, 3), 4 * 6 * 8, [6]),
    "einsum": (STEPS, lambda L, k: L.EinsumDense("abc,cde->abde", (6, 2, 4 * k)), 96, [2]),
    "simple": (STEPS, lambda L, k: L.SimpleRNN(8 * k), 6 * 10 * 8, [2, 400]),
    "gru": (STEPS, lambda L, k: L.GRU(8 * k), 6 * 10 * 24, [2, 400]),
    "both ways": (STEPS, lambda L, k: L.Bidirectional(L.LSTM(8 * k)), 3840, [2, 400] * 2),
    "conv lstm": ((3, 6, 2), lambda L, k: L.ConvLSTM1D(8 * k, 3), 3 * 4 * 30 * 32, [6, 1200]),
    "each step": (STEPS, lambda L, k: L.TimeDistributed(L.Dense(8 * k)), 96, [2]),
    "attention": (STEPS, attention, 4 * 6 * 2 * 8 + 2 * 6 * 6 * 8, [2, 2, 2, 400]),
    "custom": ((5,), custom, 5 * 8, None),
}


@pytest.mark.parametrize("kind", KINDS)
def test_width_flops_and_initialization(keras, kind):
    if kind == "local" and keras is not tf.keras:
        pytest.skip("Keras 3 has no such layer")
    shape, make, products, fan_ins = KINDS[kind]
    function = before_head(keras, make)
    narrow = keras_models.sketch_model(settings_for(function), shape, 3)
    head = narrow.layers[-1].kernel.shape.num_elements()
    assert size_counts.model_size(narrow, shape).forward_flops == 2 * (products + head)
    settings = settings_for(function, width_factor=50, init="uniform")
    wide = keras_models.build_model(settings, shape, 3)
    assert [layer_kinds.hidden_width(model, 3) for model in (narrow, wide)] == [8, 400]
    if fan_ins:
        kernels = [w.numpy() for w in wide.layers[0].weights if "bias" not in w.name]
        for kernel, fan_in in zip(kernels, fan_ins, strict=True):
            tolerance = max(10 / kernel.size, 0.01) if kernel.size > 10 else 0.6
            assert 1 - tolerance < np.abs(kernel).max() * fan_in**0.5 <= 1


@pytest.mark.parametrize(
    ("shape", "make", "width"),
    [
        ((6,), lambda L, k: [L.Embedding(9, 4), L.LSTM(8 * k)], 16),
        (STEPS, lambda L, k: [L.LSTM(4 * k), L.Dense(16 * k)], 8),
        (IMAGE, lambda L, k: [L.DepthwiseConv2D(3), L.Conv2D(5 * k, 1)], 10),
        ((6,), lambda L, k: [L.Dense(3), L.Dense(8 * k)], 3),
        ((6,), lambda L, k: [], 1),
        ((6,), lambda L, k: [L.Dense(4, trainable=False), L.Dense(8 * k)], 16),
        ((6,), lambda L, k: [L.Dense(8 * k, trainable=False)], 1),
    ],
)
def test_the_width_of_mixed_layers(keras, shape, make, width):
    model = keras_models.sketch_model(
        settings_for(before_head(keras, make), width_factor=2), shape, 3
    )
    assert layer_kinds.hidden_width(model, 3) == width
