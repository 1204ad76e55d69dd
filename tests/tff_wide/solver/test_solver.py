"""`--solver=newton` against pooled fits, a mixed model and descent, in float64."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import linear_model

import analysis
from analysis import Settings, UserError
from analysis.runs.scores import final_scores
from tasks.task import load_task
from tests.helpers import snapshot
from tff_wide.solver import computation
from tff_wide.solver.design import Design

RNG, ROWS = np.random.default_rng(0), 300
X, CLIENTS = RNG.normal(size=(ROWS, 3)), RNG.integers(12, size=ROWS)
TARGET = X @ [1, -2, 0.5] + RNG.normal(size=12)[CLIENTS] + RNG.normal(size=ROWS)
CLASSES = (X + RNG.gumbel(size=(ROWS, 3))).argmax(axis=1)


def settings_of(y, x=X, clients=CLIENTS, **flags):
    arrays = {"x_train": x, "y_train": y, "client_train": clients}
    usual = {"model": "linear", "solver": "newton", "dtype": "float64", "threads": 1}
    return Settings(dataset=arrays, **usual | flags)


def solved(settings, folder, name="final"):
    """The run's data, and its weights with the bias last."""
    analysis.train(settings, folder)
    kernel, bias = np.load(folder / f"{name}_weights.npz").values()
    weights = np.concatenate([kernel, bias[..., np.newaxis, :]], axis=-2)
    return load_task(settings).data, weights


def with_ones(x):
    return np.column_stack([x, np.ones(len(x))])


@pytest.mark.parametrize("partition", ["natural", "shards"])
def test_one_round_gives_pooled_ridge_regression(partition, tmp_path):
    settings = settings_of(np.c_[TARGET, X[:, 0] ** 2], weight_decay=0.3, partition=partition)
    data, weights = solved(settings, tmp_path)
    ridge = linear_model.Ridge(0.3 * len(data.x_train), fit_intercept=False)
    expected = ridge.fit(with_ones(data.x_train), data.y_train).coef_.T
    np.testing.assert_allclose(weights, expected, rtol=0, atol=1e-12)
    last = analysis.load_sweep(tmp_path).iloc[-1]
    assert (last["round"], last["bytes_communicated"]) == (1, 12 * 8 * (8 + 2 + 8 * 8 + 8 + 6))


@pytest.mark.parametrize("flags", [{"partition": "dirichlet"}, {"class_weight": "0:7"}], ids=str)
def test_it_gives_pooled_softmax_regression(flags, tmp_path):
    data, weights = solved(settings_of(CLASSES, weight_decay=0.01, **flags), tmp_path)
    x, y, factors = data.examples
    pooled = linear_model.LogisticRegression(
        C=1 / (0.01 * len(x)), fit_intercept=False, solver="newton-cg", tol=1e-12
    ).fit(with_ones(x), y.argmax(axis=1), factors)
    np.testing.assert_allclose(weights, pooled.coef_.T, rtol=0, atol=1e-8)


def test_it_is_where_fedavg_with_one_full_step_converges(tmp_path):
    settings = settings_of(CLASSES, weight_decay=0.2)
    steps = {"local_steps": 1, "batch_size": 0, "learning_rate": 1, "rounds": 150}
    _, reached = solved(settings.replace(solver="descent", **steps), tmp_path / "descent")
    np.testing.assert_allclose(solved(settings, tmp_path / "newton")[1], reached, atol=1e-11)


def test_shrunken_intercepts_are_those_of_a_mixed_model(tmp_path):
    from statsmodels.regression.mixed_linear_model import MixedLM

    settings = settings_of(TARGET, weight_decay=1e-14, personalize="bias")
    data, shared = solved(settings, tmp_path)
    model = MixedLM(data.y_train[:, 0], with_ones(data.x_train), data.client_train)
    mixed = model.fit(reml=True, method="bfgs", gtol=1e-9)
    np.testing.assert_allclose(shared[:, 0], mixed.fe_params, rtol=0, atol=1e-7)
    own = (solved(settings, tmp_path, "personal")[1] - shared)[:, -1, 0]
    np.testing.assert_allclose(own, np.ravel(list(mixed.random_effects.values())), atol=1e-7)


def test_personal_classifiers_are_a_stationary_point_with_one_penalty_for_each_block(tmp_path):
    y = (TARGET + X[:, 2] * (CLIENTS - 6) / 2 > 0).astype(int)
    settings = settings_of(y, weight_decay=0.01, personalize="all")
    (data, shared), (_, own) = solved(settings, tmp_path), solved(settings, tmp_path, "personal")
    x = with_ones(data.x_train)
    errors = special.softmax(np.einsum("nd,ndk->nk", x, own[data.client_train]), 1) - data.y_train
    np.testing.assert_allclose(x.T @ errors / len(x), -0.01 * shared, rtol=0, atol=1e-8)
    penalties = -np.array([x[rows].T @ errors[rows] for rows in data.members]) / (own - shared)
    for block in (penalties[:, :-1], penalties[:, -1]):
        np.testing.assert_allclose(block, block.mean(), rtol=1e-4)


