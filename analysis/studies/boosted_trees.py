"""scikit-learn's boosted trees on a table's pooled rows, as a reference for any network."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import threadpoolctl

from analysis.results.load import REFERENCE
from analysis.settings import Settings
from tasks.source import Source
from tasks.split.clients import ranks_of
from tasks.task import Task, load_task
from tff_wide import metrics
from tff_wide.storage import files
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import OUTPUTS, State, Status

_TREES, _PATIENCE = (50, 100, 200, 400, 800), 15
_MOST_LEVELS = 255  # that scikit-learn takes for a category


def fit(source: Source, settings: Settings, folder: Path, name: str) -> Status:
    """Stores the trees' outputs on a run's held-out rows, as that run would, in `folder / name`."""
    task = load_task(settings, source)
    with threadpoolctl.threadpool_limits(1):
        outputs = _outputs(task)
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


def _outputs(task: Task[Settings]) -> dict[str, np.ndarray]:
    """On the test and the validation rows, with as many trees as the latter's loss prefers."""
    from sklearn import ensemble

    data, loss = task.data, task.settings.criterion
    held, tests = data.held_out.values(), len(data.x_test)
    x_train, categorical = _columns(task, data.x_train, data.client_train)
    x = np.concatenate([_columns(task, part.x, part.owners)[0] for part in held])
    options = {"categorical_features": categorical, "early_stopping": False, "warm_start": True}
    options |= {"random_state": 0}

    def stages() -> Iterator[np.ndarray]:
        if not data.classification:
            yield from map(
                np.column_stack, zip(*(m.staged_predict(x) for m in models), strict=True)
            )
            return
        classes = max(data.outputs, 2)
        spread = np.eye(classes)[models[0].classes_][:, loss.columns(classes)]
        for chances in models[0].staged_predict_proba(x):
            yield loss.constant(chances[:, : len(spread)] @ spread)

    def error(stage: tuple[int, np.ndarray]) -> float:
        return metrics.LOSS.score(stage[1][tests:], data.held_out["validation"].y, loss)

    if data.classification:
        models = [ensemble.HistGradientBoostingClassifier(**options, l2_regularization=1)]
        labels = [metrics.class_of(data.y_train)]
    else:
        models = [ensemble.HistGradientBoostingRegressor(**options) for _ in data.y_train.T]
        labels = list(data.y_train.T)
    weights = None if data.class_weights is None else data.examples[2]
    for count in _TREES:
        for model, y in zip(models, labels, strict=True):
            model.set_params(max_iter=count).fit(x_train, y, weights)
        stage, best = min(enumerate(stages()), key=error)
        if stage < count - _PATIENCE:
            break
    return {"test": best[:tests], "validation": best[tests:]}


def _columns(task: Task, x: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inputs with one column for each category and for the client, and a mask of those."""
    features, data = task.encoding.features, task.data
    spans = features.categories if features else []
    spans = [span for span in spans if 2 < len(span) <= _MOST_LEVELS]
    codes = [np.where(x[:, s].max(axis=1) > 0, x[:, s].argmax(axis=1), np.nan) for s in spans]
    if (data.test_owners >= 0).any():
        ranks = ranks_of(data.sizes)[owners]
        codes.append(np.where((owners >= 0) & (ranks < _MOST_LEVELS), ranks, np.nan))
    columns = np.column_stack([*codes, np.delete(x, [i for s in spans for i in s], axis=1)])
    return columns, np.arange(columns.shape[1]) < len(codes)
