import numpy as np
import pytest
import scipy.special
import sklearn.metrics as sk
from hypothesis import given
from hypothesis import strategies as st

from tff_wide import metrics
from tff_wide.errors import UserError
from tff_wide.losses import LOSSES


def score(name, outputs, targets, loss="cross_entropy"):
    return metrics.METRICS[name].score(outputs, targets, LOSSES[loss])


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@given(seed=st.integers(0, 999), classes=st.integers(2, 5), absent=st.integers(0, 2))
def test_class_scores_are_scikit_learns(seed, classes, absent):
    rng, outputs = np.random.default_rng(seed), classes + absent
    present = rng.permutation(outputs)[:classes]
    y = np.concatenate([present, rng.choice(present, 30)])
    logits = rng.normal(size=(8, outputs))[rng.integers(8, size=len(y))]  # with ties
    p, targets = scipy.special.softmax(logits, axis=1), np.eye(outputs)[y]
    expected = {
        "loss": sk.log_loss(y, p, labels=range(outputs)),
        "accuracy": sk.accuracy_score(y, p.argmax(1)),
        "balanced_accuracy": sk.balanced_accuracy_score(y, p.argmax(1)),
        "auc": np.mean([sk.roc_auc_score(y == label, p[:, label]) for label in present]),
    }
    assert {name: score(name, logits, targets) for name in expected} == pytest.approx(
        expected, abs=1e-12
    )


@given(seed=st.integers(0, 999), classes=st.integers(2, 4))
def test_average_precision_is_the_rarer_class_or_the_mean_of_many(seed, classes):
    rng = np.random.default_rng(seed)
    y = np.r_[:classes, rng.choice(classes, 31, p=rng.dirichlet(np.ones(classes)))]
    logits = rng.normal(size=(8, classes))[rng.integers(8, size=len(y))]  # with ties
    p = scipy.special.softmax(logits, axis=1)
    each = [sk.average_precision_score(y == label, p[:, label]) for label in range(classes)]
    expected = each[np.bincount(y).argmin()] if classes == 2 else np.mean(each)
    found = score("average_precision", logits, np.eye(classes)[y])
    assert found == pytest.approx(expected, abs=1e-12)
    if classes == 2:
        found = score("average_precision", p[:, 1:], y[:, np.newaxis], "mse")
        assert found == pytest.approx(expected, abs=1e-12)


def test_one_output_under_mse_serves_two_classes():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=(40, 1))
    f = y + rng.normal(size=y.shape)
    assert score("auc", f, y, "mse") == pytest.approx(sk.roc_auc_score(y, f), abs=1e-12)
    assert score("balanced_accuracy", f, y, "mse") == sk.balanced_accuracy_score(y, f > 0.5)


@given(seed=st.integers(0, 99), outputs=st.integers(1, 3))
def test_regression_scores_are_scikit_learns(seed, outputs):
    y, noise = np.random.default_rng(seed).normal(size=(2, 20, outputs))
    assert score("r2", y + noise, y, "mse") == pytest.approx(sk.r2_score(y, y + noise), abs=1e-12)
    squares = sk.mean_squared_error(y, y + noise) * outputs
    assert score("loss", y + noise, y, "mse") == pytest.approx(squares / 2, abs=1e-12)


@pytest.mark.parametrize(
    ("name", "rows"), [("auc", 3), ("average_precision", 3), ("r2", 3), ("accuracy", 0)]
)
def test_a_score_that_does_not_exist_is_nan(name, rows):
    assert np.isnan(score(name, np.ones((rows, 2)), np.eye(2)[[0] * rows]))


def test_a_gap_is_a_fall_in_score_or_a_relative_rise_in_loss():
    assert metrics.choose(None, "classification").gap(0.75, 0.5) == 0.25
    assert metrics.choose(None, "regression").gap(2.0, 3.0) == 0.5
    with pytest.raises(UserError, match="--metric must be one of loss, r2 for regression"):
        metrics.choose("auc", "regression")
