import numpy as np
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from analysis.theory.dynamics import LinearDynamics, apply_kernel


def test_identity_kernel_case():
    dynamics = LinearDynamics(np.eye(2), np.ones((2, 1)), np.array([0, 1]), eta0=0.5, local_steps=2)
    np.testing.assert_allclose(1 + dynamics.fedavg(1), 0.625, rtol=1e-15)
    np.testing.assert_allclose(1 + dynamics.centralized(1), 0.5625, rtol=1e-15)
    np.testing.assert_allclose(1 + dynamics.flow(1), np.exp(-0.5), rtol=1e-15)


@given(
    seed=st.integers(0, 99),
    features=st.sampled_from([3, 40]),  # a singular and a full-rank kernel
    outputs=st.integers(1, 3),
    steps=st.integers(1, 4),
    rounds=st.integers(0, 5),
    eta0=st.floats(0.01, 2.5),  # up to rates at which descent overshoots
)
def test_equals_training_the_linear_model(seed, features, outputs, steps, rounds, eta0):
    rng = np.random.default_rng(seed)
    jacobian = rng.normal(size=(9, outputs, features)) / features**0.5
    residual, clients = rng.normal(size=(9, outputs)), rng.integers(3, size=9)
    rows = jacobian.reshape(-1, features)
    dynamics = LinearDynamics(rows @ rows.T, residual, clients, eta0=eta0, local_steps=steps)

    def descend(theta, members, count):
        for _ in range(count):
            g = residual[members] + jacobian[members] @ theta
            theta = theta - eta0 * np.einsum("ekf,ek->f", jacobian[members], g) / len(g)
        return theta

    fedavg = np.zeros(features)
    for _ in range(rounds):
        fedavg = sum(
            np.mean(clients == i) * descend(fedavg, clients == i, steps) for i in set(clients)
        )
    pooled = descend(np.zeros(features), slice(None), rounds * steps)
    # Gradient flow is a linear differential equation in (θ, 1).
    generator = np.zeros((features + 1, features + 1))
    generator[:-1] = -eta0 / 9 * rows.T @ np.column_stack([rows, residual.ravel()])
    flow = scipy.linalg.expm(rounds * steps * generator)[:-1, -1]

    dynamics.fedavg(rounds + 1)  # going back afterwards must work too
    for method, theta in (
        (dynamics.fedavg, fedavg),
        (dynamics.centralized, pooled),
        (dynamics.flow, flow),
    ):
        np.testing.assert_allclose(rows.T @ method(rounds).ravel(), theta, rtol=1e-9, atol=1e-11)


def test_singular_kernel_warns_and_ends_at_least_squares(caplog):
    rng = np.random.default_rng(0)
    rows, residual = rng.normal(size=(8, 3)), rng.normal(size=(8, 1))
    dynamics = LinearDynamics(rows @ rows.T, residual, np.zeros(8), eta0=0.1, local_steps=2)
    expected = np.linalg.lstsq(rows, -residual, rcond=None)[0]
    np.testing.assert_allclose(rows.T @ dynamics.flow(np.inf), expected, atol=1e-12)
    assert "singular (5 of 8" in caplog.text


def test_a_kernel_shared_by_the_outputs_equals_its_kronecker_form():
    rng = np.random.default_rng(0)
    rows, residual = rng.normal(size=(6, 9)), rng.normal(size=(6, 3))
    small = rows @ rows.T / 9
    outputs = [
        apply_kernel(
            k, LinearDynamics(k, residual, np.arange(6) % 2, eta0=0.3, local_steps=3).fedavg(4)
        )
        for k in (small, np.kron(small, np.eye(3)))
    ]
    np.testing.assert_allclose(*outputs, atol=1e-13)
