"""Our round against stock TFF, the native runtime, PyTorch, JAX, FedJAX and pfl."""

import contextlib
import dataclasses
import functools
import json
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags, logging

from benchmarks.timing import Side, interleaved, noise, table_row, timed
from tff_wide import backend
from tff_wide.backend import tf, tff
from tff_wide.data import FederatedData
from tff_wide.federated.robust import sort_clients
from tff_wide.models import keras_models
from tff_wide.models.network import Network
from tff_wide.plans import plan_round
from tff_wide.settings import TrainingSettings
from tff_wide.training.trainer import Trainer

_TABLE, _DIGITS, _PHOTOS = (20,), (28, 28, 1), (32, 32, 3)
_UNEVEN = np.random.default_rng(0).lognormal(3.6, 0.55, 65).astype(int).tolist()  # as schools are


class Case(NamedTuple):
    model: str
    width_factor: int
    shape: tuple[int, ...]
    sizes: Sequence[int] = (5000,) * 10
    batch: int = 64


CASES = {
    **{f"table{8 * k}": Case("fnn", k, _TABLE, [200] * 10, 32) for k in (1, 4, 16)},
    **{f"uneven{8 * k}": Case("fnn", k, _TABLE, _UNEVEN) for k in (1, 4, 16)},
    "FNN1": Case("fnn", 1, _DIGITS),
    "FNN16": Case("fnn", 16, _DIGITS),
    "FNN512": Case("fnn", 512, _DIGITS, [10] * 10),
    "CNN1": Case("cnn", 1, _PHOTOS),
    "CNN8": Case("cnn", 8, _PHOTOS),
    "ResNet1": Case("resnet", 1, _PHOTOS),
    "CNN32": Case("cnn", 32, _PHOTOS, [500] * 10),
}
_RATE = 1e-3
_TORCH = flags.DEFINE_string("torch_python", None, "A Python with torch, to add the PyTorch loop.")
_JAX = flags.DEFINE_string("jax_python", None, "A Python with jax, to add the JAX loop.")
_FEDJAX = flags.DEFINE_string("fedjax_python", None, "A Python with fedjax, to add it for FNNs.")
_PFL = flags.DEFINE_string("pfl_python", None, "A Python with pfl and torch, to add its simulator.")
_ONLY = flags.DEFINE_list("cases", list(CASES)[:-1], "What to time. CNN32 takes minutes.")
_SIDES = flags.DEFINE_list(
    "sides",
    ["graph", "stock", "native"],
    "Which TFF sides to time. There are also private, top_k, outputs, median, own_median, tf_sort.",
)
_CLOCK = flags.DEFINE_enum(
    "clock",
    "perf_counter",
    ["perf_counter", "process_time"],
    "Wall time, or CPU time for a busy machine. That misses TFF's worker, so use --sides=graph.",
)
_REPEATS = flags.DEFINE_integer("repeats", 3, "Turns of each side.", 1)


def network_for(settings: TrainingSettings, data: FederatedData) -> Network:
    return Network(
        keras_models.build_model(settings, data.input_shape, data.outputs), data.input_shape
    )


@contextlib.contextmanager
def ours(settings: TrainingSettings, data: FederatedData) -> Iterator[Side]:
    """Batch assembly and model divergence included. A call takes as many rounds as in a run."""
    trainer = Trainer(network_for(settings, data), data, settings)
    with trainer.running() as advance:

        def side() -> float:
            before = trainer.round
            seconds = timed(lambda: advance(settings.eval_every), _CLOCK.value)()
            return seconds / (trainer.round - before)

        yield side


