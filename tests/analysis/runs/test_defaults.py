"""With no flag but the data's, a run gives the right number, or stops."""

import json

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis import DivergedError, Settings, UserError
from analysis.runs.scores import final_scores
from tests.helpers import flat
from tff_wide.backend import tf

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.normal(size=(400, 2)), columns=["a", "b"]).assign(
    client=np.arange(400) % 2
)
SIGNAL = TABLE.a + TABLE.b + 0.3 * RNG.normal(size=400)
AGES = Settings(dataset=TABLE.assign(label=45 + 8 * SIGNAL), width_factor=1, rounds=20, threads=1)


def scores_of(settings, folder):
    analysis.train(settings, folder)
    return final_scores(folder)


def test_a_targets_units_change_only_its_rmse(tmp_path):
    years = scores_of(AGES, tmp_path / "years")
    small = scores_of(AGES.replace(dataset=TABLE.assign(label=SIGNAL / 100)), tmp_path / "small")
    assert list(years)[:2] == ["test_r2", "test_rmse"] and years["test_r2"] > 0.9
    assert small["test_r2"] == pytest.approx(years["test_r2"], abs=1e-4)
    rows = AGES.dataset.value.iloc[np.load(tmp_path / "years/test_outputs.npz")["rows"]]
    errors = analysis.load_model(tmp_path / "years").predict(rows) - rows.label
    stored = analysis.load_sweep(tmp_path / "years")["test_rmse"].iloc[-1]
    assert [years["test_rmse"], stored] == pytest.approx([np.sqrt((errors**2).mean())] * 2, 1e-5)


def test_one_wild_cell_costs_almost_nothing(tmp_path):
    clean = AGES.replace(dataset=TABLE.assign(label=SIGNAL > 0))
    wild = clean.replace(dataset=clean.dataset.value.assign(a=TABLE.a.mask(TABLE.index == 3, 1e6)))
    scores = [scores_of(s, tmp_path / str(i))["test_accuracy"] for i, s in enumerate((clean, wild))]
    assert scores[1] == pytest.approx(scores[0], abs=0.03) and scores[1] > 0.85


@pytest.mark.parametrize(
    ("flags", "first"),
    [
        ({"algorithm": "local"}, "test_r2"),
        ({"personalize": "all", "personalize_steps": 200}, "personal_r2"),
    ],
)
def test_each_row_is_scored_by_its_own_clients_model(flags, first, tmp_path):
    opposite = AGES.replace(dataset=TABLE.assign(label=SIGNAL * (2 * TABLE.client - 1)), **flags)
    name, score = next(iter(scores_of(opposite, tmp_path).items()))
    assert name == first and score > 0.8 > 0.2 > analysis.load_sweep(tmp_path)["test_r2"].iloc[-1]


def test_a_rare_label_leads_with_auc_in_a_run_and_in_its_report(tmp_path, undrawn):
    rare = AGES.replace(dataset=TABLE.assign(label=SIGNAL > 2))
    assert next(iter(scores_of(rare, tmp_path))) == "test_auc"
    assert "AUC" in analysis.report(tmp_path).findings[0]


def test_a_regression_that_diverges_at_the_default_rate_finds_a_lower_one(tmp_path):
    far = np.arange(400) < 12  # one client, far from the others in every column
    rng = np.random.default_rng(0)
    table = pd.DataFrame({f"x{i}": rng.normal(size=400) + 12 * far for i in range(8)})
    table = table.assign(label=table.sum(axis=1) + rng.normal(size=400), client=far)
    settings = AGES.replace(dataset=table)
    with pytest.raises(DivergedError):
        analysis.train(settings.replace(learning_rate=0.1), tmp_path / "given")
    assert scores_of(settings, tmp_path / "open")["test_r2"] > 0.4
    analysis.train(settings.replace(rounds=21), tmp_path / "open")
    assert set(analysis.load_sweep(tmp_path / "open")["learning_rate"]) == {0.01}


def dying(k, shape, outputs):
    """Its hidden unit is alive at first, and a step of weight decay 2/η turns it off for all."""
    layers, constant = tf.keras.layers, tf.keras.initializers.Constant
    hidden = layers.Dense(1, "relu", True, constant(0.1), constant(5))
    return tf.keras.Sequential([tf.keras.Input(shape), hidden, layers.Dense(outputs)])


