"""Probes: extra columns of metrics.csv. They read a run's weights and keep no state of its own."""

import logging
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from analysis import sizing
from analysis.experiment import Experiment, beyond_theory
from analysis.settings import Settings
from analysis.theory.dynamics import apply_kernel, block_indices, rms
from tasks.task import Task
from tff_wide import metrics, user_code
from tff_wide.errors import UserError
from tff_wide.models.network import Weights
from tff_wide.storage.csv_files import Row
from tff_wide.training.measurements import Probe

_LOG = logging.getLogger(__name__)
_REMEDY = "Probe a fixed subset with --probe_examples, such as --probe_examples=200."


def probe_memory(task: Task[Settings]) -> int:
    """The bytes of the float64 kernels that a run's probes hold. Refuses what has no meaning."""
    settings, data = task.settings, task.data
    if settings.probes and (settings.method.isolates or settings.infinite):
        flag = "--width_factor=inf" if settings.infinite else f"--algorithm={settings.algorithm}"
        raise UserError(f"{flag} has no finite network's aggregate for --probes to look at.")
    examples = min(settings.probe_examples or len(data.x_train), len(data.x_train))
    copies = 4 if "ntk" in settings.probes else 0
    solvable = examples == len(data.x_train) and not beyond_theory(settings, data)
    if "linearization" in settings.probes and solvable:
        copies = 7 if copies else 5
    return 8 * copies * (examples * data.outputs) ** 2


def build_probes(experiment: Experiment) -> list[Probe]:
    settings, rows = experiment.settings, len(experiment.probe_indices()) * experiment.data.outputs
    if needed := probe_memory(experiment.task):
        sizing.require_kernels_fit(rows, rows, needed // (8 * rows**2), _REMEDY)
    kinds: dict[str, Callable[[Experiment], Probe]]
    kinds = {"ntk": _KernelProbe, "linearization": _LinearizationProbe}
    built_in = [kind(experiment) for name, kind in kinds.items() if name in settings.probes]
    return [*built_in, *(_own_probe(experiment, p) for p in settings.own_parts.get("probes", ()))]


class View(NamedTuple):
    """What a user's probe is given."""

    round: int
    weights: Weights  # the aggregate
    local_weights: list[Weights]  # of the round's clients, just before aggregation
    clients: list[str]  # their ids
    experiment: Experiment


def _own_probe(experiment: Experiment, reference: str) -> Probe:
    function = user_code.load_function(reference, "probes")

    def probe(round_: int, weights: Weights, local: dict[int, Weights]) -> Row:
        if not round_:
            return {}
        ids = [experiment.clients[client] for client in local]
        with user_code.calling(reference, "probes"):
            columns = function(View(round_, weights, list(local.values()), ids, experiment))
            if not (isinstance(columns, Mapping) and all(map(_is_number, columns.values()))):
                raise ValueError(f"it must return {{name: number}}, not {reprlib.repr(columns)}.")
            for name in columns:
                if not (metrics.own_columns([name]) and re.fullmatch(r"\w[\w .-]*", str(name))):
                    raise ValueError(f"{name!r} must be a plain name that metrics.csv lacks.")
            return {str(name): None if v is None else float(v) for name, v in columns.items()}

    return probe


def _is_number(value: object) -> bool:
    return value is None or isinstance(value, int | float) or getattr(value, "shape", None) == ()


class _Probe:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._client = experiment, experiment.probed_client
        indices = experiment.probe_indices()
        self._x = experiment.data.x_train[indices]
        self._client_rows = np.flatnonzero(experiment.data.client_train[indices] == self._client)

    def _client_weights(self, round_: int, local: dict[int, Weights]) -> Weights | None:
        """The probed client's model, or None where it took no part in the round."""
        federated = not self._experiment.settings.method.pools
        if round_ == 0 and federated and len(self._client_rows):
            return self._experiment.initial_weights
        return local.get(self._client)


class _KernelProbe(_Probe):
    """Drift of the global and a local NTK (Eqs. 25 and 26), relative and absolute."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self._initial = experiment.initial_kernel("empirical", self._x)
        self._initial_local = self._initial[
            :, block_indices(self._client_rows, experiment.data.outputs)
        ]

    def __call__(self, round_: int, weights: Weights, local: dict[int, Weights]) -> Row:
        ntk, client = self._experiment.ntk, self._client_weights(round_, local)
        if round_ == 0:
            kernel, block = self._initial, self._initial_local
        else:
            kernel = ntk(weights, self._x)
            block = (
                ntk(client, self._x, self._x[self._client_rows]) if client else self._initial_local
            )
        local_drift = _drift("local_ntk_drift", block, self._initial_local if client else None)
        return _drift("ntk_drift", kernel, self._initial) | local_drift


def _drift(name: str, kernel: np.ndarray, initial: np.ndarray | None) -> dict[str, float | None]:
    if initial is None:
        return {name: None, f"{name}_absolute": None}
    distance = np.linalg.norm(kernel - initial)
    return {name: float(distance / np.linalg.norm(initial)), f"{name}_absolute": float(distance)}


class _LinearizationProbe(_Probe):
    """Distances in function space: to the linear models, and between the clients."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self._dynamics = None
        reason = experiment.obstacle_to_theory()
        if not reason and len(self._x) < len(experiment.data.x_train):
            reason = "--probe_examples leaves some out"
        if reason:
            _LOG.warning(
                "width_error and local_step_error are left out: they need plain full-batch MSE "
                "FedAvg and the kernel of all training examples, and %s.",
                reason,
            )
        else:
            self._dynamics = experiment.dynamics()
            self._initial_outputs = experiment.outputs(experiment.initial_weights, self._x)

    def __call__(self, round_: int, weights: Weights, local: dict[int, Weights]) -> Row:
        network, linear = self._experiment.outputs, self._experiment.linear_outputs
        outputs, client = network(weights, self._x), self._client_weights(round_, local)
        client_x = self._x[self._client_rows]
        distances = [rms(network(theta, self._x) - outputs) for theta in local.values()]
        sizes = self._experiment.data.sizes[list(local)]
        row = {
            "linearization_gap": rms(linear(weights, self._x) - outputs),
            "local_linearization_gap": rms(linear(client, client_x) - network(client, client_x))
            if client
            else None,
            "client_disagreement": float(np.average(distances, weights=sizes)) if local else None,
        }
        if dynamics := self._dynamics:
            fedavg = apply_kernel(dynamics.kernel, dynamics.fedavg(round_))
            centralized = apply_kernel(dynamics.kernel, dynamics.centralized(round_))
            row["width_error"] = rms(outputs - self._initial_outputs - fedavg)
            row["local_step_error"] = rms(fedavg - centralized)
        return row
