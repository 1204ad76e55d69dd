"""What a run trains, and what every runtime gives back."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from tff_wide import privacy, streams
from tff_wide.backend import tf
from tff_wide.data import FederatedData, cohort_size
from tff_wide.federated import private
from tff_wide.federated.computation import Round
from tff_wide.federated.messages import Outputs, TopK, message_of
from tff_wide.federated.parts import Parts, load_parts
from tff_wide.federated.values import ClientData, Memory, ServerState, specs_of
from tff_wide.models.network import Network, Weights
from tff_wide.plans import NO_EXAMPLE, Plan, Plans
from tff_wide.runtimes import traces
from tff_wide.runtimes.context import GraphContext
from tff_wide.runtimes.lowering import ClientStore
from tff_wide.settings import AlgorithmSettings, StepSettings, TrainingSettings

_ALIGNMENT = 64  # bytes, as TensorFlow's kernels need
_T = TypeVar("_T")

Tables = list[np.ndarray]  # for each tensor of the clients' `Memory`: [all clients, ...]


def as_tensor(array: np.ndarray) -> tf.Tensor:
    """`tf.constant`, which for a moment holds two copies of the array, with only one."""
    raw = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    aligned = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    aligned[...] = array
    # The identity moves it to the GPU, if there is one.
    return tf.identity(tf.experimental.dlpack.from_dlpack(aligned.__dlpack__()))


class Start(NamedTuple):
    """A round, with the server's and each client's state before its first call."""

    round: Round
    state: ServerState
    memory: Memory


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """What a run trains. Runs with one `architecture` may share their traced graphs."""

    network: Network
    data: FederatedData
    settings: TrainingSettings
    architecture: str | None = None
    secret: bytes = dataclasses.field(default=b"", repr=False)  # of a private run

    @functools.cached_property
    def message(self) -> TopK | Outputs | None:
        return message_of(self.network, self.settings, self.data)

    @functools.cached_property
    def parts(self) -> Parts:
        settings = self.settings
        parts = load_parts(settings, self.message.aggregator if self.message else None)
        if not settings.protects:
            return parts
        private.require_no_statistics(self.network)
        if settings.protects == "example":
            return private.for_examples(parts, self.network, settings)
        expected, (multiplier,) = cohort_size(self.data, settings), self.account.noise_multipliers
        noise = multiplier * settings.privacy_clip / expected
        return private.for_clients(parts, settings, noise, self.cohort / expected)

    @functools.cached_property
    def account(self) -> privacy.Account:
        return privacy.account(self.data, self.settings)

    @property
    def cohort(self) -> int:
        """The number of clients in a round, with those that only fill up a Poisson sample."""
        count, holders = (
            int(cohort_size(self.data, self.settings)),
            np.count_nonzero(self.data.sizes),
        )
        return privacy.room_for(count, holders) if self.settings.protects == "client" else count

    @functools.cached_property
    def totals(self) -> tuple[np.ndarray, ...]:
        """The data's, but with equal shares for protected clients, or with each one's noise."""
        shares, *others = self.data.totals
        if self.settings.protects == "client":
            return np.full_like(shares, self.account.sampling_rates[0] / self.cohort), *others
        noise = [self.account.noise_multipliers] if self.settings.protects else []
        return shares, *others, *np.array(noise, shares.dtype)

    def start(self, fixed_shape: bool = False) -> Start:
        settings, network = self.settings, self.network
        steps, decay = settings.part(StepSettings), settings.learning_rate_decay
        round_ = Round(network, steps, self.parts, decay, fixed_shape)
        seed = streams.generator(settings.seed, streams.Stream.SERVER).integers(2**62, size=2)
        if settings.protects == "client":
            seed = privacy.seeds(privacy.generator(self.secret, "server"))
        with GraphContext():
            return Start(round_, *round_.initial(settings.rate(network.width), tuple(seed)))

    def shared(self, trace: Callable[[], _T], *details: Hashable) -> _T:
        """Returns `trace()`, or what it gave for this architecture and these details before.

        Weights and data must be arguments of the graph, and `details` all else that it holds.
        """
        network = self.network
        if self.architecture is None or network.parameters > traces.MOST_PARAMETERS:
            return trace()
        shape = network.input_shape, network.outputs, network.dtype
        key = self.architecture, *shape, self.settings.deterministic, *details
        return traces.kept(key, trace)

    def shared_round(self, trace: Callable[[], _T], start: Start, *details: Hashable) -> _T:
        """`shared` for a graph of the round. A user's part may read anything, so it shares none."""
        if self.parts.sources:
            return trace()
        algorithm = dataclasses.replace(self.settings.part(AlgorithmSettings), prox_mu=None)
        steps: tuple = self.settings.part(StepSettings), self.settings.criterion.name
        steps += self.settings.protects, self.settings.protects and self.settings.privacy_clip
        shapes = specs_of(start.state.aggregator), self.message and self.message.shape
        return self.shared(trace, algorithm, *steps, *shapes, self.cohort, *details)


class Advance(NamedTuple):
    """Some rounds' outcome. All but `rounds` and `state` are of the last one."""

    rounds: int
    state: ServerState
    divergence: float  # Eq. 17; not finite if any client's θ is not
    start: Weights  # that its clients were sent
    clients: ClientStore  # their `ClientResult`s, in the plan's order
    measurements: tuple[float, ...] = ()


class Runtime(Protocol):
    block: int  # the most rounds that one call takes
    round: Round  # as it was traced

    def __call__(self, state: ServerState, plans: Plans, memory: Tables) -> Advance:
        """Trains the planned rounds, or up to one that diverges. `memory` is updated in place."""


def client_arrays(
    data: FederatedData, plan: Plan, totals: Sequence[np.ndarray] = ()
) -> list[ClientData]:
    """Each planned client's data as arrays, with only the examples that it uses in the round."""
    clients = []
    for client, seed, steps, batches in zip(*plan, strict=True):
        used = np.unique(batches[batches != NO_EXAMPLE])
        rows = np.where(batches == NO_EXAMPLE, NO_EXAMPLE, np.searchsorted(used, batches))
        own = [array[client] for array in totals or data.totals]
        planned = rows.astype("i"), np.int32(steps), seed, Memory(), tuple(own[3:])
        clients.append(ClientData._make([*(a[used] for a in data.examples), *own[:3], *planned]))
    return clients
