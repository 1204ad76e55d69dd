"""The compressed values of `--message`, as aggregators with their costs (docs/messages.md).

A message works on θ as one flat vector. A client adds the error that it kept to its change, sends
a message of that sum v, and keeps what does not arrive. Every client decodes each mean to the same
step, and so keeps its own copy of θ; the simulation has one copy, at the server.
"""

import math

import numpy as np

from tff_wide.algorithms import Aggregator, Client, Server, State, Vector
from tff_wide.backend import tf
from tff_wide.data import FederatedData, anchor_count, cohort_size
from tff_wide.errors import UserError
from tff_wide.federated.values import flattened, unflattened
from tff_wide.models import jacobians
from tff_wide.models.layer_kinds import is_a
from tff_wide.models.network import Network, Tensors, Weights
from tff_wide.settings import TrainingSettings

ITERATIONS = 4  # of conjugate gradients
_RIDGE = 1e-4  # of the preconditioner, as a share of its mean diagonal


def _no_error(server: Server) -> tf.Tensor:
    return tf.zeros_like(flattened(server.weights))


def _owed(client: Client) -> tf.Tensor:
    """v: a client's change, and what has not arrived of its earlier ones."""
    return flattened(client.change) + client.state


class TopK:
    """The largest entries. The server cuts the mean likewise, and keeps an error of its own.

    Attributes:
        shape: What its graph takes from the data.
    """

    shape: tuple[object, ...] = ()

    def __init__(self, network: Network, settings: TrainingSettings) -> None:
        self._length = network.parameters
        self._count = min(settings.message_size // 2, self._length)
        self.aggregator = Aggregator(
            init=_no_error,
            encode=lambda client: self._largest(_owed(client)),
            combine=lambda sent, shares: self._whole(sent[0] * shares[:, tf.newaxis], sent[1]),
            apply=self._decode,
            init_client=_no_error,
            finish=lambda client, message, _: _owed(client) - self._whole(*message),
            hides_changes=True,
        )

    def _largest(self, v: tf.Tensor) -> Tensors:
        indices = tf.math.top_k(tf.abs(v), self._count, sorted=False).indices
        return tf.gather(v, indices), indices

    def _whole(self, values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        """The vector with these entries. Those with one index are added."""
        return tf.scatter_nd(indices[..., tf.newaxis], values, [self._length])

    def _decode(self, mean: tf.Tensor, error: tf.Tensor, server: Server) -> tuple[Vector, State]:
        v = mean + error
        step = self._whole(*self._largest(v))
        return Vector(unflattened(step, server.weights)), v - step

    def flops(self, forward_flops: int, clients: int, replays: int) -> int:
        """Of coding at a round's clients, which also decode `replays` messages that they missed."""
        return 0


class Outputs:
    """Jv: the change that v makes to the outputs on the round's anchors, to first order."""

    def __init__(self, network: Network, settings: TrainingSettings, data: FederatedData) -> None:
        self._network = network
        self._anchors, outputs = anchor_count(data, settings), network.outputs
        self._sampled = cohort_size(data, settings) < np.count_nonzero(data.sizes)
        if not self._anchors:
            raise UserError(
                f"--message=outputs needs a --message_size of at least the model's {outputs} "
                f"outputs, not {settings.message_size}.",
                "unsuited_message",
            )
        if data.x_anchors is None and any(is_a(layer, "Embedding") for layer in network.layers):
            raise UserError(
                "--message=outputs cannot take noise as anchors for a model of token ids. Give "
                "--anchors=validation, or the path of unlabelled rows.",
                "unsuited_message",
            )
        dense = [layer for layer in network.plain_layers if is_a(layer, "Dense")]
        rest = [network.spec.trainable[i] for i in jacobians.unfactored(network, dense)]
        # Rows of J are dear, so where there are any, the outputs' sum stands in for each output.
        self._directions = (np.ones((1, outputs)) if rest else np.eye(outputs)) / math.sqrt(outputs)
        self._factor_numbers = sum(spec.shape.num_elements() for spec in rest) + sum(
            layer.kernel.shape[0] + len(self._directions) * layer.kernel.shape[1] for layer in dense
        )
        self.shape = self._anchors, self._sampled
        self.aggregator = Aggregator(
            init=lambda server: data.x_anchors,
            send=self._common,
            encode=lambda client: self._jv(_start(client), client.received[0], _owed(client)),
            apply=self._decode,
            init_client=_no_error,
            finish=self._keep,
            hides_changes=True,
        )

    def _common(self, pool: tf.Tensor | None, server: Server) -> Tensors:
        """What all sides work out for themselves: fresh anchors, the Cholesky factor of their NTK
        averaged over the outputs, that kernel's scale, and the statistics that it was taken at."""
        network, count, seed = self._network, self._anchors, server.seed
        if pool is not None:
            order = tf.random.stateless_uniform(tf.shape(pool)[:1], seed, alg="philox")
            x = tf.gather(pool, tf.math.top_k(order, count).indices)
        else:
            noise = tf.random.stateless_normal([count, *network.input_shape], seed, alg="philox")
            x = tf.cast(noise, network.dtype)

        def gram(rows: tf.Tensor) -> tf.Tensor:
            rows = tf.reshape(rows, [count, -1])
            return tf.matmul(rows, rows, transpose_b=True)

        directions = tf.constant(self._directions, network.dtype)
        dense, rows = jacobians.factors(network, _weights(server), x, directions)
        kernel = tf.add_n([gram(h) * gram(delta) for h, delta in dense] + list(map(gram, rows)))
        kernel = tf.cast(kernel, tf.float64)
        scale = tf.reduce_mean(tf.linalg.diag_part(kernel)) + 1e-30
        factor = tf.linalg.cholesky(kernel + _RIDGE * scale * tf.eye(count, dtype=tf.float64))
        return x, factor, tf.cast(scale, network.dtype), server.statistics

    def _jv(self, weights: Weights, x: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
        step = unflattened(v, weights.trainable)
        change = jacobians.push_forward(self._network, weights, x, step)[1]
        return tf.ensure_shape(change, [self._anchors, self._network.outputs])

    def _decode(self, mean: tf.Tensor, pool: State, server: Server) -> tuple[Vector, State]:
        step = self._solve(_weights(server), server.sent, mean)
        return Vector(unflattened(step, server.weights)), pool

    def _keep(self, client: Client, message: tf.Tensor, step: Vector) -> tf.Tensor:
        """With all clients in each round only the errors' mean matters, which spares a solve."""
        if self._sampled:
            return _owed(client) - self._solve(_start(client), client.received, message)
        return _owed(client) - flattened(step)

    def _solve(self, weights: Weights, common: Tensors, u: tf.Tensor) -> tf.Tensor:
        """Jᵀ(JJᵀ)⁻¹u, the least step with those outputs, by preconditioned conjugate gradients."""
        (x, factor, scale, _), divide = common, tf.math.divide_no_nan
        # Where J has a low rank, rounding leaves a part of u that no step can give.
        damping = 1000 * np.finfo(self._network.dtype).eps.item() * scale

        def iterate(i: int, step: tf.Tensor, *parts: tf.Tensor) -> tuple[tf.Tensor, ...]:
            residual, direction, before = parts
            z = tf.cast(tf.linalg.cholesky_solve(factor, tf.cast(residual, tf.float64)), u.dtype)
            now = tf.reduce_sum(residual * z)
            direction = z + divide(now, before) * direction
            move = flattened(jacobians.pull_back(self._network, weights, x, direction))
            effect = self._jv(weights, x, move) + damping * direction
            length = divide(now, 2 * (tf.nn.l2_loss(move) + damping * tf.nn.l2_loss(direction)))
            return i + 1, step + length * move, residual - length * effect, direction, now

        start = tf.zeros([self._network.parameters], u.dtype), u, tf.zeros_like(u), 0 * scale
        return tf.while_loop(lambda i, *_: i < ITERATIONS, iterate, (0, *start))[1]

    def flops(self, forward_flops: int, clients: int, replays: int) -> int:
        """A product with J or Jᵀ counts as three forward passes. Under sampling the server decodes
        too, so that a client can fetch θ."""
        count, passes = self._anchors, self._anchors * forward_flops
        kernel = (1 + len(self._directions)) * passes + 2 * count**2 * self._factor_numbers
        solve = ITERATIONS * (6 * passes + 2 * count**2 * self._network.outputs)
        decodings = clients + replays + self._sampled
        encoding = 3 * passes + solve * self._sampled
        return int(clients * encoding + decodings * (kernel + count**3 // 3 + solve))


def _weights(server: Server) -> Weights:
    return Weights(server.weights.tensors, server.statistics.tensors)


def _start(client: Client) -> Weights:
    return Weights(client.start.tensors, client.received[-1].tensors)


def message_of(
    network: Network, settings: TrainingSettings, data: FederatedData
) -> TopK | Outputs | None:
    """Returns `--message`, or None for the weights. It refuses a model that does not suit it."""
    if settings.sends_outputs:
        return Outputs(network, settings, data)
    return TopK(network, settings) if settings.compresses else None
