"""A task and its network, with every quantity of Theorems 1 to 3 on hand."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from analysis import sizing
from analysis.settings import Settings
from analysis.theory import analytic
from analysis.theory.dynamics import LinearDynamics, block_indices
from analysis.theory.linearization import Linearization
from analysis.theory.ntk import DEFAULT_BUDGET, EmpiricalNTK
from tasks.split.clients import number_of
from tasks.task import Task, load_task
from tff_wide import backend, fields, streams
from tff_wide.backend import tf, tff
from tff_wide.data import FederatedData, batch_sizes, cohort_size, step_counts
from tff_wide.errors import UserError
from tff_wide.federated.computation import train_client
from tff_wide.federated.process import ProcessData, build_steps, weight_accessors, without_metrics
from tff_wide.fields import is_own
from tff_wide.methods import FEDAVG
from tff_wide.models import assembly, compiled_loss
from tff_wide.models.adapters import Model
from tff_wide.models.architecture import architecture
from tff_wide.models.network import Weights
from tff_wide.plans import plan_round
from tff_wide.runtimes import traces
from tff_wide.runtimes.context import without_port
from tff_wide.runtimes.problem import Problem, client_arrays
from tff_wide.settings import FAMILIES
from tff_wide.storage import files
from tff_wide.storage.config import RunConfig

_LOG = logging.getLogger(__name__)
KERNELS = ("empirical", "analytic", "limit")


class Experiment:
    """The data, the split and θ⁰ that `settings` define, exactly as `train` builds them.

    Kernels and outputs are float64 arrays. Kernels are example-major and divided by n. Inputs `x`
    are scaled as in `data`, of shape [examples, ...].

    Args:
        settings: A run at a finite width.
        memory_budget: The bytes that Jacobians may take while a kernel is computed.

    Attributes:
        settings: With `task`, `loss` and `clients` decided.
        data: `x_train`, `y_train`, `x_test`, `y_test` and `client_train`.
        clients: Their ids. `client_train` holds positions among these.
        initial_weights: θ⁰.
        width: The paper's n.
    """

    def __init__(self, settings: Settings, *, memory_budget: int = DEFAULT_BUDGET) -> None:
        if settings.solves:
            raise UserError("--solver=newton takes no steps to measure. Give --solver=descent.")
        if settings.epsilon:
            raise UserError("An Experiment measures the round without noise. Leave --epsilon out.")
        if settings.infinite:
            raise UserError(
                "--width_factor=inf has no network to measure. At any finite width, the limit "
                "kernel is the one named `limit`."
            )
        backend.configure(settings.threads)
        self._build(with_compiled_loss(load_task(settings)), None, None, memory_budget)

    @classmethod
    def of(
        cls, task: Task[Settings], stored: RunConfig | None, initial: Sequence[np.ndarray] | None
    ) -> Self:
        """The experiment of data that has been read already.

        Args:
            task: The data, with its settings.
            stored: The config of a run, to get the network that it began with, or None.
            initial: That run's θ⁰, or None if it was lost.
        """
        experiment = cls.__new__(cls)
        experiment._build(task, stored, initial, DEFAULT_BUDGET)
        return experiment

    def _build(
        self,
        task: Task[Settings],
        stored: RunConfig | None,
        initial: Sequence[np.ndarray] | None,
        memory_budget: int,
    ) -> None:
        self.task, self.settings, self.data = task, task.settings, task.data
        self.clients = task.client_names
        if self.settings.model not in FAMILIES:
            _LOG.info("Building and checking --model=%s.", self.settings.model)
        sizing.require_run_fits(task)
        self.assembled = assembly.assemble(self.settings, self.data, stored, initial)
        self.network, self._memory_budget = self.assembled.network, memory_budget
        self.width, self.initial_weights = self.network.width, self.network.initial_weights()

    @functools.cached_property
    def _ntk(self) -> EmpiricalNTK:
        return EmpiricalNTK(self.network, self._memory_budget)

    @functools.cached_property
    def _linearization(self) -> Linearization:
        return Linearization(self.network)

    @property
    def eta0(self) -> float:
        """η₀, also where the settings give the rate η itself."""
        return self.settings.eta0 or self.settings.rate(self.width) * self.width

    @property
    def architecture(self) -> str | None:
        """A name that only models with the same graph have. None if the graph holds more."""
        s, network = self.settings, self.network
        if s.model in FAMILIES:
            graph: object = s.family, network.layers[-1].dtype_policy.name
        elif len(network.model.weights) > len(tf.nest.flatten(network.variables)):
            return None  # frozen weights are constants of the graph
        else:
            graph = architecture(network.model, traces.KNOWN_LAYERS)
        return repr((graph, network.head, network.fast_convolutions)) if graph else None

    def hashes(self) -> dict[str, str | None]:
        """What the settings only point to: the data, and a user's model."""
        return {"data_hash": self.task.data_hash, "model_hash": self.assembled.model_hash}

    @property
    def keras_model(self) -> Model:
        """The Keras model, with θ⁰."""
        return self.network.model

    def load_weights(self, path: str | Path) -> Weights:
        """The weights of a run with these settings.

        Args:
            path: Its initial_weights.npz or final_weights.npz.
        """
        arrays = list(files.read_arrays(Path(path).expanduser()).values())
        if [array.shape for array in arrays] != [w.shape for w in self.network.model.weights]:
            raise UserError(f"{path} does not hold the weights of one model of these settings.")
        return self.network.from_keras(arrays)

    def process(self) -> "tff.templates.IterativeProcess":
        """The round for TFF users: `state = process.next(state, client_data(round))`.

        From `process.initialize()`, `state.weights` follows `train`'s aggregate. It runs in the
        TFF context that you have set, and otherwise in `analysis.context()`.
        """
        initialize, next_state = self._steps("process")
        steps = initialize, without_metrics(next_state)
        return tff.templates.IterativeProcess(*map(without_port, steps))

    def learning_process(self) -> "tff.learning.templates.LearningProcess":
        """`process()` for `tff.learning`: `next` gives the `state` and the round's `metrics`."""
        steps = self._steps("learning_process")
        accessors = weight_accessors(self.network, steps[0].type_signature.result.member)
        return tff.learning.templates.LearningProcess(*map(without_port, (*steps, *accessors)))

    def _steps(self, name: str) -> tuple[tff.Computation, tff.Computation]:
        backend.stack.require_tff(f"Experiment.{name}()")
        problem = Problem(self.network, self._held, self.settings)
        return build_steps(*problem.start(), self._held.clients, problem.cohort)

    def client_data(self, round: int) -> list[ProcessData]:
        """What `process().next` takes: an entry for each client that takes part.

        Args:
            round: Counted from 1. It decides the clients, their batches and their noise.
        """
        if round < 1:
            raise UserError(f"Rounds are counted from 1, so there is no round {round}.")
        plan = plan_round(self._held, self.settings, round)
        numbers = plan.clients.astype(np.int32)
        return list(map(ProcessData, numbers, client_arrays(self._held, plan)))

    @functools.cached_property
    def _held(self) -> FederatedData:
        return self.data.pooled() if self.settings.method.pools else self.data

    def local_weights(
        self, weights: Weights, client: int | str, steps: int, *, round: int = 1
    ) -> Weights:
        """θᵢ part of the way through a round.

        Args:
            weights: The global model that the client starts from.
            client: Its id. Those of a drawn split count from 0.
            steps: How many of its local steps it takes.
            round: Counted from 1. It decides the batches, the noise and the decayed rate.
        """
        settings, number = self.settings, self._number_of(client)
        if settings.method.isolates:  # from given weights, its steps are FedAvg's
            settings = settings.replace(algorithm="fedavg", message="weights", aggregator="mean")
        if settings.method.pools or settings.method.client_vectors:
            raise UserError(f"--algorithm={settings.algorithm} has no local steps to replay.")
        if not (self.data.sizes[number] and 0 <= steps <= step_counts(self.data, settings)[number]):
            raise UserError(f"Client {client} has no data, or takes no step {steps}.")
        if steps == 0:
            return weights
        (data,) = client_arrays(
            self.data, plan_round(self.data, settings, round, np.array([number]))
        )
        round_, state, memory = Problem(self.network, self.data, settings).start()
        data = tf.nest.map_structure(tf.constant, data._replace(steps=steps, memory=memory))
        rate = state.rate * settings.learning_rate_decay ** (round - 1)
        sent = round_.send(state._replace(weights=weights, rate=rate, round=round))
        return train_client(round_.side, sent, data).weights(weights)

    def outputs(self, weights: Weights, x: np.ndarray) -> np.ndarray:
        """f(x, θ), of shape [examples, outputs].

        Args:
            weights: θ.
            x: The inputs.
        """
        return self._linearization.network_outputs(weights, x)

    def linear_outputs(self, weights: Weights, x: np.ndarray) -> np.ndarray:
        """f_lin(x, θ) = f(x, θ⁰) + J(x, θ⁰)ᵀ(θ − θ⁰), of shape [examples, outputs].

        Args:
            weights: θ. The server's gives Eq. 34, and a client's Eq. 35.
            x: The inputs.
        """
        return self._linearization.linear_outputs(weights, x)

    def linear_weights(self, coefficients: np.ndarray) -> Weights:
        """θ⁰ + Ja/n.

        Args:
            coefficients: a, of shape [training examples, outputs], from a method of `dynamics()`.
                With those of `flow`, this is Eqs. 38 and 40.
        """
        return self._linearization.weights_from(coefficients, self.data.x_train)

    def ntk(self, weights: Weights, x: np.ndarray, other: np.ndarray | None = None) -> np.ndarray:
        """The empirical kernel of Eq. 18, of shape [len(x) · outputs, len(other) · outputs].

        Args:
            weights: The θ at which the Jacobians are taken.
            x: The inputs of its rows.
            other: The inputs of its columns. Default: `x`.
        """
        rows, columns = (len(a) * self.data.outputs for a in (x, x if other is None else other))
        sizing.require_kernels_fit(rows, columns, 1, "Take fewer examples.")
        return self._ntk(weights, x, other)

    def local_ntk(self, weights: Weights, client: int | str) -> np.ndarray:
        """Eq. 20: the kernel of the training inputs, zero outside one client's columns.

        Args:
            weights: That client's θᵢ, as from `local_weights`.
            client: Its id.
        """
        x, members = self.data.x_train, self.data.members[self._number_of(client)]
        rows = len(x) * self.data.outputs
        sizing.require_kernels_fit(rows, rows, 2, "Take fewer examples.")
        block = self.ntk(weights, x, x[members])
        kernel = np.zeros((rows, rows))
        kernel[:, block_indices(members, self.data.outputs)] = block
        return kernel

    def initial_kernel(
        self, kind: str, x: np.ndarray, other: np.ndarray | None = None
    ) -> np.ndarray:
        """Θ⁰, the kernel at θ⁰.

        Args:
            kind: empirical, analytic or limit. The last two are alike for all outputs, so they
                have one row for each example.
            x: The inputs of its rows.
            other: The inputs of its columns. Default: `x`.
        """
        if kind not in KERNELS:
            raise UserError(f"--kernel must be one of {', '.join(KERNELS)}, not {kind!r}.")
        if kind == "empirical":
            return self.ntk(self.initial_weights, x, other)
        if reason := analytic.obstacle(self.settings, limit=kind == "limit"):
            raise UserError(f"--kernel={kind} does not exist here: {reason}.")
        other = x if other is None else other
        return analytic.analytic_ntk(
            self.settings, x, other, self.data.outputs, limit=kind == "limit"
        )

    def dynamics(self, kind: str = "empirical") -> LinearDynamics:
        """Linearized training from this network's initial outputs.

        Args:
            kind: The kernel, as in `initial_kernel`.
        """
        if reason := self.obstacle_to_theory():
            raise UserError(f"The theory covers plain full-batch MSE FedAvg only, and {reason}.")
        data = self.data
        return LinearDynamics(
            self.initial_kernel(kind, data.x_train),
            self.outputs(self.initial_weights, data.x_train) - data.y_train,
            data.client_train,
            eta0=self.eta0,
            local_steps=self.settings.local_epochs or self.settings.local_steps,
        )

    def obstacle_to_theory(self) -> str | None:
        """What takes this run outside the reach of the linearized dynamics, if anything does."""
        causes = beyond_theory(self.settings, self.data)
        causes += [
            f"the {type(x).__name__} layer {x.name!r}" for x in self.network.modal_layers[:1]
        ]
        causes += ["a model with a regularizer or add_loss"] * self.network.penalized
        return "this run has " + ", ".join(causes) if causes else None

    @property
    def probed_client(self) -> int:
        """The number in `data.client_train` of the client that local probes look at."""
        client = self.settings.probe_client
        is_default = client == Settings.probe_client and str(client) not in self.clients
        return 0 if is_default else number_of(client, self.clients, "--probe_client")

    def _number_of(self, client: int | str) -> int:
        return number_of(client, self.clients, "client")

    def probe_indices(self) -> np.ndarray:
        """The training examples that kernels and probes look at: all, or --probe_examples."""
        rng = streams.generator(self.settings.seed, streams.Stream.PROBE)
        order = rng.permutation(len(self.data.x_train))
        # One of the probed client's examples goes first, so that local probes always have one.
        first = int(np.argmax(self.data.client_train[order] == self.probed_client))
        order[[0, first]] = order[[first, 0]]
        return np.sort(order[: self.settings.probe_examples])


