"""Studies of clients that are drawn at random, where no personal model can gain.

The held-out rows, the solver, the intervals and the choice are the product's. The runs stay in
memory, so that hundreds of studies take minutes.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from analysis import ways
from analysis.inference import options
from analysis.results.arms import Arm
from analysis.results.load import Outputs, Run
from analysis.runs import solve
from analysis.settings import Settings
from analysis.theory.limit import SolverBasis
from tasks.source import Source
from tasks.task import load_task
from tff_wide.metrics import METRICS
from tff_wide.solver.design import Design
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import State

_CLIENTS, _FOLDS, _REPLICATES = 30, 5, 10
_SPLIT = Settings(partition="natural", folds=_FOLDS, validation_fraction=0.2)


def alike(classes: int, rows: int, seed: int) -> Source:
    """About `rows` rows for each client. With no classes, the label is a number."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows * _CLIENTS, 3))
    y = x[:, 0] / 2 + rng.normal(size=len(x))
    if classes:
        logits = np.outer(x[:, 0], np.linspace(-0.5, 0.5, classes))
        y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return Source(x, y, client_train=rng.integers(_CLIENTS, size=len(x)))


def in_memory(seed: int, rows: int, held: dict[str, Outputs]) -> Run:
    """A study's run on this many training rows, with these test and validation outputs."""
    settings = _SPLIT.replace(seed=seed, fold=seed % _FOLDS).resolved()
    config = RunConfig(settings=settings, width=1, parameters=1, data_hash="", train_examples=rows)
    run = Run("", Path(), State.FINISHED, "", config, pd.DataFrame({"bytes_communicated": [0]}))
    run.memo.update({(part, own): held[part] for part in held for own in (False, True)})
    return run


def solved(source: Source, seed: int, way: ways.Way) -> Run:
    task = load_task(_SPLIT.replace(seed=seed, fold=seed % _FOLDS, **way.changes), source)
    data, settings, held = task.data, task.settings, {}
    features = SolverBasis(settings, None).features
    fitted = solve.fit_to(Design.of(settings, data), features(data.x_train), data, settings)
    for part, rows in data.held_out.items():
        key = task.test_hash if part == "test" else seed
        outputs = fitted.outputs(features(rows.x), rows.owners)
        held[part] = Outputs(outputs, rows.y, rows.owners, None, settings.criterion, key)
    return in_memory(seed, len(data.x_train), held)


def judge(classes: int, rows: int, seed: int) -> list[float]:
    """One study's gain of personal models, whether it is claimed, and whether they are chosen."""
    source, metric = alike(classes, rows, seed), METRICS["accuracy" if classes else "r2"]
    shared, personal = (
        Arm(1, None, [solved(source, seed, way) for seed in range(_REPLICATES)], way=way)
        for way in (ways.SOLVED, ways.SOLVED_PERSONAL)
    )
    gain = options.lead(personal, shared, metric, "test", options.tail_for(1))
    chosen = options.choose(options.deficits([shared, personal], metric))
    return [gain.value, gain.low > 0, chosen is personal]
