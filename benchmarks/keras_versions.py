"""CPU milliseconds of a dense model's round in Keras 2 and in Keras 3. Needs the portable stack."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.timing import Side, interleaved, noise, table_row
from tff_wide.backend import tf
from tff_wide.data import FederatedData
from tff_wide.models import assembly
from tff_wide.settings import TrainingSettings
from tff_wide.training.trainer import Trainer


def dense(keras: Any, width_factor: int, input_shape: tuple[int, ...], outputs: int) -> Any:
    hidden = [keras.layers.Dense(8 * width_factor, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input(input_shape), *hidden, keras.layers.Dense(outputs)])


@contextlib.contextmanager
def rounds(keras: Any, width_factor: int, data: FederatedData) -> Iterator[Side]:
    model: Any = functools.partial(dense, keras)
    settings = TrainingSettings(model=model, width_factor=width_factor, learning_rate=1e-3)
    trainer = Trainer(assembly.assemble(settings, data).network, data, settings)
    with trainer.running() as advance:

        def side() -> float:
            before, started = trainer.round, time.process_time()
            advance(settings.eval_every)
            return (time.process_time() - started) / (trainer.round - before)

        yield side


def main() -> None:
    import keras

    data = noise((784,), 5000)
    table_row("n", "Keras 2", "Keras 3", "Ratio")
    for width_factor in (1, 16, 128):
        with rounds(tf.keras, width_factor, data) as old, rounds(keras, width_factor, data) as new:
            two, three = interleaved({"2": old, "3": new}, 3).values()
        table_row(8 * width_factor, two, three, f"{three / two:.2f}")


if __name__ == "__main__":
    main()
