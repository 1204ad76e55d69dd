"""scikit-learn's boosted trees on a table's pooled rows, as a reference for any network."""

from pathlib import Path

import numpy as np
import threadpoolctl

from analysis.results.load import REFERENCE
from analysis.settings import Settings
from tasks.source import Source
from tasks.task import load_task
from tff_wide import metrics
from tff_wide.data import FederatedData
from tff_wide.losses import Loss
from tff_wide.storage import files
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import OUTPUTS, State, Status


def fit(source: Source, settings: Settings, folder: Path, name: str) -> Status:
    """Stores the trees' outputs on a run's held-out rows, as that run would, in `folder / name`."""
    task = load_task(settings, source)
    with threadpoolctl.threadpool_limits(1):
        outputs = _outputs(task.data, task.settings.criterion)
    spread = task.data.target_spread
    config = RunConfig(
        settings=task.settings.resolved(),
        width=None,
        parameters=None,
        train_examples=len(task.data.x_train),
        test_examples=len(task.data.x_test),
        defaults=task.defaults,
        target_spread=None if spread is None else spread.tolist(),
        data_hash=task.data_hash,
        test_hash=task.test_hash,
    )
    with files.writing_to(folder / name):
        for part, held in task.data.held_out.items():
            arrays = {"outputs": outputs[part], **held.stored()}
            files.write_arrays(folder / name / OUTPUTS[part], **arrays)
        files.write_json(folder / name / REFERENCE, config.to_json())
    return Status(State.FINISHED)


def _outputs(data: FederatedData, loss: Loss) -> dict[str, np.ndarray]:
    """On the test and the validation rows, with as many trees as the latter's loss prefers."""
    from sklearn import ensemble

    assert data.x_validation is not None and data.y_validation is not None
    x, tests = np.concatenate([data.x_test, data.x_validation]), len(data.x_test)
    options = {"early_stopping": False, "random_state": 0}
    if data.classification:
        labels, classes = metrics.class_of(data.y_train), max(data.outputs, 2)
        weights = None if data.class_weights is None else data.class_weights[labels]
        trees = ensemble.HistGradientBoostingClassifier(**options, l2_regularization=1)
        trees.fit(data.x_train, labels, weights)
        spread = np.eye(classes)[trees.classes_][:, loss.columns(classes)]
        stages = (
            loss.constant(p[:, : len(spread)] @ spread) for p in trees.staged_predict_proba(x)
        )
    else:
        each = [
            ensemble.HistGradientBoostingRegressor(**options).fit(data.x_train, y).staged_predict(x)
            for y in data.y_train.T
        ]
        stages = (np.column_stack(columns) for columns in zip(*each, strict=True))
    targets = data.y_validation
    best = min(stages, key=lambda outputs: metrics.LOSS.score(outputs[tests:], targets, loss))
    return {"test": best[:tests], "validation": best[tests:]}
