"""TFF's C++ executor, on a worker process that cannot outlive this one.

TFF's default context leaves its worker behind and waits for a dead one forever, so the worker
is started here.
"""

import contextlib
import functools
import logging
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import grpc
import portpicker

from tff_wide import machine
from tff_wide.backend import tf, tff
from tff_wide.errors import UserError
from tff_wide.federated.values import ServerState
from tff_wide.plans import Plans
from tff_wide.runtimes import lowering, private
from tff_wide.runtimes.problem import Advance, Problem, Start, Tables, client_arrays

_LOG = logging.getLogger(__name__)
_WORKER = Path(tff.__file__).parent / "data" / "worker_binary"
_LARGEST_MESSAGE = 2 * 10**9
_START_SECONDS = 25


class NativeRuntime:
    """Sends each client's data to the executor in every round."""

    block = 1

    def __init__(self, problem: Problem, start: Start, context: tff.framework.SyncContext) -> None:
        self._problem, self._context, self.round = problem, context, start.round
        self._run = self.round.computation(problem.cohort)

    def __call__(self, state: ServerState, plans: Plans, memory: Tables) -> Advance:
        plan, spec = plans.first(), self.round.data_spec.memory
        held = client_arrays(self._problem.data, plan, self._problem.totals)
        data = [
            arrays._replace(memory=tf.nest.pack_sequence_as(spec, [kept[c] for kept in memory]))
            for c, arrays in zip(plan.clients, held, strict=True)
        ]
        with tff.framework.get_context_stack().install(self._context):
            output = self._run(state, data)
        for kept, rows in zip(memory, _stacked(output.memory), strict=True):
            kept[plan.clients] = rows
        clients = lowering.ClientStore(self.round.result_spec, _stacked(output.clients))
        after = tf.nest.map_structure(tf.convert_to_tensor, output.state)
        measurements = tuple(map(float, output.measurements))
        return Advance(1, after, float(output.divergence), state.weights, clients, measurements)


def _stacked(clients: Sequence[object]) -> list[tf.Tensor]:
    return [tf.stack(leaf) for leaf in zip(*map(tf.nest.flatten, clients), strict=True)]


@contextlib.contextmanager
def worker_context() -> Iterator[tff.framework.SyncContext]:
    """An execution context on a new worker, which is killed on the way out."""
    port = portpicker.pick_unused_port()
    _LOG.warning(
        "The native runtime's worker listens on all network interfaces (port %d) without "
        "authentication. Use it only on a machine that others cannot reach.",
        port,
    )
    worker = subprocess.Popen(
        [_WORKER, f"--port={port}", f"--max_concurrent_computation_calls={machine.cores()}"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=functools.partial(machine.die_with_parent, os.getpid()),
    )
    options = [(f"grpc.max_{way}_message_length", _LARGEST_MESSAGE) for way in ("send", "receive")]
    options += [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
    stub = tff.framework.RemoteExecutorGrpcStub(grpc.insecure_channel(f"127.0.0.1:{port}", options))

    def require_worker() -> None:
        if worker.poll() is not None:
            raise UserError(
                f"The native runtime's worker died (status {worker.returncode}). Run the same "
                "command again to resume."
            )

    def connect(cardinalities: dict[object, int]) -> tff.framework.RemoteExecutor:
        """TFF calls this at first and after each lost connection."""
        deadline = time.monotonic() + _START_SECONDS
        require_worker()
        while not stub.is_ready:
            require_worker()
            if time.monotonic() > deadline:
                raise UserError("The native runtime's worker does not answer.")
            time.sleep(0.05)
        executor = tff.framework.RemoteExecutor(stub)
        executor.set_cardinalities({tff.CLIENTS: 0, **cardinalities})
        return executor

    try:
        yield private.native_context(tff.framework.ResourceManagingExecutorFactory(connect))
    except grpc.RpcError as error:
        require_worker()
        raise UserError(f"--runtime=native failed: {error.details()}") from error
    finally:
        worker.kill()
        worker.wait()