@contextlib.contextmanager
def stock(settings: TrainingSettings, data: FederatedData) -> Iterator[Side]:
    """`build_weighted_fed_avg`. In its favour, batches are ready and there is no divergence."""
    from tff_wide.runtimes import native  # which the portable stack lacks

    plan, steps = plan_round(data, settings, 1), settings.local_steps
    datasets = []
    for own in plan.batches:
        batches = np.resize(own, (steps, own.shape[1]))
        datasets.append(
            tf.data.Dataset.from_tensor_slices((data.x_train[batches], data.y_train[batches]))
        )
    template = network_for(settings, data).model
    # A small client has smaller batches.
    spec = tuple(tf.TensorSpec([None, *s.shape[1:]], s.dtype) for s in datasets[0].element_spec)

    def make_model() -> tff.learning.models.VariableModel:
        loss = tf.keras.losses.CategoricalCrossentropy(from_logits=True)
        model = tf.keras.models.clone_model(template)
        return tff.learning.models.from_keras_model(model, loss, spec)

    process = tff.learning.algorithms.build_weighted_fed_avg(
        make_model, client_optimizer_fn=tff.learning.optimizers.build_sgdm(_RATE)
    )
    with native.worker_context() as context:
        with tff.framework.get_context_stack().install(context):
            weights = tff.learning.models.ModelWeights.from_model(
                template
            ).convert_variables_to_arrays()
            state = process.set_model_weights(process.initialize(), weights)

        def run_round() -> None:
            with tff.framework.get_context_stack().install(context):
                process.next(state, datasets)

        yield timed(run_round)


@contextlib.contextmanager
def loop_in(python: str, module: str, case: Case) -> Iterator[Side]:
    """A module in another environment. It answers a case, and each `round`, with its seconds."""
    with subprocess.Popen(
        [python, "-P", "-m", module, _CLOCK.value],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as loop:

        def ask(line: str) -> float:
            assert loop.stdout
            print(line, file=loop.stdin, flush=True)
            return float(loop.stdout.readline())

        ask(json.dumps(case._asdict() | {"rate": _RATE}))
        yield lambda: ask("round")


def median(sort: Callable[..., tf.Tensor], changes: list[tf.Tensor], _: object) -> list[tf.Tensor]:
    """As a user would write it."""
    low, high = (changes[0].shape[0] - 1) // 2, changes[0].shape[0] // 2
    return [(ordered[low] + ordered[high]) / 2 for ordered in map(sort, changes)]


def milliseconds(case: Case, loops: Mapping[str, tuple[str, str]]) -> dict[str, float]:
    """A round's time on each of the chosen sides, and in each of the `loops`."""
    data = noise(case.shape, sum(case.sizes), len(case.sizes))
    data = dataclasses.replace(data, client_train=np.arange(data.clients).repeat(case.sizes))
    loops = {name: loop for name, loop in loops.items() if name != "fedjax" or case.model == "fnn"}
    settings = TrainingSettings(
        model=case.model, width_factor=case.width_factor, batch_size=case.batch, learning_rate=_RATE
    )
    medians_by: list[tuple[str, Any]] = [
        ("median", "median"),
        ("own_median", functools.partial(median, sort_clients)),
        ("tf_sort", functools.partial(median, functools.partial(tf.sort, axis=0))),
    ]
    makers = {
        "graph": ours(settings, data),
        "stock": stock(settings, data),
        "native": ours(dataclasses.replace(settings, runtime="native"), data),
        **{m: ours(dataclasses.replace(settings, message=m), data) for m in ("top_k", "outputs")},
        "private": ours(dataclasses.replace(settings, epsilon=1), data),
        **{name: ours(dataclasses.replace(settings, aggregator=a), data) for name, a in medians_by},
    }
    with contextlib.ExitStack() as stack:
        sides = {name: stack.enter_context(makers[name]) for name in _SIDES.value}
        sides |= {name: stack.enter_context(loop_in(*loop, case)) for name, loop in loops.items()}
        medians = interleaved(sides, _REPEATS.value)
    return medians


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    print(f"Median ms per round on {backend.configure(None, 1)[0]} threads, {backend.device()}.\n")
    loops = {
        name: (python, f"benchmarks.{name}_loop")
        for name, python in (
            ("torch", _TORCH.value),
            ("jax", _JAX.value),
            ("fedjax", _FEDJAX.value),
            ("pfl", _PFL.value),
        )
        if python
    }
    columns = ["model", *_SIDES.value, *loops]
    table_row(*columns)
    table_row(*["---"] * len(columns))
    for name in _ONLY.value:
        medians = milliseconds(CASES[name], loops)
        table_row(name, *(medians.get(side, "-") for side in columns[1:]))


if __name__ == "__main__":
    app.run(main)
