"""Our round against stock TFF, the native runtime, PyTorch and the matrix-product rate."""

import contextlib
import dataclasses
import json
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from absl import app, flags, logging

from benchmarks.timing import Side, interleaved, noise, table_row, timed
from tff_wide import backend
from tff_wide.backend import tf, tff
from tff_wide.data import FederatedData, plan_round
from tff_wide.models import building, costs
from tff_wide.models.network import Network
from tff_wide.runtimes import native
from tff_wide.settings import TrainingSettings
from tff_wide.training.trainer import Trainer

_CASES = {
    "FNN1": ("fnn", 1),
    "FNN16": ("fnn", 16),
    "FNN512": ("fnn", 512),
    "CNN1": ("cnn", 1),
    "CNN8": ("cnn", 8),
    "ResNet1": ("resnet", 1),
}
_RATE = 1e-3
_TORCH = flags.DEFINE_string("torch_python", None, "A Python with torch, to add the PyTorch loop.")
_ONLY = flags.DEFINE_list("cases", list(_CASES), "What to time.")
_SIDES = flags.DEFINE_list("sides", ["graph", "stock", "native"], "Which TFF sides to time.")
_REPEATS = flags.DEFINE_integer("repeats", 3, "Turns of each side.", 1)


def network_for(settings: TrainingSettings, data: FederatedData) -> Network:
    return Network(building.build_model(settings, data.input_shape, data.outputs), data.input_shape)


@contextlib.contextmanager
def ours(settings: TrainingSettings, data: FederatedData) -> Iterator[Side]:
    """Batch assembly and model divergence included."""
    with Trainer(network_for(settings, data), data, settings).running() as advance:
        yield timed(advance)


@contextlib.contextmanager
def stock(settings: TrainingSettings, data: FederatedData) -> Iterator[Side]:
    """`build_weighted_fed_avg`. In its favour, batches are ready and there is no divergence."""
    plan, steps = plan_round(data, settings, 1), settings.local_steps
    datasets = []
    for own in plan.batches:
        batches = np.resize(own, (steps, own.shape[1]))
        datasets.append(
            tf.data.Dataset.from_tensor_slices((data.x_train[batches], data.y_train[batches]))
        )
    template = network_for(settings, data).model

    def make_model() -> tff.learning.models.VariableModel:
        loss = tf.keras.losses.CategoricalCrossentropy(from_logits=True)
        model = tf.keras.models.clone_model(template)
        return tff.learning.models.from_keras_model(model, loss, datasets[0].element_spec)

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
def pytorch(settings: TrainingSettings, data: FederatedData) -> Iterator[Side]:
    command = [str(_TORCH.value), "-P", str(Path(__file__).with_name("torch_loop.py"))]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as loop:

        def ask(line: str) -> float:
            assert loop.stdout
            print(line, file=loop.stdin, flush=True)
            return float(loop.stdout.readline())

        case = {"model": settings.model, "width_factor": settings.width_factor, "rate": _RATE}
        ask(json.dumps(case | {"batch": settings.batch_size, "examples": len(data.x_train)}))
        yield lambda: ask("round")


def compare_rounds(name: str) -> None:
    model, k = _CASES[name]
    data = noise((28, 28, 1) if model == "fnn" else (32, 32, 3), 100 if k == 512 else 50_000)
    settings = TrainingSettings(model=model, width_factor=k, learning_rate=_RATE)
    makers = {
        "graph": ours(settings, data),
        "stock": stock(settings, data),
        "native": ours(dataclasses.replace(settings, runtime="native"), data),
        "torch": pytorch(settings, data),
    }
    matrix, threads = tf.random.normal([1500, 1500]), backend.parallelism()
    products = tf.function(lambda m: [m @ (m + i) for i in range(threads)])  # one for each thread
    with contextlib.ExitStack() as stack:
        wanted = [*_SIDES.value, *(["torch"] if _TORCH.value else [])]
        sides = {side: stack.enter_context(makers[side]) for side in wanted}
        ms = interleaved(sides | {"product": timed(lambda: products(matrix))}, _REPEATS.value)
    size = costs.model_size(building.sketch_model(settings, data.input_shape, 10), data.input_shape)
    flops = costs.round_flops(size, settings, data, np.arange(10))
    times = [ms.get(side, "-") for side in makers]
    ratios = [f"{ms[side] / ms['graph']:.2f}" if side in ms else "-" for side in ("stock", "torch")]
    rates = f"{flops / ms['graph'] / 1e6:.0f} of {threads * 2 * 1500**3 / ms['product'] / 1e6:.0f}"
    table_row(name, *times, *ratios, rates)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    print(f"Median ms per round on {backend.configure(None, 1)[0]} threads, {backend.device()}.\n")
    columns = (
        "graph",
        "stock TFF",
        "native",
        "PyTorch",
        "stock ÷ graph",
        "PyTorch ÷ graph",
        "GFLOP/s",
    )
    table_row("model", *columns)
    table_row(*["---"] * (len(columns) + 1))
    for name in _ONLY.value:
        compare_rounds(name)


if __name__ == "__main__":
    app.run(main)