@pytest.mark.parametrize("algorithm", ["fedavg", "local"])
def test_a_run_whose_outputs_are_a_constant_has_diverged(algorithm, tmp_path):
    flags = {"learning_rate": 1e-3, "weight_decay": 2000, "rounds": 1, "local_steps": 1}
    with pytest.raises(DivergedError, match="collapsed to a constant"):
        analysis.train(AGES.replace(model=dying, algorithm=algorithm, **flags), tmp_path)
    assert set(analysis.load_sweep(tmp_path)["state"]) == {"diverged"}
    with pytest.raises(UserError, match="no final model"):
        analysis.load_model(tmp_path)


def test_personal_models_that_collapse_have_diverged_and_constant_inputs_have_not(tmp_path):
    flags = {"learning_rate": 1e-9, "weight_decay": 2000, "rounds": 1, "personalize": "all"}
    flags |= {"personalize_rate": 1e-3, "personalize_steps": 1}
    with pytest.raises(DivergedError, match="personal models diverged"):
        analysis.train(AGES.replace(model=dying, **flags), tmp_path / "personal")
    blind = AGES.replace(dataset=AGES.dataset.value.assign(a=1, b=2))
    assert scores_of(blind, tmp_path / "blind")["test_r2"] < 0.01


def compiled(loss, activation=None, kind=tf.keras.Sequential):
    def build(k, shape, outputs):
        model = kind([tf.keras.Input(shape), tf.keras.layers.Dense(outputs, activation)])
        if loss:
            model.compile("sgd", loss)
        return model

    return build


def test_a_compiled_model_trains_on_its_loss_unless_another_is_given(tmp_path):
    def weights(name, own, **flags):
        analysis.train(AGES.replace(model=compiled(own), rounds=2, **flags), tmp_path / name)
        return flat(np.load(tmp_path / name / "final_weights.npz").values())

    def absolute(targets, outputs):
        return tf.abs(targets - outputs)[:, 0]

    own, told = weights("own", "mae"), weights("told", "mae", loss="mse")
    np.testing.assert_allclose(own, weights("given", None, loss=absolute), atol=1e-6)
    np.testing.assert_array_equal(own, weights("own", "mae"))
    assert np.abs(own - told).max() > 0.01
    assert json.loads((tmp_path / "told/config.json").read_bytes())["loss"] == "mse"
    for name, loss in (("told", "mae"), ("own", "log_cosh"), ("own", None)):
        with pytest.raises(UserError, match="--loss"):
            weights(name, loss)


class Stepping(tf.keras.Sequential):
    def train_step(self, data):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("model", "classes", "answer"),
    [
        (compiled(None, kind=Stepping), False, {"loss": "mse"}),
        (compiled("hinge"), True, {"loss": "cross_entropy"}),
        (compiled("mape"), False, {"standardize_targets": False}),
        (compiled(None, "softplus"), False, {"standardize_targets": False}),
    ],
    ids=["train_step", "hinge", "a ratio", "never negative"],
)
def test_a_model_that_the_defaults_would_train_wrongly_asks(model, classes, answer, tmp_path):
    labels = SIGNAL > 0 if classes else SIGNAL + 9
    settings = AGES.replace(model=model, dataset=TABLE.assign(label=labels), rounds=1)
    with pytest.raises(UserError) as stopped:
        analysis.train(settings, tmp_path / "run")
    ((name, value),) = answer.items()
    assert stopped.value.notice.fix == f"--{name}={value}".lower() and not any(tmp_path.iterdir())
    analysis.Experiment(settings.replace(**answer))


def test_a_sweep_of_widths_stops_at_a_model_that_has_one_size(tmp_path, one_worker):
    def fixed(k, shape, outputs):
        return tf.keras.Sequential([tf.keras.Input(shape), tf.keras.layers.Dense(outputs)])

    with pytest.raises(UserError, match="--grid=width_factor=1"):
        analysis.sweep(AGES.replace(model=fixed), tmp_path, grid={"width_factor": [1, 4]})
    assert not any(tmp_path.iterdir())
