"""How far finite networks are from the infinitely wide one, under cross-entropy."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app, flags

import analysis
from analysis.inference import intervals
from benchmarks.timing import table_row
from tff_wide.backend import tf
from tff_wide.models import keras_models
from tff_wide.models.network import Network
from tff_wide.training.trainer import Trainer

_FACTORS = flags.DEFINE_list("width_factors", ["4", "16", "64", "256"], "The finite widths.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "Seeds.", 1)
_SETTINGS = analysis.Settings(partition="dirichlet", train_per_class=100, eta0=0.8, rounds=50)


def centred(network: Network) -> Network:
    """f(x, θ) − f(x, θ⁰), whose outputs start at zero as the infinitely wide network's do."""
    frozen = tf.keras.models.clone_model(network.model)
    frozen.set_weights(network.model.get_weights())
    frozen.trainable, frozen._name = False, "initial"
    with keras_models.precision(network.dtype):
        x = tf.keras.Input(network.input_shape)
        model = tf.keras.Model(x, tf.keras.layers.Subtract()([network.model(x), frozen(x)]))
    return Network(model, network.input_shape, width=network.width)


def finite_outputs(settings: analysis.Settings) -> np.ndarray:
    experiment = analysis.Experiment(settings)
    trainer = Trainer(centred(experiment.network), experiment.data, experiment.settings)
    with trainer.running() as advance:
        while trainer.round < settings.rounds:
            advance(settings.rounds - trainer.round)
    return trainer.network.predict(trainer.state.weights, experiment.data.x_test).numpy()


def distances(seed: int, factors: Sequence[int]) -> list[float]:
    """‖f − f∞‖ / ‖f∞‖ over the test logits, for each width factor."""
    settings = _SETTINGS.replace(seed=seed)
    with tempfile.TemporaryDirectory() as folder:
        analysis.train(settings.replace(width_factor="inf"), folder)
        infinite = np.load(Path(folder, "test_outputs.npz"))["outputs"]
    errors = [finite_outputs(settings.replace(width_factor=k)) - infinite for k in factors]
    return [float(np.linalg.norm(error) / np.linalg.norm(infinite)) for error in errors]


def main(_: Sequence[str]) -> None:
    factors = list(map(int, _FACTORS.value))
    table = np.array([distances(seed, factors) for seed in range(_SEEDS.value)])
    table_row("n", *(8 * k for k in factors))
    table_row("distance", *(intervals.mean_interval(column).text() for column in table.T))
    print(f"Slope against n: {intervals.log_log_slope(factors, table).text()}")


if __name__ == "__main__":
    app.run(main)
