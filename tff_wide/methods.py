"""The built-in values of `--algorithm`, written with the parts that users have too."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tff_wide.algorithms import (
    Aggregator,
    Client,
    ClientTransform,
    Server,
    ServerOptimizer,
    State,
    Vector,
)

Parts = dict[str, Any]  # arguments of an `Algorithm`


def _zeros(server: Server) -> Vector:
    return 0 * server.weights


def _alone() -> Parts:
    """Each client keeps its distance from θ⁰ and its own statistics, and the server stays."""
    client = ClientTransform(
        init=lambda server: (_zeros(server), server.statistics),
        begin=lambda client: (client.start + client.state[0], client.state[1]),
        finish=lambda client: (client.change, client.statistics),
    )
    return {"client": client, "server": ServerOptimizer(apply=lambda change, *_: (0 * change, ()))}


def _fedprox(prox_mu: float) -> Parts:
    """Li et al. (2020). μ is a state, so that one graph serves every value of it."""
    client = ClientTransform(
        init=lambda server: prox_mu,
        apply=lambda gradient, client: gradient + client.state * client.change,
    )
    return {"client": client}


def _scaffold(server_learning_rate: float) -> Parts:
    """Option II of Karimireddy et al. (2020). A client keeps cᵢ, and the server c = Σ pᵢcᵢ."""
    client = ClientTransform(
        init=_zeros,
        apply=lambda gradient, client: gradient + (client.received - client.state),
        finish=lambda client: client.mean_gradient - (client.received - client.state),
        report=lambda client, control: control - client.state,
    )
    server = ServerOptimizer(
        init=_zeros,
        apply=lambda change, c, server: (server_learning_rate * change, c + server.report),
        send=lambda control, server: control,
    )
    return {"client": client, "server": server}


def _fednova() -> Parts:
    """Wang et al. (2020): the mean change of one step, times the mean number of steps."""

    def per_step(client: Client) -> State:
        return client.change / client.steps, client.steps

    def times_steps(mean: State, state: State, server: Server) -> tuple[Vector, State]:
        change, steps = mean
        return change * steps, state

    return {"aggregator": Aggregator(encode=per_step, apply=times_steps)}


def _fedavgm(server_learning_rate: float, server_momentum: float) -> Parts:
    """Hsu et al. (2019)."""

    def apply(change: Vector, velocity: Vector, server: Server) -> tuple[Vector, State]:
        velocity = server_momentum * velocity + change
        return server_learning_rate * velocity, velocity

    return {"server": ServerOptimizer(init=_zeros, apply=apply)}


def _fedadam(server_learning_rate: float, server_momentum: float) -> Parts:
    """Reddi et al. (2021), without bias correction."""
    beta1, beta2, epsilon = server_momentum, 0.99, 1e-3

    def apply(change: Vector, moments: State, server: Server) -> tuple[Vector, State]:
        first = beta1 * moments[0] + (1 - beta1) * change
        second = beta2 * moments[1] + (1 - beta2) * change * change
        return server_learning_rate * first / (second**0.5 + epsilon), (first, second)

    return {"server": ServerOptimizer(init=lambda server: (_zeros(server),) * 2, apply=apply)}


@dataclasses.dataclass(frozen=True)
class Method:
    """A value of `--algorithm`, and what must be known of it before any part is built.

    Attributes:
        title: Its name in a report.
        parts: Its options → the parts in which it differs from FedAvg.
        options: The settings that it takes, with their defaults.
        pools: One client holds all the data.
        isolates: Each client ends with a model of its own, and there is no shared one.
        linear: The update is linear in the gradients, so it has an infinite-width limit.
        sums_gradients: It takes a client's change for a sum of its gradients, and sends more.
        client_vectors, server_vectors: The copies of θ that each side keeps between rounds.
    """

    title: str
    parts: Callable[..., Parts] = dict
    options: Mapping[str, float] = dataclasses.field(default_factory=dict)
    pools: bool = False
    isolates: bool = False
    linear: bool = True
    sums_gradients: bool = False
    client_vectors: int = 0
    server_vectors: int = 0

    @property
    def federates(self) -> bool:
        """Whether several clients train one model. The others are baselines."""
        return not (self.pools or self.isolates)


FEDAVG = Method("FedAvg")
_RATE, _MOMENTUM = "server_learning_rate", "server_momentum"
ALGORITHMS = {
    "fedavg": FEDAVG,
    "centralized": Method("pooled training", pools=True),
    "local": Method("each client alone", _alone, isolates=True, client_vectors=1),
    "fedprox": Method("FedProx", _fedprox, {"prox_mu": 0.01}),
    "scaffold": Method(
        "SCAFFOLD", _scaffold, {_RATE: 1.0}, sums_gradients=True, client_vectors=1, server_vectors=1
    ),
    "fednova": Method("FedNova", _fednova, sums_gradients=True),
    "fedavgm": Method("FedAvgM", _fedavgm, {_RATE: 1.0, _MOMENTUM: 0.9}, server_vectors=1),
    "fedadam": Method(
        "FedAdam", _fedadam, {_RATE: 0.01, _MOMENTUM: 0.9}, linear=False, server_vectors=2
    ),
}
OPTION_NAMES = tuple({name: None for method in ALGORITHMS.values() for name in method.options})


def method_of(algorithm: str) -> Method:
    """The record of `--algorithm`. A user's own is not loaded, so its record is a cautious one."""
    own = Method(str(algorithm), linear=False, client_vectors=1, server_vectors=2)
    return ALGORITHMS.get(algorithm, own)