def with_compiled_loss(task: Task[Settings]) -> Task[Settings]:
    """The task, with the loss that a user's model was compiled with unless `--loss` is given."""
    settings = task.settings
    if settings.model in FAMILIES:
        return task
    try:
        loss = compiled_loss.of(settings.at_finite_width(), task.data) or task.defaults["loss"]
    except UserError as error:
        if not (task.given_loss and error.notice.code == "own_training"):
            raise
        loss = None
    unasked = settings.replace(loss=loss)
    if not task.given_loss and is_own(unasked.loss):
        _LOG.info("Training on the loss of the model's compile(), %s.", unasked.loss)
    defaults = task.defaults | {"loss": fields.stored(unasked.loss)}
    return dataclasses.replace(
        task, settings=settings if task.given_loss else unasked, defaults=defaults
    )


def beyond_theory(settings: Settings, data: FederatedData) -> list[str]:
    """The flags by which a run differs from plain full-batch MSE FedAvg."""
    flags = {
        "algorithm": settings.method is not FEDAVG,
        "aggregator": settings.aggregator != "mean",
        "loss": is_own(settings.loss) or not settings.criterion.quadratic,
        "batch_size": (batch_sizes(data, settings) < data.sizes).any(),
        "class_weight": settings.class_weight,
        "weight_decay": settings.weight_decay,
        "clip_norm": settings.clip_norm,
        "epsilon": settings.epsilon,
        "augment": settings.augment,
        "message": settings.compresses,
        "momentum": settings.momentum,
        "client_optimizer": settings.adam,
        "learning_rate_decay": settings.learning_rate_decay != 1,
        "clients_per_round": cohort_size(data, settings) < np.count_nonzero(data.sizes),
    }
    return [f"--{name}={getattr(settings, name)}" for name, applies in flags.items() if applies]
