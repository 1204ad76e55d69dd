"""Runs the solver's rounds until nothing moves."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.runtimes import lowering, traces
from tff_wide.solver import client, computation, server
from tff_wide.solver.design import Design
from tff_wide.solver.values import Rows, Sent, State

# The most rounds, and the change under which they end. One effective parameter moves no score.
_ROUGHLY, _EXACTLY = (25, 1.0), (200, 1e-9)


class Solution(NamedTuple):
    """W as [features, outputs], each client's V_c as [clients, own, outputs], and its penalties."""

    shared: np.ndarray
    own: np.ndarray
    rounds: int
    own_penalties: np.ndarray


def solve(
    design: Design,
    examples: Sequence[np.ndarray],
    sizes: np.ndarray,
    *,
    weight_decay: float,
    variance: float,
    exactly: bool,
) -> Solution:
    """Fits the model.

    Args:
        design: Its shape.
        examples: φ, the targets and the factors of all rows, client by client.
        sizes: Each client's number of rows.
        weight_decay: λ of the mean loss + λ‖W‖²/2, unless the design estimates its penalties.
        variance: That of the targets.
        exactly: Whether estimated penalties must settle to many digits. Given ones always do.
    """
    run_round, own_parts = _traced(design, len(sizes))
    data = (
        Rows(*(tf.constant(a, tf.float64) for a in examples)),
        tf.constant(np.cumsum([0, *sizes])),
    )
    state, rounds = server.initial(design, weight_decay * sizes.sum(), variance), 0
    is_given = not (design.estimates or design.own)
    most, tolerance = _EXACTLY if exactly or is_given else _ROUGHLY
    most = 1 if is_given and not design.softmax else most  # a quadratic takes one step
    while state.change > tolerance and rounds < most:
        state, rounds = run_round(state, *data), rounds + 1
    if not np.isfinite(state.sent.weights).all():
        raise UserError("--solver=newton cannot solve for numbers of such sizes. Scale the data.")
    shared = state.sent.weights.numpy().reshape(design.features, design.columns)
    own = own_parts(state, *data).numpy().reshape(len(sizes), design.own, design.columns)
    penalties = state.sent.own_penalties.numpy()
    return Solution(shared @ design.to_outputs, own @ design.to_outputs, rounds, penalties)


def own_part(
    design: Design, shared: np.ndarray, penalties: Sequence[float], examples: Sequence[np.ndarray]
) -> np.ndarray:
    """V_c as [own, outputs] for a client that took no part, from a solution and its own rows."""
    weights = (shared @ design.to_outputs.T).ravel()
    sent = Sent(*(tf.constant(values, tf.float64) for values in (weights, penalties, [])))
    own = client.own_part(design, sent, Rows(*(tf.constant(a, tf.float64) for a in examples)))
    return own.numpy().reshape(design.own, design.columns) @ design.to_outputs


def numbers_sent(design: Design) -> int:
    """To and from one client in one round."""
    down = sum(spec.shape.num_elements() for spec in computation.specs(design)[0].sent)
    return down + design.size**2 + design.size + 6  # the fields of `Sums`


@functools.lru_cache(16)
def _traced(design: Design, clients: int) -> tuple[Callable[..., State], Callable[..., tf.Tensor]]:
    """The round, and the clients' own parts. Both take the state, all rows, and where each ends."""
    lowered = lowering.lower(computation.newton_round(design), clients=clients, streams=True)

    def rows_of(rows: Rows, ends: tf.Tensor, i: tf.Tensor) -> Rows:
        return Rows(*(tensor[ends[i] : ends[i + 1]] for tensor in rows))

    def run_round(state: State, rows: Rows, ends: tf.Tensor) -> State:
        result = lowered(state, lowering.AtClients(functools.partial(rows_of, rows, ends)))
        return tf.nest.pack_sequence_as(state, tf.nest.flatten(result))

    def own_parts(state: State, rows: Rows, ends: tf.Tensor) -> tf.Tensor:
        def of(i: tf.Tensor) -> tf.Tensor:
            return client.own_part(design, state.sent, rows_of(rows, ends, i))

        return tf.map_fn(of, tf.range(clients), fn_output_signature=tf.float64)

    specs = *computation.specs(design), tf.TensorSpec([clients + 1], tf.int64)
    return traces.traced(run_round, *specs), traces.traced(own_parts, *specs)
