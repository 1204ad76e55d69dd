"""The memory that a run takes."""

import math

import numpy as np

from tff_wide import machine
from tff_wide.data import FederatedData, anchor_count, batch_sizes, cohort_size, step_counts
from tff_wide.models.size_counts import ModelSize
from tff_wide.settings import TrainingSettings


def training_memory(size: ModelSize, settings: TrainingSettings, data: FederatedData) -> int:
    """Estimates a run's peak memory in bytes."""
    cohort = int(cohort_size(data, settings))
    parallel = min(cohort, settings.threads or machine.cores())
    batches = batch_sizes(data, settings)
    # A client gathers all its batches at once, and a full batch only once.
    several = (batches < data.sizes) | settings.augment
    gathered = int((batches * np.where(several, step_counts(data, settings), 1)).max())
    per_client = 3 * size.activations * int(batches.max())
    per_client += gathered * math.prod(data.input_shape)
    numbers = _copies(settings, data, cohort, parallel) * size.parameters + parallel * per_client
    sets = data.x_train, data.x_test, data.x_validation, data.x_anchors
    numbers += 2 * sum(x.size for x in sets if x is not None)
    if settings.sends_outputs:  # the anchors' kernel and its factors
        anchors = anchor_count(data, settings)
        factors = (data.outputs + 3 * parallel) * size.activations + 2 * size.unfactored
        numbers += anchors * (8 * anchors + factors)
    return machine.PROCESS_BYTES + numbers * np.dtype(settings.dtype).itemsize


def _copies(settings: TrainingSettings, data: FederatedData, cohort: int, parallel: int) -> int:
    """How many vectors of θ's length a round holds, with `parallel` clients training at once."""
    method, clients = settings.method, int(np.count_nonzero(data.sizes))
    optimizer = 2 if settings.adam else int(settings.momentum > 0)
    in_a_step = 3 + 2 * optimizer  # a moment's old and new values
    copies = 7 + 2 * method.server_vectors + cohort + in_a_step * parallel
    copies += max(method.client_vectors, method.isolates, settings.compresses) * (
        3 * cohort + clients
    )
    copies += clients if settings.personalize == "all" else 0
    copies += 0 if settings.aggregator == "mean" else 2 * cohort  # stacked, and sorted
    if settings.runtime == "native":
        copies += 4 * cohort
    return copies
