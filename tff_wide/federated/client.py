"""What a client needs for Eq. 5: the gradient of each step, and the loop over its steps."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tff_wide.algorithms import Vector
from tff_wide.backend import tf
from tff_wide.federated.batches import Batch, Batches
from tff_wide.federated.parts import Parts
from tff_wide.federated.values import Broadcast, ClientData, ClientResult, Layout, norm, pair
from tff_wide.models.layer_kinds import is_a
from tff_wide.models.network import Network, Tensors, Weights
from tff_wide.settings import StepSettings

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


class Carry(NamedTuple):
    """What passes from one step to the next, beside θ."""

    index: tf.Tensor  # of the step, from 0
    statistics: Tensors
    moments: tuple[Tensors, ...]  # of momentum or Adam, from zero in each round
    loss: tf.Tensor  # summed over the steps


Step = Callable[[Vector, Carry], tuple[Vector, Carry]]


@dataclasses.dataclass
class ClientSide:
    """What is alike at all clients.

    Attributes:
        fixed_shape: See `Batches`.
        only: The indices of the only tensors of θ to train. The model then runs as in inference.
        state, received, report: The layouts of the transform's values.
    """

    network: Network
    settings: StepSettings
    parts: Parts
    fixed_shape: bool = False
    only: Sequence[int] | None = None

    def __post_init__(self) -> None:
        dtype = self.network.dtype
        self.state = Layout("the client's next state, like its first,", dtype)
        self.received = Layout("what the server sends", dtype)
        self.report = Layout("the client's report", dtype)


class LocalTraining:
    """One client in one round."""

    def __init__(self, side: ClientSide, sent: Broadcast, data: ClientData) -> None:
        self._side, self._settings, self._data = side, side.settings, data
        self._transform, self._sent = side.parts.algorithm.client, sent.weights.trainable
        self._batches = Batches(
            data, side.settings, side.fixed_shape, bool(side.parts.private_gradient)
        )
        self._trained = side.only or range(len(self._sent))
        start = sent.weights._replace(trainable=tuple(self._sent[i] for i in self._trained))
        self._client = data.view(
            sent._replace(weights=start),
            _effective_steps(side.settings.momentum, data.steps, data.y.dtype),
            side.state.nested(data.memory.transform),
            side.received.nested(sent.received),
        )
        self._vector = Layout.like("a gradient or a change", self._client.start, data.y.dtype)
        self.rate = self._client.rate

    def gradient(self, theta: Vector, carry: Carry) -> tuple[Vector, Carry]:
        """∇Φᵢ(θ) on the next batch; then clipping, decay, the algorithm's term and momentum."""
        settings, batch = self._settings, self._batches[carry.index]
        seed = self._data.seed + tf.cast(carry.index, tf.int64)

        def gradient_at(weights: Vector) -> tuple[Vector, tf.Tensor, Tensors]:
            gradient, loss, statistics = self._loss_gradient(weights, carry.statistics, batch, seed)
            if settings.clip_norm:
                gradient *= settings.clip_norm / tf.maximum(norm(gradient), settings.clip_norm)
            if settings.weight_decay:
                gradient += settings.weight_decay * weights
            return gradient, loss, statistics

        gradient, loss, statistics = gradient_at(theta)
        client = self._client._replace(
            weights=theta,
            change=theta - self._client.start,
            statistics=Vector(statistics),
            seed=seed,
            loss=loss,
            gradient_at=lambda weights: gradient_at(self._vector.checked(weights))[0],
        )
        gradient = self._vector.checked(self._transform.apply(gradient, client))
        gradient, moments = _optimized(settings, gradient, carry)
        return gradient, Carry(carry.index + 1, statistics, moments, carry.loss + loss)

    def _loss_gradient(
        self, theta: Vector, statistics: Tensors, batch: Batch, seed: tf.Tensor
    ) -> tuple[Vector, tf.Tensor, Tensors]:
        """∇Φᵢ, Φᵢ with the model's own penalties, and BatchNorm's next statistics."""
        trained = dict(zip(self._trained, theta, strict=True))
        weights = Weights(tuple(trained.get(i, w) for i, w in enumerate(self._sent)), statistics)
        if private := self._side.parts.private_gradient:
            gradient = private(weights, batch, self._client._replace(seed=seed), self._data)
            return self._vector.checked(gradient), 0 * self.rate, statistics
        with tf.GradientTape() as tape:
            tape.watch(theta.tensors)
            forward = self._side.network.train(weights, batch.x, None if self._side.only else seed)
            client = self._client._replace(
                weights=theta, change=theta - self._client.start, seed=seed
            )
            losses = self._side.parts.loss(batch.y, forward.outputs, client)
            loss = tf.reduce_sum(losses * batch.weights)
            loss += 0 if forward.penalty is None else forward.penalty
        gradient = tape.gradient(loss, theta.tensors, unconnected_gradients="zero")
        return self._vector.checked(gradient), loss, forward.statistics

    def repeat(self, step: Step) -> ClientResult:
        """Takes the round's steps, and returns what the client sends and keeps."""
        side, client, steps = self._side, self._client, self._data.steps
        begun = self._transform.begin(client)
        theta, statistics = pair(begun, "begin must return the weights and the statistics")
        count = 2 if self._settings.adam else int(self._settings.momentum > 0)
        moments = (tuple(map(tf.zeros_like, client.start)),) * count

        def body(theta: Tensors, carry: Carry) -> tuple[Tensors, Carry]:
            moved, carry = step(Vector(theta), carry)
            return moved.tensors, carry

        if any(is_a(layer, "MaxPooling2D") for layer in side.network.layers):
            # oneDNN takes over a pool's gradient only if it meets the pool first, which inside a
            # loop's cycle is chance. A function that is not inlined has no cycle.
            body = tf.function(body, autograph=False, experimental_attributes={"_noinline": True})
        tensors, last = tf.while_loop(
            lambda _, carry: carry.index < steps,
            body,
            (self._vector.flat(theta), Carry(0, tuple(statistics), moments, 0 * client.rate)),
            parallel_iterations=1,
        )
        client = client._replace(
            weights=Vector(tensors),
            change=Vector(tensors) - client.start,
            statistics=Vector(last.statistics),
            seed=client.seed - 2,
            loss=last.loss / tf.cast(steps, last.loss.dtype),
        )
        state = side.state.flat(self._transform.finish(client))
        report = side.report.flat(self._transform.report(client, side.state.nested(state)))
        report = (Vector(report) * client.share).tensors
        change = client.change.tensors
        return ClientResult(change, last.statistics, client.steps, client.loss, report, state)


