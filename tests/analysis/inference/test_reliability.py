from pathlib import Path

import numpy as np
import pytest
import scipy.special

from analysis.inference import reliability
from analysis.results.load import Outputs, Run
from tff_wide.calibration import Correction
from tff_wide.losses import CROSS_ENTROPY
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import State


def runs(seed, distort=lambda logits: logits, folds=3, rows=300, classes=2, copies=1):
    """The labels are drawn from the logits before they are distorted."""
    rng, made = np.random.default_rng(seed), []
    for fold in range(folds):
        settings = {"task": "classification", "loss": "cross_entropy", "fold": fold}
        facts = {"width": 1, "parameters": 1, "data_hash": "0", "class_names": list("abc")}
        made.append(Run("", Path(), State.FINISHED, "", RunConfig(settings=settings, **facts)))
        for part in ("test", "validation"):
            logits = rng.normal(size=(rows, classes)) - np.arange(classes)
            y = np.eye(classes)[(logits + rng.gumbel(size=logits.shape)).argmax(axis=1)]
            arrays = distort(logits), y, np.zeros(rows, int), np.arange(rows)
            held = Outputs(*(np.repeat(a, copies, axis=0) for a in arrays), CROSS_ENTROPY)
            made[-1].memo[part, False] = held
    return made


@pytest.mark.parametrize("form", [{}, {"folds": 1}, {"classes": 3}, {"copies": 5, "rows": 60}])
def test_true_probabilities_are_seldom_corrected(form):
    found = [reliability.assess(runs(seed, **form), False, may_fit=True) for seed in range(100)]
    assert sum(one.corrected for one in found) <= 7


@pytest.mark.parametrize("folds", [1, 3])
def test_a_correction_undoes_a_known_distortion(folds):
    found = reliability.assess(
        runs(0, lambda z: 2 * z + [0, 1], folds, 20_000), False, may_fit=True
    )
    assert found.label == "b" and found.raw.slope == pytest.approx(0.5, abs=0.04)
    assert found.raw.predicted > found.raw.observed + 0.04
    assert found.delivered.predicted == pytest.approx(found.delivered.observed, abs=0.015)
    assert found.delivered.slope == pytest.approx(1, abs=0.1)
    logits = np.random.default_rng(1).normal(size=(50, 2))
    corrected = np.exp(Correction.parse(found.fitted.texts).log_probabilities(2 * logits + [0, 1]))
    np.testing.assert_allclose(corrected, scipy.special.softmax(logits, axis=1), atol=0.02)


def test_a_correction_that_fails_on_other_rows_is_not_taken():
    (run,) = runs(0, lambda z: 2 * z, folds=1, rows=3000)
    run.memo["validation", False] = runs(1, lambda z: z / 2, 1, 3000)[0].outputs("validation")
    assert not reliability.assess([run], False, may_fit=True).corrected


def test_two_corrections_make_one():
    first, second = Correction(0.5, (1.0, -2.0, 0.0)), Correction(3.0, (0.0, 0.5, 1.0))
    logs = scipy.special.log_softmax(np.random.default_rng(0).normal(size=(9, 3)), axis=1)
    both = second.log_probabilities(first.log_probabilities(logs))
    np.testing.assert_allclose(second.after(first).log_probabilities(logs), both, rtol=1e-12)
