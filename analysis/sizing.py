"""Estimates a run's size and time, and refuses what cannot fit before it is allocated."""

from typing import NamedTuple

from analysis.settings import Settings
from tasks.task import Task
from tff_wide import machine
from tff_wide.data import cohort
from tff_wide.models import building, costs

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
    settings = task.settings
    data = task.data.pooled() if settings.algorithm == "centralized" else task.data
    sketch = building.sketch_model(settings, data.input_shape, data.outputs)
    size = costs.model_size(sketch, data.input_shape)
    clients = cohort(data, settings, 1)
    steps = settings.rounds * settings.local_steps * len(clients)
    evaluated = len(data.x_train) + (len(clients) + 1) * len(data.x_test)
    flops = settings.rounds * costs.round_flops(size, settings, data, clients)
    flops += (settings.rounds // settings.eval_every + 2) * evaluated * size.forward_flops
    seconds = flops / _FLOPS_PER_SECOND + steps * size.parameters / _PARAMETERS_PER_SECOND
    seconds = seconds / (settings.threads or machine.cores()) + steps / _STEPS_PER_SECOND
    memory = costs.training_memory(size, settings, data)
    return Estimate(size.parameters, memory, seconds + _SET_UP_SECONDS)


def require_run_fits(task: Task[Settings]) -> None:
    settings = task.settings
    machine.require_memory(
        estimate(task).memory,
        f"Training --model={settings.model} at --width_factor={settings.width_factor}",
        "Lower --width_factor, --clients_per_round, --batch_size or --local_steps.",
    )


def require_kernels_fit(rows: int, columns: int, copies: int, remedy: str) -> None:
    """Refuses to hold `copies` float64 matrices of this size."""
    needed = costs.PROCESS_BYTES + 8 * copies * rows * columns
    machine.require_memory(needed, f"Work on a {rows:,} × {columns:,} kernel", remedy)