def _optimized(
    settings: StepSettings, gradient: Vector, carry: Carry
) -> tuple[Vector, tuple[Tensors, ...]]:
    """What momentum or Adam (Kingma and Ba, 2015) makes of a gradient, and its next moments."""
    moments = list(map(Vector, carry.moments))
    if settings.adam:
        first = _BETA1 * moments[0] + (1 - _BETA1) * gradient
        second = _BETA2 * moments[1] + (1 - _BETA2) * gradient * gradient
        bias1, bias2 = (
            tf.cast(1 - _power(beta, carry.index + 1), carry.loss.dtype)
            for beta in (_BETA1, _BETA2)
        )
        direction = first / bias1 / ((second / bias2).map(tf.sqrt) + _EPSILON)
        return direction, (first.tensors, second.tensors)
    if settings.momentum:
        velocity = settings.momentum * moments[0] + gradient
        return velocity, (velocity.tensors,)
    return gradient, ()


def _effective_steps(momentum: float, steps: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """aᵢ of Wang et al. (2020): how many times ηg a client moves under a constant gradient g."""
    count = tf.cast(steps, tf.float64)
    if momentum:
        count = (count - momentum * (1 - _power(momentum, steps)) / (1 - momentum)) / (1 - momentum)
    return tf.cast(count, dtype)


def _power(base: float, exponent: tf.Tensor) -> tf.Tensor:
    return tf.pow(tf.constant(base, tf.float64), tf.cast(exponent, tf.float64))
