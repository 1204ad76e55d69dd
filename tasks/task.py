"""Joins a data set, a split and a loss into the arrays that `tff_wide` trains on."""

import dataclasses
import logging
from typing import Generic, TypeVar

import numpy as np

from tasks import clients, data_warnings, labels, subsets, summary
from tasks.encoding import Encoding
from tasks.readers.sources import read_source
from tasks.settings import TaskSettings
from tasks.source import Source
from tasks.wording import listed
from tff_wide import losses, machine
from tff_wide.data import FederatedData
from tff_wide.errors import UserError

__all__ = ["Task", "load_task", "read_source"]

_LOG = logging.getLogger(__name__)
_REGRESSION_BINS = 10
_S = TypeVar("_S", bound=TaskSettings)


@dataclasses.dataclass(frozen=True)
class Task(Generic[_S]):
    """Data ready for training, and its settings with `task`, `loss` and `clients` decided."""

    settings: _S
    data: FederatedData
    data_hash: str
    test_hash: str  # of the raw test rows and their labels
    default_clients: int
    class_names: tuple[str, ...]  # for regression, the bins of the first target
    client_names: tuple[str, ...]
    class_counts: np.ndarray  # [clients, classes]
    encoding: Encoding
    summary: str
    warnings: tuple[str, ...]  # what may make this data's scores mislead
    held_out: str = ""  # a sentence on what the test rows are, and so on what a score means


def load_task(settings: _S, source: Source | None = None) -> Task[_S]:
    """Reads, subsets, splits, encodes and scales the data.

    Args:
        settings: The run's.
        source: What `read_source` gave for these settings, which saves reading it again.
    """
    source = source or read_source(settings)
    y, all_classes = labels.encode_labels(source, settings)
    settings = _with_task(settings, source, classification=bool(all_classes))
    y, classes = subsets.keep_classes(y, all_classes, settings)
    rows, test = subsets.choose_examples(y, classes, source, settings)
    groups, group_names = (y, classes) if classes else _bins(y[:, 0], rows)

    split = clients.split(rows, groups[rows], source, settings)
    settings = dataclasses.replace(settings, clients=len(split.names))
    counts = np.zeros((len(split.names), len(group_names)), np.int64)
    np.add.at(counts, (split.client_train, groups[split.train]), 1)
    client_test = clients.by_ids(test, source, settings)
    if client_test is None:
        client_test = clients.by_shares(groups[test], counts, settings.seed)

    own_classes = labels.in_own_terms(classes, source)
    encoding = Encoding.fit(source, split.train, y[split.train], own_classes, settings)
    data = _federated(source, encoding, _targets(y, encoding, settings), split, test, client_test)
    task = Task(
        settings=settings,
        data=data,
        data_hash=source.digest(),
        test_hash=source.hash_of(_test_rows(source, test)),
        default_clients=source.default_clients,
        class_names=group_names,
        client_names=split.names,
        class_counts=counts,
        encoding=encoding,
        summary=summary.describe(source, data, classes, split.names, settings),
        warnings=(
            *source.warnings,
            *data_warnings.of_data(source, settings.task, all_classes),
            *data_warnings.repeated_rows(source, rows, test),
            *(data_warnings.untested_classes(y[test], classes) if classes else ()),
        ),
    )
    _announce(task, source)
    return task


def _federated(
    source: Source,
    encoding: Encoding,
    targets: np.ndarray,
    split: clients.Split,
    test: np.ndarray,
    client_test: np.ndarray,
) -> FederatedData:
    def inputs(raw: np.ndarray) -> np.ndarray:
        return encoding.encode(raw, source.schema)

    validates = len(split.validation) > 0
    return FederatedData(
        x_train=inputs(source.x_train[split.train]),
        y_train=targets[split.train],
        x_test=inputs(_test_rows(source, test)[0]),
        y_test=targets[test],
        client_train=split.client_train,
        clients=len(split.names),
        classification=bool(encoding.classes),
        client_test=client_test,
        x_validation=inputs(source.x_train[split.validation]) if validates else None,
        y_validation=targets[split.validation] if validates else None,
    )


def _with_task(settings: _S, source: Source, classification: bool) -> _S:
    if settings.augment and source.x_train.ndim != 4:
        raise UserError(
            f"--augment needs images, but an example has shape {source.x_train.shape[1:]}."
        )
    task = "classification" if classification else "regression"
    loss = settings.loss or losses.default_for(task).name
    return dataclasses.replace(settings, task=task, loss=loss)


def _test_rows(source: Source, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if source.x_test is None or source.y_test is None:
        return source.x_train[test], source.y_train[test]
    rows = test - len(source.x_train)
    return source.x_test[rows], source.y_test[rows]


def _targets(y: np.ndarray, encoding: Encoding, settings: TaskSettings) -> np.ndarray:
    if encoding.target_scaling is not None:
        return encoding.target_scaling.apply(y, settings.dtype)
    classes = len(encoding.classes)
    size = len(y) * classes * np.dtype(settings.dtype).itemsize
    machine.require_memory(2 * size, f"Encoding {classes} classes", "Check --task and the labels.")
    return (y[:, np.newaxis] == settings.criterion.columns(classes)).astype(settings.dtype)


def _bins(target: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Deciles of a regression target in `rows`, which stand in for classes in a split."""
    edges = np.unique(np.quantile(target[rows], np.arange(_REGRESSION_BINS) / _REGRESSION_BINS))
    return np.searchsorted(edges[1:], target, "right"), tuple(f"≥ {edge:.3g}" for edge in edges)


def _announce(task: Task, source: Source) -> None:
    _LOG.info("%s: %s", task.settings.dataset, task.summary)
    for warning in task.warnings:
        _LOG.warning("%s", warning)
    if empty := np.flatnonzero(task.data.sizes == 0).tolist():
        _LOG.warning(
            "%d of %d clients are empty and have weight 0: %s.",
            *(len(empty), task.data.clients, listed(empty)),
        )
    settings, data = task.settings, task.data
    if settings.partition == "natural" and not settings.shuffle_clients:
        untested = np.setdiff1d(np.flatnonzero(data.sizes), data.test_owners)
        if names := [task.client_names[client] for client in untested]:
            _LOG.warning("These clients have no test row, and get no score: %s.", listed(names))
        if strangers := np.count_nonzero(data.test_owners == clients.NO_CLIENT):
            _LOG.warning("%d test rows are of clients that have no training row.", strangers)
    if settings.test_seed is not None and source.x_test is not None and not settings.test_per_class:
        _LOG.info("--test_seed has no effect, as the data has a test set of its own.")
