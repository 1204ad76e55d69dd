"""What travels in a round. Each value of `--message` is one record here (docs/messages.md).

A compressed message works on θ as one flat vector. A client adds the error that it kept to its
change, sends a message of that sum v, and keeps what does not arrive.
"""

import abc
import math
from typing import NamedTuple

import numpy as np

from tff_wide import streams
from tff_wide.backend import tf
from tff_wide.data import FederatedData, anchor_count, cohort_size
from tff_wide.errors import UserError
from tff_wide.federated.values import ServerState, flattened, unflattened
from tff_wide.models import jacobians
from tff_wide.models.layer_kinds import is_a
from tff_wide.models.network import Network, Tensors, Weights
from tff_wide.models.size_counts import ModelSize
from tff_wide.settings import TrainingSettings

ITERATIONS = 4  # of conjugate gradients
_RIDGE = 1e-4  # of the preconditioner, as a share of its mean diagonal
_INDEX_BYTES = 4


class Cost(NamedTuple):
    """Of the exchange in a round, beside the local steps."""

    bytes: int
    flops: int = 0


class Message:
    """The weights themselves, and the base of the other messages.

    Attributes:
        pool: `ServerState.pool`, as arrays.
    """

    pool: tuple[np.ndarray, ...] = ()

    def __init__(self, network: Network, settings: TrainingSettings, data: FederatedData) -> None:
        self._network, self._settings = network, settings
        self._itemsize = np.dtype(network.dtype).itemsize
        self._statistics = sum(spec.shape.num_elements() for spec in network.spec.statistics)

    @property
    def shape(self) -> tuple[object, ...]:
        """What its graph takes from the data."""
        return ()

    def kept(self) -> Tensors:
        """`ServerState.kept` before round 1."""
        return ()

    def cost(self, size: ModelSize, missed: np.ndarray) -> Cost:
        """`missed` has, for each client that takes part, the rounds that it sat out before."""
        numbers = self._settings.method.traffic(size.parameters, self._statistics)
        return Cost(len(missed) * numbers * self._itemsize)


class Compressed(Message, abc.ABC):
    """Every client decodes each mean to the same step, and so keeps its own copy of θ.

    Attributes:
        sparse: A message is (values, indices) of a vector, and not a tensor to average.
    """

    sparse = False

    def common(self, state: ServerState) -> Tensors:
        """What all sides work out for themselves at a round's start, beside θ."""
        return ()

    @abc.abstractmethod
    def encode(self, weights: Weights, common: Tensors, v: tf.Tensor) -> Tensors:
        """A client's message."""

    @abc.abstractmethod
    def decode(
        self, weights: Weights, common: Tensors, mean: tf.Tensor, kept: Tensors
    ) -> tuple[tf.Tensor, Tensors]:
        """The step that the clients' mean message stands for, and the next `kept`."""

    @abc.abstractmethod
    def arrived(
        self, weights: Weights, common: Tensors, own: Tensors, step: tf.Tensor
    ) -> tf.Tensor:
        """The part of its v that a client need not keep."""

    @abc.abstractmethod
    def _bytes(self) -> int:
        """Of one message, up or down."""

    def _flops(self, size: ModelSize, clients: int, replays: int) -> int:
        """Of a round's clients, which also decode `replays` messages that they missed."""
        return 0

    def cost(self, size: ModelSize, missed: np.ndarray) -> Cost:
        """A client fetches the messages that it missed, or the state if that is less."""
        each = self._bytes() + self._statistics * self._itemsize
        vectors = 1 + self._settings.method.moments
        state = (vectors * size.parameters + self._statistics) * self._itemsize
        sent = 2 * each * len(missed) + np.minimum(missed * each, state).sum()
        replays = int(missed[missed * each <= state].sum())
        return Cost(int(sent), self._flops(size, len(missed), replays))


