import numpy as np
import pandas as pd
import pytest
import scipy.special

import analysis
from analysis import Settings

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"client": RNG.choice(["a", "=b"], 400), "ward": RNG.choice(["x", "y"], 400)})
ROWS["mass"] = np.where(RNG.random(400) < 0.1, np.nan, RNG.normal(5000, 300, 400))
SCORE = ROWS["mass"].fillna(5000) / 100 + 4 * (ROWS["client"] == "a") + RNG.normal(size=400)
LINEAR = Settings(model="linear", solver="newton", dtype="float64", test_fraction=0)


@pytest.mark.parametrize(
    "labels, changes",
    [
        (SCORE, {"personalize": "all"}),
        (SCORE, {"algorithm": "local"}),
        (SCORE > 53, {"personalize": "bias", "solver": "descent", "class_weight": "balanced"}),
        (SCORE > 53, {"personalize": "bias", "calibration": "2,0,1"}),
    ],
)
def test_the_coefficients_give_the_models_predictions_from_raw_cells(
    labels, changes, tmp_path, undrawn
):
    analysis.train(LINEAR.replace(dataset=ROWS.assign(y=labels), **changes), tmp_path)
    report = analysis.report(tmp_path)
    assert "no test score" in report.findings[0] and "ward = x" in report.path.read_text()
    table = pd.read_csv(tmp_path / "coefficients.csv", index_col="input")
    raw = {"intercept": 1, "ward = x": ROWS["ward"] == "x", "ward = y": ROWS["ward"] == "y"}
    raw |= {"mass": ROWS["mass"].fillna(ROWS["mass"].median())}
    inputs = pd.DataFrame(raw | {"mass is missing": ROWS["mass"].isna()}).astype(float)
    own = table[["client " + name for name in ROWS["client"]]].add(table.get("shared", 0), axis=0)
    ours, model = (
        (inputs[table.index].to_numpy() * own.T).sum(axis=1),
        analysis.load_model(tmp_path),
    )
    if labels.dtype == bool:
        np.testing.assert_allclose(scipy.special.expit(ours), model.predict_proba(ROWS)[:, 1], 1e-9)
        shared = scipy.special.expit(inputs[table.index] @ table["shared"])
        np.testing.assert_allclose(shared, model.shared.predict_proba(ROWS)[:, 1], 1e-9)
    else:
        np.testing.assert_allclose(ours, model.predict(ROWS), rtol=1e-10)
        assert own.loc["mass"].mean() == pytest.approx(0.01, rel=0.05)
