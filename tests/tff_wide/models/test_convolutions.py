import dataclasses

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from analysis.theory.linearization import Linearization
from analysis.theory.ntk import EmpiricalNTK
from tests.helpers import flat, random_data, traced_operations, trained
from tests.tff_wide.models.common import before_head, layers, network_of, settings_for
from tff_wide.backend import tf
from tff_wide.models import convolutions, keras_models
from tff_wide.models.network import Network

sides = st.tuples(st.integers(6, 14), st.integers(6, 14))


@hypothesis.settings(max_examples=30, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    sides,
    st.none() | st.tuples(st.integers(1, 6), st.integers(1, 6)),
    st.sampled_from(["valid", "same"]),
)
def test_values_and_gradients_equal_the_plain_convolutions(size, window, padding):
    rng, fast = np.random.default_rng(0), convolutions.fourier if window else convolutions.winograd
    x = tf.constant(rng.normal(size=(2, *size, 3)))
    kernel = tf.constant(rng.normal(size=(*(window or (3, 3)), 3, 4)))

    def with_gradients(convolve):
        with tf.GradientTape() as tape:
            tape.watch([x, kernel])
            y = convolve()
            loss = tf.sin(y)
        return flat([y.shape, y], tape.gradient(loss, [x, kernel]))

    expected = with_gradients(lambda: tf.nn.conv2d(x, kernel, 1, padding.upper()))
    result = with_gradients(lambda: fast(x, kernel, padding))
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("model", "k", "fast"),
    [
        ("fnn", 64, False),
        ("cnn", 1, False),
        ("cnn", 8, True),
        ("resnet", 2, False),
        ("resnet", 8, True),
    ],
)
def test_only_wide_models_take_the_faster_path(model, k, fast):
    sketch = keras_models.construct(
        settings_for(model, width_factor=k, dtype="float32"), (32, 32, 3), 3
    )
    network = Network(sketch, (32, 32, 3))
    assert network.fast_convolutions == fast
    assert ("BatchMatMulV2" in traced_operations(network)) == fast


def test_tiny_batches_and_blank_patches_without_biases_keep_the_plain_path():
    model, data = (
        before_head(lambda k: [layers.Conv2D(32, 5, activation="relu")]),
        random_data((8, 8, 32)),
    )
    blank = dataclasses.replace(data, x_train=data.x_train * (np.arange(8) > 4)[:, None])
    assert network_of(model, data).fast_convolutions
    assert not network_of(model, data, batch_size=4).fast_convolutions
    assert not network_of(model, blank).fast_convolutions
    assert network_of(model, blank, init="fan_in").fast_convolutions


@pytest.fixture
def pair(monkeypatch):
    """A plain and a fast network of one small model, with both kinds of convolution."""
    monkeypatch.setattr(convolutions, "_FEWEST_CHANNEL_PAIRS", {"fourier": 0, "winograd": 0})
    monkeypatch.setattr(convolutions, "_LARGEST_SHARE", np.inf)
    function = before_head(
        lambda k: [
            layers.Conv2D(2, 3, padding="same", activation="tanh"),
            layers.Conv2D(3, 5, activation="tanh"),
            layers.Conv2D(2, 3, strides=2),
        ]
    )
    settings, data = settings_for(function, local_steps=2), random_data((9, 8, 2))
    model = keras_models.build_model(settings, data.input_shape, 3)
    networks = [Network(model, data.input_shape, fast_convolutions=f) for f in (False, True)]
    assert ["BatchMatMulV2" in traced_operations(n) for n in networks] == [False, True]
    return settings, data, networks


def test_training_and_kernels_are_the_same_on_both_paths(pair):
    settings, data, networks = pair

    def quantities(network):
        weights = trained(settings, data, network).state.weights
        kernel = EmpiricalNTK(network)(weights, data.x_test)
        linear = Linearization(network).linear_outputs(weights, data.x_test)
        return flat(weights.trainable, [kernel, linear, len(network.plain_layers), network.size])

    plain, fast = map(quantities, networks)
    np.testing.assert_allclose(fast, plain, rtol=0, atol=1e-11)


@pytest.mark.tff
def test_the_native_runtime_takes_the_faster_path_too(pair):
    settings, data, (plain, fast) = pair
    expected = trained(settings, data, plain).state.weights
    result = trained(dataclasses.replace(settings, runtime="native"), data, fast).state.weights
    np.testing.assert_allclose(flat(result.trainable), flat(expected.trainable), rtol=0, atol=1e-11)