class TopK(Compressed):
    """The largest entries. The server cuts the mean likewise, and keeps an error of its own."""

    sparse = True

    @property
    def _count(self) -> int:
        return min(self._settings.message_size // 2, self._network.parameters)

    def kept(self) -> Tensors:
        return (tf.zeros([self._network.parameters], self._network.dtype),)

    def encode(self, weights: Weights, common: Tensors, v: tf.Tensor) -> Tensors:
        indices = tf.math.top_k(tf.abs(v), self._count, sorted=False).indices[:, tf.newaxis]
        return tf.gather_nd(v, indices), indices

    def decode(
        self, weights: Weights, common: Tensors, mean: tf.Tensor, kept: Tensors
    ) -> tuple[tf.Tensor, Tensors]:
        v = mean + kept[0]
        step = self.arrived(weights, common, self.encode(weights, common, v), v)
        return step, (v - step,)

    def arrived(
        self, weights: Weights, common: Tensors, own: Tensors, step: tf.Tensor
    ) -> tf.Tensor:
        return tf.scatter_nd(own[1], own[0], [self._network.parameters])

    def _bytes(self) -> int:
        return self._count * (self._itemsize + _INDEX_BYTES)


class Outputs(Compressed):
    """Jv: the change that v makes to the outputs on the round's anchors, to first order."""

    def __init__(self, network: Network, settings: TrainingSettings, data: FederatedData) -> None:
        super().__init__(network, settings, data)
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
        self.pool = () if data.x_anchors is None else (data.x_anchors,)
        dense = [layer for layer in network.plain_layers if is_a(layer, "Dense")]
        rest = [network.spec.trainable[i] for i in jacobians.unfactored(network, dense)]
        # Rows of J are dear, so where there are any, the outputs' sum stands in for each output.
        self._directions = (np.ones((1, outputs)) if rest else np.eye(outputs)) / math.sqrt(outputs)
        self._factor_numbers = sum(spec.shape.num_elements() for spec in rest) + sum(
            layer.kernel.shape[0] + len(self._directions) * layer.kernel.shape[1] for layer in dense
        )

    @property
    def shape(self) -> tuple[object, ...]:
        return self._anchors, self._sampled, len(self.pool)

    def kept(self) -> Tensors:
        """The seed of the anchors, which counts the rounds."""
        rng = streams.generator(self._settings.seed, streams.Stream.ANCHORS)
        return (tf.constant(rng.integers(2**62, size=2), tf.int64),)

    def common(self, state: ServerState) -> Tensors:
        """Fresh anchors; the Cholesky factor of their NTK, averaged over the outputs; its scale."""
        network, count, (seed,) = self._network, self._anchors, state.kept
        if state.pool:
            order = tf.random.stateless_uniform(tf.shape(state.pool[0])[:1], seed, alg="philox")
            x = tf.gather(state.pool[0], tf.math.top_k(order, count).indices)
        else:
            noise = tf.random.stateless_normal([count, *network.input_shape], seed, alg="philox")
            x = tf.cast(noise, network.dtype)

        def gram(rows: tf.Tensor) -> tf.Tensor:
            rows = tf.reshape(rows, [count, -1])
            return tf.matmul(rows, rows, transpose_b=True)

        directions = tf.constant(self._directions, network.dtype)
        dense, rows = jacobians.factors(network, state.weights, x, directions)
        kernel = tf.add_n([gram(h) * gram(delta) for h, delta in dense] + list(map(gram, rows)))
        kernel = tf.cast(kernel, tf.float64)
        scale = tf.reduce_mean(tf.linalg.diag_part(kernel)) + 1e-30
        factor = tf.linalg.cholesky(kernel + _RIDGE * scale * tf.eye(count, dtype=tf.float64))
        return x, factor, tf.cast(scale, network.dtype)

    def encode(self, weights: Weights, common: Tensors, v: tf.Tensor) -> Tensors:
        step = unflattened(v, weights.trainable)
        change = jacobians.push_forward(self._network, weights, common[0], step)[1]
        return (tf.ensure_shape(change, [self._anchors, self._network.outputs]),)

    def decode(
        self, weights: Weights, common: Tensors, mean: tf.Tensor, kept: Tensors
    ) -> tuple[tf.Tensor, Tensors]:
        return self._solve(weights, common, mean), (kept[0] + [0, 1],)

    def arrived(
        self, weights: Weights, common: Tensors, own: Tensors, step: tf.Tensor
    ) -> tf.Tensor:
        """With all clients in each round only the errors' mean matters, which spares a solve."""
        return self._solve(weights, common, own[0]) if self._sampled else step

    def _solve(self, weights: Weights, common: Tensors, u: tf.Tensor) -> tf.Tensor:
        """Jᵀ(JJᵀ)⁻¹u, the least step with those outputs, by preconditioned conjugate gradients."""
        (x, factor, scale), divide = common, tf.math.divide_no_nan
        # Where J has a low rank, rounding leaves a part of u that no step can give.
        damping = 1000 * np.finfo(self._network.dtype).eps.item() * scale

        def iterate(i: int, step: tf.Tensor, *parts: tf.Tensor) -> tuple[tf.Tensor, ...]:
            residual, direction, before = parts
            z = tf.cast(tf.linalg.cholesky_solve(factor, tf.cast(residual, tf.float64)), u.dtype)
            now = tf.reduce_sum(residual * z)
            direction = z + divide(now, before) * direction
            move = flattened(jacobians.pull_back(self._network, weights, x, direction))
            effect = self.encode(weights, common, move)[0] + damping * direction
            length = divide(now, 2 * (tf.nn.l2_loss(move) + damping * tf.nn.l2_loss(direction)))
            return i + 1, step + length * move, residual - length * effect, direction, now

        start = tf.zeros([self._network.parameters], u.dtype), u, tf.zeros_like(u), 0 * scale
        return tf.while_loop(lambda i, *_: i < ITERATIONS, iterate, (0, *start))[1]

    def _bytes(self) -> int:
        return self._anchors * self._network.outputs * self._itemsize

    def _flops(self, size: ModelSize, clients: int, replays: int) -> int:
        """A product with J or Jᵀ counts as three forward passes. Under sampling the server decodes
        too, so that a client can fetch θ."""
        count, passes = self._anchors, self._anchors * size.forward_flops
        kernel = (1 + len(self._directions)) * passes + 2 * count**2 * self._factor_numbers
        solve = ITERATIONS * (6 * passes + 2 * count**2 * self._network.outputs)
        decodings = clients + replays + self._sampled
        own = 3 * passes + solve * self._sampled
        return int(clients * own + decodings * (kernel + count**3 // 3 + solve))


_MESSAGES = {"weights": Message, "top_k": TopK, "outputs": Outputs}


def message_of(network: Network, settings: TrainingSettings, data: FederatedData) -> Message:
    """The record of `--message`. It refuses a model that does not suit it."""
    return _MESSAGES[settings.message if settings.compresses else "weights"](
        network, settings, data
    )
