"""FedAvg in JAX, doing the work of our round. It needs only jax.

An FNN's round is one jitted call. The other models jit each step, since XLA's convolutions
are many times slower inside a compiled loop. A small client's batch is filled up and masked.

Each line of standard input is a case as JSON, or `round`; the answer is the seconds taken.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.serving import serve

_STEPS = 5
_MOST_STACKED = 10**5  # parameters up to which all clients in one product are faster than a loop

Params = list[jax.Array]
Averaged = tuple[Params, jax.Array]


def shapes_of(model: str, k: int, inputs: int) -> list[tuple[int, ...]]:
    def dense(*sizes: int) -> list[tuple[int, ...]]:
        return [shape for m, n in itertools.pairwise((*sizes, 10)) for shape in ((m, n), (n,))]

    if model == "fnn":
        return dense(inputs, 8 * k, 8 * k)
    if model == "cnn":
        convolutions = [(5, 5, 3, 6 * k), (6 * k,), (5, 5, 6 * k, 16 * k), (16 * k,)]
        return convolutions + dense(400 * k, 120 * k, 84 * k)
    c = 16 * k
    norm, shortcut = [(c,), (c,)], (1, 1, c, c)
    block = [*norm, (3, 3, c, c)] * 2
    return [(3, 3, 3, c), *block, *block, shortcut, *block, shortcut, *norm, *dense(c)]


def forward(model: str, params: Params, x: jax.Array) -> jax.Array:
    """The logits. In its favour, BatchNorm keeps no running statistics."""
    weights = iter(params)

    def convolve(x: jax.Array, stride: int = 1, padding: str = "SAME") -> jax.Array:
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, next(weights), (stride, stride), padding, dimension_numbers=layout
        )

    def activate(x: jax.Array) -> jax.Array:
        return jax.nn.relu(jax.nn.standardize(x, (0, 1, 2)) * next(weights) + next(weights))

    if model == "resnet":
        x = convolve(x)
        for stride in (1, 2, 2):
            activated = activate(x)
            branch = convolve(activate(convolve(activated, stride)))
            x = branch + (x if stride == 1 else convolve(activated, stride))
        return activate(x).mean((1, 2)) @ next(weights) + next(weights)
    for _ in range(2 if model == "cnn" else 0):
        x = convolve(x, padding="VALID")
        count, side, _, channels = x.shape
        pooled = x.reshape(count, side // 2, 2, side // 2, 2, channels).max((2, 4))
        x = jax.nn.relu(pooled + next(weights))
    x = x.reshape(len(x), -1)
    for _ in range(2):
        x = jax.nn.relu(x @ next(weights) + next(weights))
    return x @ next(weights) + next(weights)


@jax.jit
def average(local: Params, shares: np.ndarray) -> Averaged:
    """The mean of the clients' stacked weights, and their divergence from it."""
    mean = [jnp.tensordot(shares, w, 1) for w in local]
    squares = [((w - m) ** 2).reshape(len(w), -1).sum(1) for w, m in zip(local, mean, strict=True)]
    return mean, shares @ jnp.sqrt(sum(squares))


def make_round(
    model: str, width_factor: int, shape: list[int], sizes: list[int], batch: int, rate: float
) -> Callable[[], float]:
    rng, examples, batch = np.random.default_rng(0), sum(sizes), min(batch, max(sizes))
    shares, starts = np.array(sizes, np.float32) / examples, np.cumsum([0, *sizes]).tolist()
    x = jnp.asarray(rng.standard_normal((examples, *shape), np.float32))
    y = jax.nn.one_hot(rng.integers(10, size=examples), 10)
    server = [
        jnp.asarray(rng.standard_normal(s, np.float32) / math.sqrt(math.prod(s[:-1])))
        for s in shapes_of(model, width_factor, math.prod(shape))
    ]
    stacked = model == "fnn" and sum(w.size for w in server) <= _MOST_STACKED

    @jax.jit
    def step(params: Params, x: jax.Array, y: jax.Array, rows: jax.Array) -> Params:
        def loss(params: Params) -> jax.Array:
            terms = y[rows] * jax.nn.log_softmax(forward(model, params, x[rows]))
            return -terms.sum(1).mean(where=rows >= 0)

        return [w - rate * g for w, g in zip(params, jax.grad(loss)(params), strict=True)]

    @jax.jit
    def whole(start: Params, x: jax.Array, y: jax.Array, plan: np.ndarray) -> Averaged:
        def client(batches: jax.Array) -> Params:
            return jax.lax.scan(lambda w, rows: (step(w, x, y, rows), None), start, batches)[0]

        return average(jax.vmap(client)(plan) if stacked else jax.lax.map(client, plan), shares)

    def stepwise(start: Params, x: jax.Array, y: jax.Array, plan: np.ndarray) -> Averaged:
        local = [functools.reduce(lambda w, rows: step(w, x, y, rows), own, start) for own in plan]
        return average([jnp.stack(weights) for weights in zip(*local, strict=True)], shares)

    one_round = whole if model == "fnn" else stepwise

    def run_round() -> float:
        plan = np.full((len(sizes), _STEPS, batch), -1, np.int32)
        for rows, size, start in zip(plan, sizes, starts, strict=False):
            if size <= batch:
                rows[:, :size] = np.arange(start, start + size)
                continue
            for done in range(0, _STEPS, size // batch):  # a pass, without replacement
                part = rows[done : done + size // batch]
                part[:] = start + rng.choice(size, part.shape, replace=False)
        server[:], divergence = one_round(server, x, y, plan)
        return float(divergence)

    return run_round


if __name__ == "__main__":
    serve(make_round)
