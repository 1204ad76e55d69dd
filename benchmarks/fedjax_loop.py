"""FedJAX's own FedAvg on the FNN. In its favour, it computes no divergence from the mean.

It needs fedjax with jax==0.4.26, dm-haiku==0.0.12 and optax==0.2.2. Each line of standard input
is a case as JSON, or `round`; the answer is the seconds taken.
"""

from collections.abc import Callable

import fedjax
import haiku as hk
import jax
import numpy as np
from fedjax.algorithms import fed_avg

from benchmarks.serving import serve


def make_round(
    model: str, width_factor: int, shape: list[int], sizes: list[int], batch: int, rate: float
) -> Callable[[], None]:
    rng, key = np.random.default_rng(0), jax.random.PRNGKey(0)
    clients = []
    for i, size in enumerate(sizes):
        x, y = rng.standard_normal((size, *shape), np.float32), rng.integers(10, size=size)
        clients.append((b"%d" % i, fedjax.ClientDataset({"x": x, "y": y}), key))
    layers = [8 * width_factor, 8 * width_factor, 10]
    network = hk.transform(lambda x: hk.nets.MLP(layers)(hk.Flatten()(x)))

    def losses(params: object, rows: dict[str, jax.Array], key: jax.Array) -> jax.Array:
        logits = network.apply(params, key, rows["x"])
        return fedjax.metrics.unreduced_cross_entropy_loss(rows["y"], logits)

    algorithm = fed_avg.federated_averaging(
        fedjax.grad(losses),
        fedjax.optimizers.sgd(rate),
        fedjax.optimizers.sgd(1.0),
        fedjax.ShuffleRepeatBatchHParams(min(batch, max(sizes)), num_epochs=None, num_steps=5),
    )
    state = algorithm.init(network.init(key, x))

    def run_round() -> None:
        nonlocal state
        state, _ = algorithm.apply(state, clients)
        jax.block_until_ready(state.params)

    return run_round


if __name__ == "__main__":
    serve(make_round)
