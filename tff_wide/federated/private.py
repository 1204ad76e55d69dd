"""The round's parts under `--epsilon`: a clipped and noised gradient, or such an aggregator."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

from tff_wide.algorithms import MEAN, Aggregator, Client, ClientTransform, Server, State, Vector
from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.federated.batches import Batch
from tff_wide.federated.parts import Parts
from tff_wide.federated.values import ClientData, Layout, each, norm
from tff_wide.models import jacobians
from tff_wide.models.layer_kinds import is_made_of
from tff_wide.models.network import Network, Tensors, Weights
from tff_wide.settings import TrainingSettings

_BY_EXAMPLE = {"InputLayer", "Flatten", "Reshape", "Dense", "Dropout", "GaussianNoise"}
_BY_EXAMPLE |= {"Activation", "ReLU", "LeakyReLU", "Softmax", "Add", "Concatenate"}
_Losses = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def require_no_statistics(network: Network) -> None:
    if network.spec.statistics:
        raise UserError(
            "--epsilon does not go with BatchNormalization, whose statistics mix examples and get "
            "no noise. Use LayerNormalization, GroupNormalization or --normalization=group.",
            "voids_privacy",
        )


def for_examples(parts: Parts, network: Network, settings: TrainingSettings) -> Parts:
    """DP-SGD (Abadi et al., 2016) at each client. All that follows a step sees only its result."""
    is_dense = is_made_of(network.model, _BY_EXAMPLE) and not network.penalized
    is_dense = is_dense and not jacobians.unfactored(network, network.plain_layers)
    clipped_sum = functools.partial(_by_layer if is_dense else _one_by_one, network)

    def gradient(weights: Weights, batch: Batch, client: Client, data: ClientData) -> Vector:
        def losses(targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
            return parts.loss(targets, outputs, client)

        # The clip and the weights carry the division by the expected size, which saves a pass.
        expected = tf.minimum(data.examples, settings.batch_size or data.examples)
        clip, (multiplier,) = settings.privacy_clip / expected, data.noise
        total = Vector(clipped_sum(weights, batch, losses, client.seed, clip, 1 / expected))
        return total + _noise(total, client.seed, multiplier * clip)

    algorithm = parts.algorithm
    if parts.sources:
        blinded = {name: _blinded(getattr(algorithm, name)) for name in ("client", "aggregator")}
        algorithm = dataclasses.replace(algorithm, **blinded)
    return dataclasses.replace(parts, algorithm=algorithm, private_gradient=gradient)


def _by_layer(
    network: Network,
    weights: Weights,
    batch: Batch,
    losses: _Losses,
    seed: tf.Tensor,
    clip: tf.Tensor,
    share: tf.Tensor,
) -> Tensors:
    """An example's gradient of a Dense layer is h δᵀ, whose norm is ‖h‖ ‖δ‖."""
    layers = network.plain_layers
    with tf.GradientTape() as tape, jacobians.recording(layers, tape) as (inputs, preactivations):
        outputs = network.train(weights, batch.x, seed).outputs
        total = tf.reduce_sum(losses(batch.y, outputs) * (batch.weights * share))
    slopes = tape.gradient(total, list(preactivations.values()), unconnected_gradients="zero")
    deltas = dict(zip(preactivations, slopes, strict=True))
    squares = [
        (_squares(inputs[layer]) + int(layer.use_bias)) * _squares(deltas[layer])
        for layer in layers
    ]
    factors = clip / tf.maximum(tf.sqrt(tf.add_n(squares)), clip)
    sums: dict[int, tf.Tensor] = {}
    for layer in layers:
        delta = deltas[layer] * factors[:, tf.newaxis]
        both = tf.matmul(inputs[layer], delta, transpose_a=True), tf.reduce_sum(delta, axis=0)
        sums |= dict(zip(map(network.index, layer.trainable_weights), both, strict=False))
    return tuple(sums[i] for i in range(len(sums)))


def _squares(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(rows), axis=1)


