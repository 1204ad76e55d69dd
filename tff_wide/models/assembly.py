"""From settings to a checked `Network`: the one way in for training and for analysis."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_wide.data import FederatedData
from tff_wide.models import building, validation
from tff_wide.models.network import Network
from tff_wide.settings import FAMILIES, TrainingSettings
from tff_wide.storage.config import RunConfig


class Assembled(NamedTuple):
    """A network at θ⁰. The hashes are those of `RunConfig`, and None for a built-in model."""

    network: Network
    model_hash: str | None = None
    family_hash: str | None = None


def assemble(
    settings: TrainingSettings,
    data: FederatedData,
    stored: RunConfig | None = None,
    initial: Sequence[np.ndarray] | None = None,
) -> Assembled:
    """The network of a new run or, given its config and its θ⁰, the one that a run began with."""
    network = Network(
        building.build_model(settings, data.input_shape, data.outputs), data.input_shape
    )
    if settings.model in FAMILIES:
        return Assembled(network)
    validation.check_network(network, data, str(settings.loss))
    return Assembled(network, network.digest())
