"""What a model and a run cost: parameters, arithmetic and memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tff_wide import machine
from tff_wide.backend import tf
from tff_wide.data import FederatedData, batch_sizes, cohort_size
from tff_wide.models import building
from tff_wide.models.network import observed
from tff_wide.settings import TrainingSettings

PROCESS_BYTES = 8 * 10**8  # Python, TensorFlow and TFF


class ModelSize(NamedTuple):
    parameters: int  # trainable
    activations: int  # numbers that a forward pass produces for one example
    forward_flops: int  # for one example: two for each multiply-add with a weight matrix


def model_size(model: tf.keras.Model, input_shape: tuple[int, ...]) -> ModelSize:
    """Sizes a model, or a sketch of one, from a symbolic forward pass."""
    activations = flops = 0

    def count(layer: tf.keras.layers.Layer, inputs: Any, call: Callable[[], Any]) -> Any:
        nonlocal activations, flops
        outputs = call()
        shape = [size or 1 for size in tf.nest.flatten(outputs)[0].shape[1:]]
        activations += math.prod(shape)
        if not isinstance(layer, tf.keras.layers.Embedding):
            matrices = sum(math.prod(w.shape) for w in layer.weights if len(w.shape) > 1)
            recurrent = isinstance(layer, tf.keras.layers.RNN)
            positions = tf.nest.flatten(inputs)[0].shape[1] if recurrent else math.prod(shape[:-1])
            flops += 2 * matrices * (positions or 1)
        return outputs

    layers = building.all_layers(model)
    recurrent = [layer for layer in layers if isinstance(layer, tf.keras.layers.RNN)]
    cells = [cell for layer in recurrent for cell in building.all_layers(layer)[1:]]
    leaves = [x for x in layers if len(building.all_layers(x)) == 1 and x not in cells] + recurrent
    with observed(leaves, count):
        spec = tf.TensorSpec([1, *input_shape], model.dtype)
        tf.function(lambda x: model(x, training=False), autograph=False).get_concrete_function(spec)
    parameters = sum(math.prod(variable.shape) for variable in model.trainable_variables)
    return ModelSize(parameters, activations, flops)


def round_flops(
    size: ModelSize, settings: TrainingSettings, data: FederatedData, clients: np.ndarray
) -> int:
    """Training arithmetic of these clients in a round. A backward pass counts as two forward."""
    examples = int(batch_sizes(data, settings)[clients].sum())
    return 3 * size.forward_flops * settings.local_steps * examples


def training_memory(size: ModelSize, settings: TrainingSettings, data: FederatedData) -> int:
    """An estimate of a run's peak memory in bytes."""
    cohort = int(cohort_size(data, settings))
    parallel = min(cohort, settings.threads or machine.cores())
    copies = 7 + cohort + max(cohort, 3 * parallel)  # an evaluation forms each local model
    if settings.algorithm == "scaffold":
        copies += 3 * cohort + np.count_nonzero(data.sizes)
    if settings.runtime == "native":
        copies += 4 * cohort
    batch = int(batch_sizes(data, settings).max())
    batches = settings.local_steps if batch < data.sizes.max() or settings.augment else 1
    per_client = batch * (3 * size.activations + batches * math.prod(data.input_shape))
    numbers = int(copies) * size.parameters + parallel * per_client
    numbers += 2 * (data.x_train.size + data.x_test.size)
    return PROCESS_BYTES + numbers * np.dtype(settings.dtype).itemsize