def _one_by_one(
    network: Network,
    weights: Weights,
    batch: Batch,
    losses: _Losses,
    seed: tf.Tensor,
    clip: tf.Tensor,
    share: tf.Tensor,
) -> Tensors:
    """For any layers. The model's own penalty is clipped with each example's loss."""

    def add(i: tf.Tensor, total: Tensors) -> tuple[tf.Tensor, Tensors]:
        x, y, weight = (tf.gather(tensor, [i]) for tensor in batch)
        with tf.GradientTape() as tape:
            tape.watch(weights.trainable)
            forward = network.train(weights, x, seed + tf.cast(i, tf.int64) * [0, 2**32])
            loss = losses(y, forward.outputs) * weight
            loss += 0 if forward.penalty is None else forward.penalty * tf.sign(weight)
        slopes = tape.gradient(loss, weights.trainable, share[tf.newaxis], "zero")
        return i + 1, (
            Vector(total) + _clipped(Vector(map(tf.convert_to_tensor, slopes)), clip)
        ).tensors

    zero, count = each(tf.zeros_like, weights.trainable), tf.shape(batch.y)[0]
    return tf.while_loop(lambda i, _: i < count, add, (0, zero), parallel_iterations=1)[1]


def for_clients(parts: Parts, settings: TrainingSettings, noise: float, filled: float) -> Parts:
    """DP-FedAvg (McMahan et al., 2018). A round is filled up with clients that take no step.

    Args:
        parts: Those without privacy.
        settings: The run's.
        noise: The deviation of the noise on the mean change.
        filled: The clients of a filled round, for each one that is expected to take part.
    """
    algorithm, transform = parts.algorithm, parts.algorithm.client
    if algorithm.aggregator is not MEAN or transform.report is not ClientTransform.report:
        raise UserError(
            f"--privacy_unit=client does not go with --algorithm={settings.algorithm}, whose own "
            "aggregator or report has an unknown sensitivity. Use --privacy_unit=example.",
            "voids_privacy",
        )

    def encode(client: Client) -> Vector:
        return _clipped(client.change, settings.privacy_clip) * tf.sign(client.steps)

    def apply(mean: Vector, state: State, server: Server) -> tuple[Vector, State]:
        return mean * state[1] + _noise(mean, server.seed, state[0]), state

    def finish(client: Client) -> State:
        layout = Layout("the client's next state, like its first,", client.rate.dtype)
        states = layout.flat(client.state), layout.flat(transform.finish(client))
        return layout.nested(each(lambda old, new: tf.where(client.steps > 0, new, old), *states))

    # Both numbers are a state, so that one graph serves every budget.
    aggregator = Aggregator(
        init=lambda _: (noise, filled), encode=encode, apply=apply, hides_changes=True
    )
    client = dataclasses.replace(transform, finish=finish)
    algorithm = dataclasses.replace(algorithm, client=client, aggregator=aggregator)
    return dataclasses.replace(parts, algorithm=algorithm)


def _clipped(vector: Vector, clip: float | tf.Tensor) -> Vector:
    return vector * (clip / tf.maximum(norm(vector), clip))


def _noise(like: Vector, seed: tf.Tensor, deviation: tf.Tensor) -> Vector:
    """By Box and Muller's method, which in whole tensors takes half of TensorFlow's own time."""
    sizes = [tensor.shape.num_elements() for tensor in like]
    seeds = (tf.add(seed, [i << 40, 0]) for i in (1, 2))  # far from those that other draws take
    uniform = functools.partial(tf.random.stateless_uniform, dtype=deviation.dtype, alg="philox")
    first, second = (uniform([sum(sizes) // 2 + 1], one) for one in seeds)
    radii, angles = tf.sqrt(tf.math.log(1 - first) * (-2 * deviation**2)), math.tau * second
    normal = tf.concat([radii * tf.sin(angles), radii * tf.cos(angles)], axis=0)
    return Vector(map(tf.reshape, tf.split(normal, [*sizes, -1]), (t.shape for t in like)))


class _Withheld:
    """In place of what a part would learn of the rows with no noise. Any use of it fails."""

    def __repr__(self) -> str:
        return "--epsilon withholds client.loss, class_counts and gradient_at, which have no noise"

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(f"{self!r}.")

    __call__ = __array__ = __getitem__ = __neg__ = __pow__ = __gt__ = __lt__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = _refuse


def _blind(value: Any) -> Any:
    withheld: Any = dict.fromkeys(("loss", "class_counts", "gradient_at"), _Withheld())
    return value._replace(**withheld) if isinstance(value, Client) else value


def _blinded(part: Any) -> Any:
    """A part whose functions get a `_blind` client."""
    if part is MEAN or not isinstance(part, ClientTransform | Aggregator):
        return part

    def blinded(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: function(*map(_blind, arguments))

    functions: Any = {name: blinded(f) for name, f in vars(part).items() if callable(f)}
    return dataclasses.replace(part, **functions)
