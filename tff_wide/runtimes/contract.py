"""What every runtime takes and gives."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tff_wide.backend import tf
from tff_wide.data import NO_EXAMPLE, FederatedData, Plan, round_examples
from tff_wide.federated.messages import Message, message_of
from tff_wide.federated.values import ClientData, ServerState
from tff_wide.models.network import Network, Tensors, Weights
from tff_wide.runtimes.lowering import ClientStore
from tff_wide.settings import TrainingSettings

_ALIGNMENT = 64  # bytes, as TensorFlow's kernels need

Memory = list[np.ndarray]  # for each tensor that clients keep: [all clients, ...]


def as_tensor(array: np.ndarray) -> tf.Tensor:
    """`tf.constant`, which for a moment holds two copies of the array, with only one."""
    raw = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    aligned = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    aligned[...] = array
    # The identity moves it to the GPU, if there is one.
    return tf.identity(tf.experimental.dlpack.from_dlpack(aligned.__dlpack__()))


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """What a run trains. Runs with one `architecture` may share their traced graphs."""

    network: Network
    data: FederatedData
    settings: TrainingSettings
    architecture: str | None = None

    @functools.cached_property
    def resident(self) -> Tensors:
        """`data.examples` as tensors."""
        return tuple(map(as_tensor, self.data.examples))

    @functools.cached_property
    def message(self) -> Message:
        return message_of(self.network, self.settings, self.data)

    def untrained(self) -> "Problem":
        """With only the precision and the loss, for graphs that all ways of training share."""
        kept = TrainingSettings(dtype=self.settings.dtype, loss=self.settings.loss)
        return dataclasses.replace(self, settings=kept)

    @property
    def rows(self) -> int:
        """The most examples that a client processes in a round."""
        return int(round_examples(self.data, self.settings).max())


class Advance(NamedTuple):
    """Some rounds' outcome. All but `rounds` and `state` are of the last one."""

    rounds: int
    state: ServerState
    divergence: float  # Eq. 17; not finite if any client's θ is not
    start: Weights  # that its clients were sent
    clients: ClientStore  # their `ClientResult`s, in the plan's order


class Runtime(Protocol):
    block: int  # the most rounds that one call takes

    def __call__(self, state: ServerState, plans: Sequence[Plan], memory: Memory) -> Advance:
        """Trains the planned rounds, or up to one that diverges. `memory` is updated in place."""


def own_data(data: FederatedData, plan: Plan, memory: Memory) -> list[ClientData]:
    """Each planned client's data as arrays, with only the examples that it uses in the round."""
    held, (x, y, factors) = [], data.examples
    for client, seed, steps, batches in zip(*plan, strict=True):
        used = np.unique(batches[batches != NO_EXAMPLE])
        rows = np.where(batches == NO_EXAMPLE, NO_EXAMPLE, np.searchsorted(used, batches))
        held.append(
            ClientData(
                x=x[used],
                y=y[used],
                factors=factors[used],
                batches=rows.astype(np.int32),
                steps=np.int32(steps),
                share=data.shares[client],
                seed=seed,
                memory=tuple(kept[client] for kept in memory),
            )
        )
    return held


def remember(memory: Memory, plan: Plan, clients: ClientStore) -> None:
    """Stores what the clients of a round keep for their next one."""
    if memory:
        store = ClientStore(clients.spec.memory, clients.tensors[-len(memory) :])
        for position, client in enumerate(plan.clients.tolist()):
            for kept, tensor in zip(memory, store[position], strict=True):
                kept[client] = tensor