def test_infinite_width_learns_a_curve_under_any_split_and_holds_no_row(tmp_path):
    y = np.abs(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.1 * RNG.normal(size=ROWS)
    settings = settings_of(y, model="fnn", width_factor="inf", dtype="float32")
    outputs = []
    for partition in ("natural", "shards"):
        analysis.train(settings.replace(partition=partition), folder := tmp_path / partition)
        outputs.append((held := np.load(folder / "test_outputs.npz"))["outputs"])
    np.testing.assert_allclose(*outputs, rtol=0, atol=1e-5)
    assert final_scores(folder)["test_r2"] > 0.8
    task, landmarks = load_task(settings), np.load(folder / "features.npz")["landmarks"]
    assert np.abs(landmarks[:, np.newaxis] - task.data.x_train).sum(axis=2).min() > 1e-3
    predicted = analysis.load_model(folder).predict(X[held["rows"]])
    np.testing.assert_allclose(predicted, task.encoding.targets(outputs[1]), atol=1e-4)


def test_a_client_alone_is_the_solver_on_its_rows_only(tmp_path):
    flags = {"input_scaling": "none", "algorithm": "local"}
    data, alone = solved(settings_of(CLASSES, **flags), tmp_path / "all")
    rows = data.members[4]
    arrays = {"x_train": data.x_train[rows], "y_train": data.y_train[rows]}
    arrays |= {"x_test": data.x_test, "y_test": data.y_test}
    by_itself = Settings(dataset=arrays, model="linear", solver="newton", dtype="float64")
    _, expected = solved(by_itself.replace(input_scaling="none", clients=1), tmp_path / "one")
    np.testing.assert_allclose(alone[4], expected, rtol=0, atol=1e-10)
    assert analysis.load_sweep(tmp_path / "all")["bytes_communicated"].max() == 0


@pytest.mark.parametrize("flags", [{"personalize": "all"}, {"algorithm": "local"}], ids=str)
@pytest.mark.parametrize("classes", [True, False])
def test_it_holds_up_under_separable_classes_lone_rows_and_useless_columns(
    flags, classes, tmp_path
):
    x = np.column_stack([X, np.ones(ROWS), X[:, 0], np.zeros(ROWS)])
    y = 3 * X[:, 0] - X[:, 1]
    clients = np.where(np.arange(ROWS) < 5, 2 + np.arange(ROWS), y > 0)  # one class, or one row
    settings = settings_of((y > 0) * 1 if classes else y, x, clients, dtype="float32", **flags)
    analysis.train(settings.replace(class_weight="1:50" if classes else None), tmp_path)
    assert next(iter(final_scores(tmp_path).values())) > 0.9


def test_its_folder_is_an_ordinary_one(tmp_path, undrawn):
    table = pd.DataFrame(X).add_prefix("x").assign(label=TARGET, client=CLIENTS)
    settings = settings_of(TARGET, personalize="bias").replace(dataset=table)
    analysis.train(settings, tmp_path)
    before = snapshot(tmp_path)
    analysis.train(settings, tmp_path)
    for other in (None, "none", "all"):
        with pytest.raises(UserError, match=r"--personalize is .* here and bias there"):
            analysis.train(settings.replace(personalize=other), tmp_path)
    assert snapshot(tmp_path) == before
    held, encoding = np.load(tmp_path / "test_outputs.npz"), load_task(settings).encoding
    ours = held["client_test"] == 3
    predicted = analysis.load_model(tmp_path, client=3).predict(table.iloc[held["rows"][ours]])
    np.testing.assert_allclose(predicted, encoding.targets(held["personal_outputs"][ours]))
    assert "The final test loss" in analysis.report(tmp_path).findings[0]
    (tmp_path / "final_weights.npz").write_bytes(b"cut")
    analysis.train(settings, tmp_path)
    again = analysis.load_model(tmp_path, client=3).predict(table.iloc[held["rows"][ours]])
    np.testing.assert_array_equal(again, predicted)
    with pytest.raises(UserError, match="--solver is descent here"):
        analysis.train(settings.replace(solver="descent"), tmp_path)


def test_a_sweep_reports_each_row_by_its_clients_solved_model(tmp_path, undrawn):
    settings = settings_of(TARGET + CLIENTS, personalize="bias")
    for seed in (0, 1):
        analysis.train(settings.replace(seed=seed), tmp_path / str(seed))
    held = [np.load(path) for path in tmp_path.glob("*/test_outputs.npz")]
    loss = np.mean([np.square(h["personal_outputs"] - h["targets"]).mean() / 2 for h in held])
    assert f"The final test loss is {loss:.4g}." in analysis.report(tmp_path).findings[0]


def test_the_server_gets_only_sums_whose_shapes_hold_no_rows():
    round_ = computation.newton_round(Design(3, 0, 1, 2, softmax=True, estimates=True))
    assert "float64[?,4]" in str(round_.type_signature.parameter[1])
    result, syntax = round_.type_signature.result, str(round_.to_building_block())
    assert "?" not in str(result) and "CLIENTS" not in str(result)
    assert syntax.count("federated_sum") == 1 and "federated_aggregate" not in syntax


def test_what_cannot_be_solved_is_refused(tmp_path):
    for flags in ({"model": "fnn"}, {"algorithm": "scaffold"}, {"clip_norm": 1}):
        with pytest.raises(UserError, match="--solver=newton"):
            settings_of(TARGET, **flags)
    with pytest.raises(UserError, match="the limit is 3,000 weights"):
        analysis.train(settings_of(CLASSES, RNG.normal(size=(ROWS, 1500))), tmp_path / "run")
    assert not (tmp_path / "run").exists()
