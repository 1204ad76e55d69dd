"""An algorithm is three parts: a client's transform, an aggregator and a server's optimizer.

Each part has a state that only it reads. The parts' functions are traced once by TensorFlow, and
the built-in ones use only arithmetic, so this file does not import it. See docs/extending.md.
"""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

Tensor = Any
State = Any  # vectors, tensors and numbers, alone or in tuples and dicts


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., "Vector"], ...]:
    """The methods for `vector ∘ other` and for `other ∘ vector`."""

    def forward(vector: "Vector", other: Any) -> "Vector":
        if isinstance(other, Vector):
            return vector.map(function, other)
        return vector.map(lambda tensor: function(tensor, other))

    return forward, lambda vector, other: vector.map(lambda tensor: function(other, tensor))


class Vector:
    """A tensor for each trainable tensor of the model, such as θ or a gradient.

    Vectors add, subtract, multiply and divide entry by entry, with each other or with a number.
    Iterating over one gives its tensors.
    """

    __array_ufunc__ = None  # so that NumPy's numbers leave the arithmetic to this class

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = tuple(tensors)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.tensors)

    def map(self, function: Callable[..., Tensor], *others: "Vector") -> "Vector":
        """Applies a function tensor by tensor, as in `change.map(tf.sign)`."""
        return Vector(function(*tensors) for tensors in zip(self, *others, strict=True))

    def __neg__(self) -> "Vector":
        return self.map(operator.neg)

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow)


class Client(NamedTuple):
    """What a part sees at a client. Its numbers are tensors in the model's precision."""

    weights: Vector  # θᵢ as it is now
    start: Vector  # the server's θ, as this round began
    statistics: Vector  # BatchNorm's
    state: State  # this part's, at this client
    received: State  # from the server's `send`
    rate: Tensor  # η
    round: Tensor  # from 1
    steps: Tensor  # τᵢ or, with momentum, aᵢ: the number of times ηg that it would move
    share: Tensor  # pᵢ, its share of all clients' examples
    examples: Tensor
    class_counts: Tensor  # [classes]
    seed: Tensor  # two int64s for tf.random.stateless_*, new for each client, round and step
    change: Vector  # θᵢ − θ
    loss: Tensor = None  # Φᵢ on this step's batch or, after the last, the mean over the steps
    gradient_at: Callable[[Vector], Vector] | None = None  # in a step: ∇Φᵢ on its batch

    @property
    def mean_gradient(self) -> Vector:
        """After the last step, the constant gradient that would have made its change."""
        return self.change / -(self.rate * self.steps + 1e-30)  # a decayed rate can reach 0


class Server(NamedTuple):
    """What a part sees at the server. The last three exist once the clients have trained."""

    weights: Vector  # θ, as this round began
    statistics: Vector
    rate: Tensor
    round: Tensor
    seed: Tensor  # two int64s for tf.random.stateless_*, new for each round
    sent: State = ()  # by this aggregator's `send`
    share: Tensor = None  # Σ pᵢ over this round's clients
    report: State = ()  # Σ pᵢ × `ClientTransform.report`, over this round's clients


def _nothing(*_: object) -> State:
    return ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClientTransform:
    """What a client does beside plain descent. Each client keeps its own state between rounds.

    Args:
        init: (server) → a client's state before its first round.
        begin: (client) → the weights and the statistics from which its steps start.
        apply: (gradient, client) → the gradient that this step takes in its place.
        finish: (client) → its next state, after its last step.
        report: (client, its next state) → what it sends to the server's optimizer.
    """

    init: Callable[[Server], State] = _nothing
    begin: Callable[[Client], tuple[Vector, Vector]] = lambda c: (c.start, c.statistics)
    apply: Callable[[Vector, Client], Vector] = lambda gradient, client: gradient
    finish: Callable[[Client], State] = lambda client: client.state
    report: Callable[[Client, State], State] = _nothing


@dataclasses.dataclass(frozen=True, kw_only=True)
class Aggregator:
    """How the clients' changes become one. With no argument, it is their mean by size (Eq. 10).

    Args:
        init: (server) → its state at the server.
        send: (state, server) → what each client has as `client.received`.
        encode: (client) → its message. Default: its change.
        combine: (messages, each tensor as [clients, ...]; shares that sum to 1) → one value.
            Default: the mean by those shares, which never holds all messages at once.
        apply: (that value, state, server) → the change, and the next state.
        init_client: (server) → its state at a client.
        finish: (client, its message, the change) → that client's next state.
        hides_changes: The server never sees the changes, so Eq. 17 is about this one's result.
    """

    init: Callable[[Server], State] = _nothing
    send: Callable[[State, Server], State] = _nothing
    encode: Callable[[Client], State] = lambda client: client.change
    combine: Callable[[State, Tensor], State] | None = None
    apply: Callable[[State, State, Server], tuple[Vector, State]] = lambda v, state, _: (v, state)
    init_client: Callable[[Server], State] = _nothing
    finish: Callable[[Client, State, Vector], State] = lambda client, *_: client.state
    hides_changes: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptimizer:
    """How the server moves θ. With no argument, it adds the aggregated change.

    Args:
        init: (server) → its state.
        apply: (change, state, server) → the step to add to θ, and the next state.
        send: (state, server) → what each client's transform has as `client.received`.
    """

    init: Callable[[Server], State] = _nothing
    apply: Callable[[Vector, State, Server], tuple[Vector, State]] = lambda v, state, _: (v, state)
    send: Callable[[State, Server], State] = _nothing


MEAN = Aggregator()


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """A federated algorithm, for `--algorithm`. The parts that it leaves out are FedAvg's.

    Args:
        title: Its name in a report.
        client: What a client does beside plain descent.
        aggregator: An `Aggregator`, or anything that `--aggregator` takes as an object.
        server: How the server moves θ.
    """

    title: str
    client: ClientTransform = dataclasses.field(default_factory=ClientTransform)
    aggregator: Any = MEAN
    server: ServerOptimizer = dataclasses.field(default_factory=ServerOptimizer)
