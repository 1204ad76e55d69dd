"""A client's local steps (Eq. 5).

A step is θ ← θ − η (clip(∇Φᵢ) + λθ + μ(θ − θ_start) + c − cᵢ), with FedProx's μ and SCAFFOLD's
controls. To pass over wide weights as seldom as possible it is computed as
keep · θ − η clip(∇Φᵢ) + offset, and a term that an algorithm lacks is not in its graph.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from tff_wide.backend import tf
from tff_wide.federated import factored, losses
from tff_wide.federated.factored import FactoredKernel
from tff_wide.federated.values import ClientData, ClientResult, each
from tff_wide.models.network import Network, Tensors, Weights, observed
from tff_wide.settings import TrainingSettings


class _Local(NamedTuple):
    """A client's model between steps. Keys are indices in θ, each in one of the two dicts."""

    tensors: dict[int, tf.Tensor]
    kernels: dict[int, FactoredKernel]
    statistics: Tensors


class ClientUpdate:
    """(global weights, SCAFFOLD's c, a client's data) → that client after τ steps.

    `largest_batch`, where it is known, lets wide kernels be factored (see `factored`).
    """

    def __init__(
        self, network: Network, settings: TrainingSettings, largest_batch: int | None = None
    ) -> None:
        self._network, self._settings = network, settings
        self._rate = settings.rate(network.width)
        self._pull = self._rate * settings.method.pull(settings.options)
        self._keep = 1 - self._rate * settings.weight_decay - self._pull
        self._pools = any(isinstance(x, tf.keras.layers.MaxPool2D) for x in network.layers)
        self._factored = {}
        if largest_batch and settings.algorithm != "scaffold":  # its offset has full rank
            self._factored = factored.factored_layers(network, settings.local_steps * largest_batch)

    def __call__(self, start: Weights, control: Tensors, data: ClientData) -> ClientResult:
        steps, theta = self._settings.local_steps, dict(enumerate(start.trainable))
        offset: Tensors = ()
        if self._pull:
            offset = each(lambda w: w * self._pull, start.trainable)
        elif control:
            offset = each(lambda own, c: (own - c) * self._rate, data.control, control)

        kernels = {i: FactoredKernel.unchanged(theta.pop(i)) for i in self._factored}
        local = _Local(theta, kernels, start.statistics)
        shapes = tf.nest.map_structure(
            lambda t: tf.TensorShape([n or None for n in t.shape]), local
        )
        step = functools.partial(self._step, start, offset, data)
        if self._pools:
            # oneDNN takes over a pool's gradient only if it meets the pool first, which inside a
            # loop's cycle is chance. A function that is not inlined has no cycle.
            step = tf.function(step, autograph=False, experimental_attributes={"_noinline": True})
        _, local = tf.while_loop(
            lambda index, _: index < steps,
            lambda index, local: (index + 1, step(index, local)),
            (0, local),
            shape_invariants=(tf.TensorShape([]), shapes),
            parallel_iterations=1,
        )
        change = tuple(
            local.kernels[i].change(w, scaled=self._keep != 1)
            if i in local.kernels
            else local.tensors[i] - w
            for i, w in enumerate(start.trainable)
        )
        if control:  # SCAFFOLD's option II: cᵢ ← cᵢ − c + (θ_start − θ_end) / τη
            control = each(lambda o, d: (o - d / steps) / self._rate, offset, change)
        return ClientResult(change, local.statistics, control)

    def _step(
        self, start: Weights, offset: Tensors, data: ClientData, index: tf.Tensor, local: _Local
    ) -> _Local:
        batch = index % tf.shape(data.x)[0]
        x, y = data.x[batch], data.y[batch]
        inputs, products = {}, {}

        def factored_dense(layer: Any, h: tf.Tensor, _: Callable[[], Any]) -> tf.Tensor:
            i = next(i for i, candidate in self._factored.items() if candidate is layer)
            inputs[i], products[i] = h, local.kernels[i].multiply(start.trainable[i], h)
            tape.watch(products[i])
            return layer.activation(products[i] + layer.bias if layer.use_bias else products[i])

        theta = tuple(local.tensors.get(i, w) for i, w in enumerate(start.trainable))
        with tf.GradientTape() as tape, observed(list(self._factored.values()), factored_dense):
            tape.watch(local.tensors)
            seed = data.seed + tf.cast(index, tf.int64)
            outputs, statistics = self._network.train(Weights(theta, local.statistics), x, seed)
        # η ∇Φᵢ = J (η g / |batch|): the rate is applied to the small residual.
        residual = losses.residual(self._settings.loss or "cross_entropy", outputs, y)
        residual *= self._rate / tf.cast(tf.shape(y)[0], y.dtype)
        descent = tape.gradient(outputs, local.tensors | products, residual, "zero")
        descent = self._clipped({i: tf.convert_to_tensor(d) for i, d in descent.items()}, inputs)

        def moved(i: int, w: tf.Tensor) -> tf.Tensor:
            descent[i].set_shape(w.shape)  # a gradient through a reshape can lose it
            w = (w if self._keep == 1 else w * self._keep) - descent[i]
            return w + offset[i] if offset else w

        return _Local(
            {i: moved(i, w) for i, w in local.tensors.items()},
            {
                i: k.step(self._keep, self._pull, inputs[i], descent[i])
                for i, k in local.kernels.items()
            },
            statistics,
        )

    def _clipped(
        self, descent: dict[int, tf.Tensor], inputs: dict[int, tf.Tensor]
    ) -> dict[int, tf.Tensor]:
        if not self._settings.clip_norm:
            return descent
        squares = [
            factored.squared_norm(inputs[i], d) if i in inputs else 2 * tf.nn.l2_loss(d)
            for i, d in descent.items()
        ]
        limit = tf.constant(self._rate * self._settings.clip_norm, self._network.dtype)
        factor = limit / tf.sqrt(tf.maximum(tf.add_n(squares), limit**2))
        return {i: d * factor for i, d in descent.items()}
