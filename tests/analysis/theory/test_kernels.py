import numpy as np
import pytest

from analysis.theory.analytic import analytic_ntk
from analysis.theory.linearization import Linearization
from analysis.theory.ntk import EmpiricalNTK
from tests.helpers import flat, network_for, random_data
from tff_wide.backend import tf
from tff_wide.settings import ModelSettings


def plain_jacobian(network, weights, x):
    """Jᵀ as [examples · outputs, parameters], from tape.jacobian."""

    @tf.function(autograph=False)
    def jacobian():
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(weights.trainable)
            outputs = network.predict(weights, tf.constant(x))
        return tape.jacobian(outputs, weights.trainable, experimental_use_pfor=False)

    return np.hstack([np.reshape(part, (len(x) * network.outputs, -1)) for part in jacobian()])


def shifted(weights, scale, seed=1):
    rng = np.random.default_rng(seed)
    return tf.nest.map_structure(lambda w: w + scale * rng.uniform(size=w.shape), weights)


@pytest.fixture(
    scope="module",
    params=[
        ("fnn", (5,), 1),
        ("fnn", (5,), 3),
        ("cnn", (16, 17, 2), 2),
        ("resnet", (6, 5, 2), 2),
        ("tests.user_models:unusual", (5,), 2),
    ],
    ids=str,
)
def problem(request):
    model, shape, outputs = request.param
    data = random_data(shape, outputs, sizes=(5,))
    return network_for(
        ModelSettings(model=model, width_factor=1, dtype="float64"), data
    ), data.x_train


@pytest.mark.parametrize("budget", [1, 10**9])
def test_empirical_kernel_equals_the_contracted_jacobian(problem, budget):
    network, x = problem
    weights = shifted(network.initial_weights(), 0.05)
    jacobian = plain_jacobian(network, weights, x)
    expected, k = jacobian @ jacobian.T / network.width, network.outputs
    ntk, tolerance = EmpiricalNTK(network, budget), 1e-12 * np.abs(expected).max()
    np.testing.assert_allclose(ntk(weights, x), expected, rtol=0, atol=tolerance)
    np.testing.assert_allclose(
        ntk(weights, x[:2], x[2:]), expected[: 2 * k, 2 * k :], rtol=0, atol=tolerance
    )


def test_linear_model_is_the_first_order_expansion(problem):
    network, x = problem
    origin, linear = network.initial_weights(), Linearization(network)
    weights, jacobian = shifted(origin, 0.05), plain_jacobian(network, origin, x)
    step = flat(weights.trainable) - flat(origin.trainable)
    expected = network.model(x).numpy().ravel() + jacobian @ step
    np.testing.assert_allclose(linear.linear_outputs(weights, x).ravel(), expected, rtol=1e-11)

    coefficients = np.random.default_rng(0).normal(size=(len(x), network.outputs))
    moved = flat(linear.weights_from(coefficients, x).trainable) - flat(origin.trainable)
    np.testing.assert_allclose(moved, jacobian.T @ coefficients.ravel() / network.width, atol=1e-12)


def test_repeated_calls_do_not_trace_again(monkeypatch):
    data = random_data()
    network = network_for(ModelSettings(dtype="float64"), data)
    ntk = EmpiricalNTK(network)
    monkeypatch.setattr(network, "predict", None)  # tracing would call it
    for count in (3, 7):
        assert ntk(network.initial_weights(), data.x_train[:count]).shape == (3 * count,) * 2


@pytest.mark.parametrize(
    ("activation", "init"),
    [("relu", "fan_in"), ("erf", "fan_in"), ("relu", "width"), ("erf", "fan_out")],
)
def test_empirical_kernels_converge_to_the_analytic_one(activation, init):
    data = random_data(outputs=2, sizes=(6,))

    def error(width_factor, draws):
        settings = ModelSettings(
            width_factor=width_factor,
            activation=activation,
            init=init,
            sigma_w=1.5,
            sigma_b=0.3,
            dtype="float64",
        )
        network = network_for(settings, data)
        ntk, rng = EmpiricalNTK(network), np.random.default_rng(0)
        origin = network.initial_weights()
        n = 8 * width_factor
        divisors = {"fan_in": (5, n, n), "width": (n, n, n), "fan_out": (n, n, 2)}[init]
        deviations = [s for d in divisors for s in (1.5 / d**0.5, 0.3)]
        kernels = [
            ntk(
                origin._replace(
                    trainable=tuple(
                        tf.constant(rng.normal(0, s, w.shape))
                        for s, w in zip(deviations, origin.trainable, strict=True)
                    )
                ),
                data.x_train,
            )
            for _ in range(draws)
        ]
        expected = np.kron(analytic_ntk(settings, data.x_train, data.x_train, 2), np.eye(2))
        distances = [
            np.linalg.norm(k - expected) / np.linalg.norm(expected)
            for k in (*kernels, np.mean(kernels, 0))
        ]
        return np.mean(distances[:-1]), distances[-1]

    (narrow, _), (wide, of_mean) = error(4, 20), error(64, 60)
    assert wide < narrow / 2.5  # n^-1/2 predicts a quarter
    assert of_mean < 0.03


def test_analytic_kernel_tends_to_the_limit_as_one_over_n():
    x = random_data().x_train
    limit = analytic_ntk(ModelSettings(), x, x, 1, limit=True)
    near, nearer = (
        analytic_ntk(ModelSettings(width_factor=k), x, x, 1) - limit for k in (10, 1000)
    )
    np.testing.assert_allclose(near, 100 * nearer, atol=1e-11)
    assert near.max() > 0.01


def test_relu_limit_on_the_diagonal_by_hand():
    # With σ_W² = 2 and σ_b = 0, each layer keeps the variance q, and Θ(x, x) = q/2 + q/2.
    x = np.array([[3.0, 4.0]])
    kernel = analytic_ntk(ModelSettings(sigma_w=2**0.5, sigma_b=0), x, x, 1, limit=True)
    assert kernel.item() == pytest.approx(25, rel=1e-14)


@pytest.mark.parametrize("activation", ["relu", "erf"])
@pytest.mark.parametrize("sigma_b", [0, 0.1])
@pytest.mark.parametrize("limit", [False, True])
def test_degenerate_inputs_give_a_finite_positive_kernel(activation, sigma_b, limit):
    x = np.outer([1, 1, 2, -1, 0], [0.3, -0.7, 0.1])
    kernel = analytic_ntk(
        ModelSettings(activation=activation, sigma_b=sigma_b), x, x, 1, limit=limit
    )
    assert np.isfinite(kernel).all()
    np.testing.assert_allclose(kernel[0], kernel[1], rtol=1e-13)
    assert np.linalg.eigvalsh(kernel).min() > -1e-12
