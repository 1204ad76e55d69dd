"""Estimates a run's size and time, and refuses what cannot fit before it is allocated."""

import dataclasses
import functools
from typing import NamedTuple

from analysis.settings import Settings
from tasks.task import Task
from tff_wide import backend, limit_model, machine
from tff_wide.data import anchor_count, cohort, round_examples, step_counts
from tff_wide.models import keras_models, run_costs
from tff_wide.models.size_counts import ModelSize, model_size
from tff_wide.settings import FAMILIES, ModelSettings

# A laptop's rates for each thread. They only have to give the order of magnitude.
_FLOPS_PER_SECOND = 8e10
_PARAMETERS_PER_SECOND = 8e8
_STEPS_PER_SECOND = 6e3
_SET_UP_SECONDS = 2


class Estimate(NamedTuple):
    """A run's trainable parameters, its peak memory in bytes and a rough time in seconds."""

    parameters: int
    memory: int
    seconds: float


def estimate(task: Task[Settings]) -> Estimate:
    """Sizes a run from a sketch of its model, which takes no memory."""
    settings = task.settings
    data = task.data.pooled() if settings.method.pools else task.data
    clients = cohort(data, settings, 1)
    if settings.infinite:  # one linear layer on the kernel's features
        rank = min(settings.kernel_rank, len(data.x_train))
        size = ModelSize(rank * data.outputs, data.outputs, 2 * rank * data.outputs)
        memory, flops = limit_model.memory(settings, data), 4 * len(data.x_train) * rank**2
    else:
        if settings.model not in FAMILIES:  # it may have been edited
            _model_size.cache_clear()
        model = dataclasses.replace(settings.part(ModelSettings), seed=0)
        size = _model_size(model, data.input_shape, data.outputs)
        memory, flops = run_costs.training_memory(size, settings, data), 0
    steps = settings.rounds * int(step_counts(data, settings)[clients].sum())
    evaluated = len(data.x_train) + (len(clients) + 1) * len(data.x_test)
    trained = settings.rounds * int(round_examples(data, settings)[clients].sum())
    flops += 3 * trained * size.forward_flops  # a backward pass counts as two forward
    if settings.sends_outputs:  # the simulation decodes once, and for each client that is sampled
        anchors = anchor_count(data, settings)
        solves = 1 + (len(clients) if settings.clients_per_round else 0)
        passes = 3 * len(clients) + 24 * solves + data.outputs
        kernel = 2 * anchors * (size.unfactored + data.outputs * size.activations)
        flops += settings.rounds * anchors * (passes * size.forward_flops + kernel)
    flops += (settings.rounds // settings.eval_every + 2) * evaluated * size.forward_flops
    seconds = flops / _FLOPS_PER_SECOND + steps * size.parameters / _PARAMETERS_PER_SECOND
    seconds = seconds / (settings.threads or machine.cores()) + steps / _STEPS_PER_SECOND
    return Estimate(size.parameters, memory, seconds + _SET_UP_SECONDS)


@functools.cache
def _model_size(settings: ModelSettings, input_shape: tuple[int, ...], outputs: int) -> ModelSize:
    return model_size(keras_models.sketch_model(settings, input_shape, outputs), input_shape)


def require_run_fits(task: Task[Settings]) -> None:
    """Refuses a run that is too large for the host or, where it trains on one, for the GPU."""
    settings, needed = task.settings, estimate(task).memory
    what = f"Training --model={settings.model} at --width_factor={settings.width_factor}"
    code = "unsuited_message" if settings.compresses else "memory"
    remedy = "Lower --width_factor, --clients_per_round, --batch_size or --local_steps."
    if settings.sends_outputs:
        remedy = "Lower --message_size, --width_factor or --clients_per_round."
    if settings.infinite:
        what, code = f"--width_factor=inf with --model={settings.model}", "no_limit"
        remedy = "Lower --kernel_rank or --train_per_class."
    machine.require_memory(needed, what, remedy, code=code)
    if backend.device().startswith("GPU"):
        machine.require_memory(needed, what, remedy, gpu=True, code=code)


def require_kernels_fit(rows: int, columns: int, copies: int, remedy: str) -> None:
    """Refuses to hold `copies` float64 matrices of this size."""
    needed = machine.PROCESS_BYTES + 8 * copies * rows * columns
    machine.require_memory(needed, f"Work on a {rows:,} × {columns:,} kernel", remedy)
