"""A round of Newton's method, as a TFF federated computation. Only sums leave the clients."""

import functools

from tff_wide.backend import stack, tf, tff
from tff_wide.federated.values import block, specs_of
from tff_wide.solver import client, server
from tff_wide.solver.design import Design
from tff_wide.solver.values import Rows, State


def newton_round(design: Design) -> tff.Computation:
    """(State@SERVER, {Rows}@CLIENTS) → State@SERVER."""
    state_spec, rows_spec = specs(design)
    summarize, sums_spec = block(functools.partial(client.sums, design), state_spec.sent, rows_spec)
    update, _ = block(functools.partial(server.update, design), state_spec, sums_spec)

    @tff.federated_computation(
        tff.FederatedType(stack.tensorflow_to_type(state_spec), tff.SERVER),
        tff.FederatedType(stack.tensorflow_to_type(rows_spec), tff.CLIENTS),
    )
    def run_round(state: tff.Value, rows: tff.Value) -> tff.Value:
        sums = tff.federated_map(summarize, (tff.federated_broadcast(state.sent), rows))
        return tff.federated_map(update, (state, tff.federated_sum(sums)))

    return run_round


def specs(design: Design) -> tuple[State, Rows]:
    """The shapes of the server's state, and of a client's rows."""
    shapes = [None, design.features], [None, design.outputs], [None]
    rows = Rows(*(tf.TensorSpec(shape, tf.float64) for shape in shapes))
    return specs_of(server.initial(design, 0, 0)), rows
