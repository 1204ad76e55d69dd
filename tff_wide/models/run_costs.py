"""What a run costs: arithmetic and memory."""

import math

import numpy as np

from tff_wide import machine
from tff_wide.data import (
    FederatedData,
    anchor_count,
    batch_sizes,
    cohort_size,
    round_examples,
    step_counts,
)
from tff_wide.models.size_counts import ModelSize
from tff_wide.settings import TrainingSettings

PROCESS_BYTES = 8 * 10**8  # Python, TensorFlow and TFF


def round_flops(
    size: ModelSize, settings: TrainingSettings, data: FederatedData, clients: np.ndarray
) -> int:
    """Training arithmetic of these clients in a round. A backward pass counts as two forward."""
    return 3 * size.forward_flops * int(round_examples(data, settings)[clients].sum())


def training_memory(size: ModelSize, settings: TrainingSettings, data: FederatedData) -> int:
    """An estimate of a run's peak memory in bytes."""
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
    return PROCESS_BYTES + numbers * np.dtype(settings.dtype).itemsize


def _copies(settings: TrainingSettings, data: FederatedData, cohort: int, parallel: int) -> int:
    """How many vectors of θ's length a round holds, with `parallel` clients training at once."""
    method = settings.method
    optimizer = 2 if settings.adam else int(settings.momentum > 0)
    in_a_step = 3 + 2 * optimizer  # a moment's old and new values
    copies = 7 + 2 * method.moments + cohort
    copies += max(cohort, in_a_step * parallel)  # an evaluation forms each local model
    if method.controls or method.isolates or settings.compresses:  # each client keeps a vector
        copies += 3 * cohort + int(np.count_nonzero(data.sizes))
    if settings.runtime == "native":
        copies += 4 * cohort
    return copies
