"""A client's local steps (Eq. 5).

A step's gradient is g = clip(∇Φᵢ) + λθ + μ(θ − θ_start) + the algorithm's correction, where Φᵢ
includes the model's own penalty. To pass over wide weights as seldom as possible, plain SGD
computes θ − ηg as keep · θ − η clip(∇Φᵢ) + offset, and a term that a run lacks is not in its graph.
"""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

from tff_wide.backend import tf
from tff_wide.federated import factored, optimizers
from tff_wide.federated.batches import Batch, Batches
from tff_wide.federated.factored import FactoredKernel
from tff_wide.federated.values import ClientData, ClientResult, each
from tff_wide.models.adapters import Layer
from tff_wide.models.layer_hooks import observed
from tff_wide.models.layer_kinds import is_a
from tff_wide.models.network import Network, Tensors, Weights
from tff_wide.settings import TrainingSettings

_ByIndex = dict[int, tf.Tensor]  # some of the tensors of θ


class _Local(NamedTuple):
    """A client's model between steps. Each trained index of θ is in `tensors` or in `kernels`."""

    tensors: _ByIndex
    kernels: dict[int, FactoredKernel]
    statistics: Tensors
    moments: dict[int, Tensors]


class _Terms(NamedTuple):
    """The coefficients of a round's steps. `scale` is η for plain SGD, and otherwise 1."""

    rate: tf.Tensor
    scale: tf.Tensor
    shrink: tf.Tensor  # scale · (λ + μ)
    keep: tf.Tensor  # 1 − shrink
    pull: tf.Tensor  # scale · μ
    clip: tf.Tensor  # scale · the largest norm


def memory_like(weights: Weights, settings: TrainingSettings) -> Tensors:
    """Tensors or specs of the shapes that a client keeps between rounds. Its memory starts at zero.

    It is the control cᵢ; the error of a compressed message, as one vector; or, for a client that
    trains alone, its weights minus θ⁰.
    """
    if settings.compresses:
        length = sum(tensor.shape.num_elements() for tensor in weights.trainable)
        return (tf.TensorSpec([length], weights.trainable[0].dtype),)
    if settings.method.isolates:
        return (*weights.trainable, *weights.statistics)
    return weights.trainable if settings.method.controls else ()


