"""What the round trains at infinite width: one linear layer on the kernel's features."""

import dataclasses

import numpy as np

from tff_wide import machine
from tff_wide.backend import tf
from tff_wide.data import FederatedData
from tff_wide.models import keras_models
from tff_wide.models.network import Network
from tff_wide.settings import TrainingSettings


def linear_network(features: int, outputs: int, dtype: str) -> Network:
    """Φ(x)W with W⁰ = 0. It has no hidden layer, so its n is 1 and its rate η₀."""
    with keras_models.precision(dtype):
        layer = tf.keras.layers.Dense(outputs, use_bias=False, kernel_initializer="zeros")
        return Network(tf.keras.Sequential([tf.keras.Input([features]), layer]), [features])


def without_vanishing_terms(settings: TrainingSettings) -> TrainingSettings:
    """Weight decay and a pull towards the server carry the factor η₀/n, and no factor n."""
    mu = 0.0 if "prox_mu" in settings.options else None
    return dataclasses.replace(settings, weight_decay=0.0, prox_mu=mu)


def memory(settings: TrainingSettings, data: FederatedData) -> int:
    """An estimate of a run's peak memory in bytes: the features twice, or the kernel's factors."""
    sets = [x for x in (data.x_train, data.x_test, data.x_validation) if x is not None]
    rank = min(settings.kernel_rank, len(data.x_train))
    features = sum(map(len, sets)) * rank * np.dtype(settings.dtype).itemsize
    return (
        machine.PROCESS_BYTES + sum(x.nbytes for x in sets) + features + max(features, 32 * rank**2)
    )
