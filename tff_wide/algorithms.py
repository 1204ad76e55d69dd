"""The training algorithms. Each is one record in `ALGORITHMS`, and nothing else knows its name.

A record's functions act on one tensor of θ at a time and use only arithmetic operators, so this
file needs no TensorFlow.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, Self

Options = Mapping[str, float]


class Tensor(Protocol):
    """What an algorithm may do with a tensor."""

    def __add__(self, other: Self | float, /) -> Self: ...
    def __sub__(self, other: Self | float, /) -> Self: ...
    def __mul__(self, other: Self | float, /) -> Self: ...
    def __truediv__(self, other: Self | float, /) -> Self: ...
    def __pow__(self, other: float, /) -> Self: ...


Moments = tuple[Tensor, ...]


class Controls(NamedTuple):
    """A vector cᵢ that each client keeps between rounds. The server keeps c = Σ pᵢcᵢ.

    Attributes:
        correction: (cᵢ, c) → the term that is added to every gradient of the round.
        update: (that term, the client's mean gradient with it) → the next cᵢ.
    """

    correction: Callable[[Tensor, Tensor], Tensor]
    update: Callable[[Tensor, Tensor], Tensor]


def _average(options: Options, change: Tensor, moments: Moments) -> tuple[Tensor, Moments]:
    return change, ()


def _scaled(options: Options, change: Tensor, moments: Moments) -> tuple[Tensor, Moments]:
    return change * options["server_learning_rate"], ()


def _momentum(options: Options, change: Tensor, moments: Moments) -> tuple[Tensor, Moments]:
    velocity = moments[0] * options["server_momentum"] + change
    return velocity * options["server_learning_rate"], (velocity,)


def _adam(options: Options, change: Tensor, moments: Moments) -> tuple[Tensor, Moments]:
    """Reddi et al. (2021), without bias correction."""
    beta1, beta2, epsilon = options["server_momentum"], 0.99, 1e-3
    first = moments[0] * beta1 + change * (1 - beta1)
    second = moments[1] * beta2 + change * change * (1 - beta2)
    return first / (second**0.5 + epsilon) * options["server_learning_rate"], (first, second)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Algorithm:
    """How an algorithm differs from FedAvg.

    Attributes:
        title: Its name in a report.
        options: The settings that it takes, with their defaults.
        pull: options → μ, for the term μ(θ − θ_start) in a client's gradient.
        controls: The clients' memory and its term in their gradient.
        normalizes: Each client's change is divided by its steps before the mean is taken.
        server_step: (options, the clients' mean change, moments) → the step, the next moments.
        moments: How many vectors the server keeps for `server_step`. They start at zero.
        pools: One client holds all the data.
        isolates: Each client goes on from its own weights, and never sees the mean.
        linear: The update is linear in the gradients, so it has an infinite-width limit.
    """

    title: str
    options: Options = dataclasses.field(default_factory=dict)
    pull: Callable[[Options], float] = lambda options: 0.0
    controls: Controls | None = None
    normalizes: bool = False
    server_step: Callable[[Options, Tensor, Moments], tuple[Tensor, Moments]] = _average
    moments: int = 0
    pools: bool = False
    isolates: bool = False
    linear: bool = True

    @property
    def federates(self) -> bool:
        """Whether several clients train one model. The others are baselines."""
        return not (self.pools or self.isolates)

    @property
    def factorable(self) -> bool:
        """Whether a client's change has low rank, so that wide kernels can be factored."""
        return self.controls is None

    def traffic(self, parameters: int, statistics: int) -> int:
        """The numbers that go to one client and come back from it in a round."""
        vectors = 2 if self.controls else 1
        return 2 * (vectors * parameters + statistics) if self.federates else 0


FEDAVG = Algorithm(title="FedAvg")

ALGORITHMS = {
    "fedavg": FEDAVG,
    "centralized": Algorithm(title="pooled training", pools=True),
    "local": Algorithm(title="each client alone", isolates=True),
    "fedprox": Algorithm(
        title="FedProx", options={"prox_mu": 0.01}, pull=lambda options: options["prox_mu"]
    ),
    "scaffold": Algorithm(
        title="SCAFFOLD",
        options={"server_learning_rate": 1.0},
        controls=Controls(  # option II of Karimireddy et al. (2020)
            correction=lambda own, shared: shared - own,
            update=lambda correction, gradient: gradient - correction,
        ),
        server_step=_scaled,
    ),
    "fednova": Algorithm(title="FedNova", normalizes=True),
    "fedavgm": Algorithm(
        title="FedAvgM",
        options={"server_learning_rate": 1.0, "server_momentum": 0.9},
        server_step=_momentum,
        moments=1,
    ),
    "fedadam": Algorithm(
        title="FedAdam",
        options={"server_learning_rate": 0.01, "server_momentum": 0.9},
        server_step=_adam,
        moments=2,
        linear=False,
    ),
}
OPTION_NAMES = tuple({name: None for known in ALGORITHMS.values() for name in known.options})