class ClientUpdate:
    """(global weights, the server's control c, η, a client's data) → that client after its steps.

    A last argument `pull` may hold μ as a tensor, in place of the settings' number.

    Args:
        network: The model.
        settings: The algorithm and the optimizer.
        rows: The most examples that a client processes in a round. Where it is given, wide
            kernels may be factored (see `factored`).
        fixed_shape: See `Batches`.
        part: The indices of the only tensors of θ to train. The model then runs as in inference,
            and keeps its statistics.
    """

    def __init__(
        self,
        network: Network,
        settings: TrainingSettings,
        rows: int | None = None,
        fixed_shape: bool = False,
        part: Collection[int] | None = None,
    ) -> None:
        self._network, self._settings, self._fixed_shape = network, settings, fixed_shape
        self._method, self._optimizer = settings.method, optimizers.optimizer(settings)
        self._mu, self._part = self._method.pull(settings.options), part
        self._shrinks = bool(settings.weight_decay or self._mu)
        self._pools = any(is_a(x, "MaxPooling2D") for x in network.layers)
        self._factored = {}
        if rows and self._method.factorable and not self._optimizer:
            self._factored = factored.factored_layers(network, rows)

    def __call__(
        self,
        server: Weights,
        control: Tensors,
        rate: tf.Tensor,
        data: ClientData,
        pull: Tensors = (),
    ) -> ClientResult:
        terms, controls = self._terms(rate, pull[0] if pull else self._mu), self._method.controls
        if self._method.isolates:
            return self._go_on_alone(server, terms, data)
        if not controls:
            return ClientResult(*self._train(server, (), terms, data), ())
        correction = each(controls.correction, data.memory, control)
        change, statistics = self._train(server, correction, terms, data)
        length = terms.rate * optimizers.effective_steps(
            self._settings, data.steps, terms.rate.dtype
        )
        gradient = each(lambda d: tf.math.divide_no_nan(-d, length), change)
        return ClientResult(change, statistics, each(controls.update, correction, gradient))

    def _go_on_alone(self, origin: Weights, terms: _Terms, data: ClientData) -> ClientResult:
        moved = tf.nest.pack_sequence_as(origin, data.memory)
        start = tf.nest.map_structure(tf.add, origin, moved)
        change, statistics = self._train(start, (), terms, data)
        change = each(tf.add, moved.trainable, change)
        memory = (*change, *each(tf.subtract, statistics, origin.statistics))
        return ClientResult(change, statistics, memory)

    def _terms(self, rate: tf.Tensor, mu: tf.Tensor | float) -> _Terms:
        """Worked out in float64, and rounded once."""
        scale = tf.ones_like(rate) if self._optimizer else rate
        decay, pull = scale * self._settings.weight_decay, scale * mu
        clip = scale * (self._settings.clip_norm or 0)
        terms = rate, scale, decay + pull, 1 - decay - pull, pull, clip
        return _Terms(*(tf.cast(term, self._network.dtype) for term in terms))

    def _train(
        self, start: Weights, correction: Tensors, terms: _Terms, data: ClientData
    ) -> tuple[Tensors, Tensors]:
        """θ − θ_start after the client's steps, and its statistics."""
        offsets = [each(lambda c: c * -terms.scale, correction)] if correction else []
        if self._mu:
            offsets.append(each(lambda w: w * terms.pull, start.trainable))
        offset = each(lambda *parts: tf.add_n(parts), *offsets)

        theta = {i: w for i, w in enumerate(start.trainable) if not self._part or i in self._part}
        kernels = {i: FactoredKernel.unchanged(theta.pop(i)) for i in self._factored}
        count = self._optimizer.moments if self._optimizer else 0
        moments = {i: (tf.zeros_like(w),) * count for i, w in theta.items() if count}
        local = _Local(theta, kernels, start.statistics, moments)
        shapes = tf.nest.map_structure(
            lambda t: tf.TensorShape([n or None for n in t.shape]), local
        )
        batches = Batches(data, self._settings, self._fixed_shape)
        step = functools.partial(self._step, start, offset, terms, batches, data.seed)
        if self._pools:
            # oneDNN takes over a pool's gradient only if it meets the pool first, which inside a
            # loop's cycle is chance. A function that is not inlined has no cycle.
            step = tf.function(step, autograph=False, experimental_attributes={"_noinline": True})
        _, local = tf.while_loop(
            lambda index, _: index < data.steps,
            lambda index, local: (index + 1, step(index, local)),
            (0, local),
            shape_invariants=(tf.TensorShape([]), shapes),
            parallel_iterations=1,
        )
        change = tuple(
            local.kernels[i].change(w, scaled=self._shrinks)
            if i in local.kernels
            else local.tensors.get(i, w) - w
            for i, w in enumerate(start.trainable)
        )
        return change, local.statistics

    def _step(
        self,
        start: Weights,
        offset: Tensors,
        terms: _Terms,
        batches: Batches,
        seed: tf.Tensor,
        index: tf.Tensor,
        local: _Local,
    ) -> _Local:
        seed += tf.cast(index, tf.int64)
        descent, inputs, statistics = self._descent(start, local, batches[index], terms, seed)
        tensors, moments = {}, {}
        for i, w in local.tensors.items():
            descent[i].set_shape(w.shape)  # a gradient through a reshape can lose it
            if self._optimizer:
                g = descent[i] + w * terms.shrink if self._shrinks else descent[i]
                g = g - offset[i] if offset else g
                direction, moments[i] = self._optimizer.direction(g, local.moments[i], index + 1)
                tensors[i] = w - direction * terms.rate
            else:
                w = (w * terms.keep if self._shrinks else w) - descent[i]
                tensors[i] = w + offset[i] if offset else w
        kernels = {
            i: kernel.step(terms.keep, terms.pull, inputs[i], descent[i])
            for i, kernel in local.kernels.items()
        }
        return _Local(tensors, kernels, statistics, moments)

    def _descent(
        self, start: Weights, local: _Local, batch: Batch, terms: _Terms, seed: tf.Tensor
    ) -> tuple[_ByIndex, _ByIndex, Tensors]:
        """scale · clip(∇Φᵢ), the factored layers' inputs, and the new statistics.

        A factored kernel's entry is the gradient by its layer's product.
        """
        inputs, products = {}, {}

        def factored_dense(layer: Layer, h: tf.Tensor, _: Callable[[], tf.Tensor]) -> tf.Tensor:
            i = next(i for i, candidate in self._factored.items() if candidate is layer)
            inputs[i], products[i] = h, local.kernels[i].multiply(start.trainable[i], h)
            tape.watch(products[i])
            return layer.activation(products[i] + layer.bias if layer.use_bias else products[i])

        theta = tuple(local.tensors.get(i, w) for i, w in enumerate(start.trainable))
        with tf.GradientTape() as tape, observed(list(self._factored.values()), factored_dense):
            tape.watch(local.tensors)
            weights = Weights(theta, local.statistics)
            outputs, statistics, penalty = self._network.train(
                weights, batch.x, None if self._part else seed
            )
        # scale · ∇Φᵢ = J (scale · g / |batch|): the rate is applied to the small residual.
        residual = self._settings.criterion.residual(tf.nn, outputs, batch.y)
        scale = terms.scale / tf.cast(batch.size, residual.dtype)
        residual *= tf.expand_dims(batch.factors * scale, 1)
        if batch.real is not None:
            residual = tf.where(batch.real[:, tf.newaxis], residual, tf.zeros_like(residual))
        targets, slopes = [outputs], [residual]
        if penalty is not None:
            targets, slopes = [outputs, penalty], [residual, terms.scale]
        gradients = tape.gradient(targets, local.tensors | products, slopes, "zero")
        descent = {i: tf.convert_to_tensor(d) for i, d in gradients.items()}
        if self._settings.clip_norm:
            descent = _clipped(descent, inputs, terms.clip)
        return descent, inputs, statistics


def _clipped(descent: _ByIndex, inputs: _ByIndex, limit: tf.Tensor) -> _ByIndex:
    squares = [
        factored.squared_norm(inputs[i], d) if i in inputs else 2 * tf.nn.l2_loss(d)
        for i, d in descent.items()
    ]
    factor = tf.math.divide_no_nan(limit, tf.sqrt(tf.maximum(tf.add_n(squares), limit**2)))
    return {i: d * factor for i, d in descent.items()}
