"""Studies of clients that are drawn at random, where no personal model can gain.

The held-out rows, the intervals and the choice are the product's. The shared model is linear, and
a personal one adds a shrunken intercept, so that hundreds of studies take minutes.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import linear_model

from analysis import ways
from analysis.inference import options
from analysis.results.arms import Arm
from analysis.results.load import Outputs, Run
from analysis.settings import Settings
from tasks.source import Source
from tasks.task import load_task
from tff_wide.metrics import METRICS
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import State

_CLIENTS, _FOLDS, _REPLICATES = 100, 5, 10
_SHRINKAGES = (3, 10, 30, 100)  # in rows


def alike(classes: int, rows: int, seed: int) -> Source:
    """About `rows` rows for each client. With no classes, the label is a number."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows * _CLIENTS, 3))
    y = x[:, 0] / 2 + rng.normal(size=len(x))
    if classes:
        logits = np.outer(x[:, 0], np.linspace(-0.5, 0.5, classes))
        y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return Source(x, y, client_train=rng.integers(_CLIENTS, size=len(x)))


def fitted(source: Source, seed: int, shrinkage: float) -> Run:
    """A run as a study has it, with the shared and the personal outputs on its held-out rows."""
    split = Settings(partition="natural", folds=_FOLDS, validation_fraction=0.2, dtype="float64")
    task = load_task(split.replace(seed=seed, fold=seed % _FOLDS), source)
    data, loss = task.data, task.settings.criterion
    if data.classification:
        model = linear_model.LogisticRegression().fit(data.x_train, data.y_train.argmax(axis=1))
        outputs, expected = model.predict_log_proba, model.predict_proba(data.x_train)
        curvature = (expected * (1 - expected)).mean()
    else:
        outputs = linear_model.LinearRegression().fit(data.x_train, data.y_train).predict
        expected, curvature = outputs(data.x_train), 1
    intercepts = np.zeros((data.clients, data.outputs))
    np.add.at(intercepts, data.client_train, data.y_train - expected)
    intercepts /= curvature * (data.sizes[:, np.newaxis] + shrinkage)  # one step of Newton's
    sizes = {"train_examples": len(data.x_train), "test_examples": len(data.x_test)}
    facts: dict = {"width": 1, "parameters": 1, "data_hash": task.data_hash, **sizes}
    config = RunConfig(settings=task.settings.resolved(), **facts)
    run = Run("", Path(), State.FINISHED, "", config, pd.DataFrame({"bytes_communicated": [0]}))
    for part, held in data.held_out.items():
        key = task.test_hash if part == "test" else seed
        for personal in (False, True):
            own = outputs(held.x) + personal * intercepts[held.owners]
            run.memo[part, personal] = Outputs(own, held.y, held.owners, None, loss, key)
    return run


def judge(classes: int, rows: int, seed: int) -> list[float]:
    """One study's gain of personal models, whether it is claimed, and whether they are chosen."""
    source, metric = alike(classes, rows, seed), METRICS["accuracy" if classes else "r2"]

    def validation_score(shrinkage: float) -> float:
        held = fitted(source, 1000, shrinkage).outputs("validation", personal=True)
        assert held
        return held.score(metric)

    shrinkage = max(_SHRINKAGES, key=validation_score)
    runs = [fitted(source, replicate, shrinkage) for replicate in range(_REPLICATES)]
    shared, personal = Arm(1, None, runs), Arm(1, None, runs, way=ways.PERSONAL)
    gain = options.lead(personal, shared, metric, "test", options.tail_for(1))
    chosen = options.choose(options.deficits([shared, personal], metric))
    return [gain.value, gain.low > 0, chosen is personal]
