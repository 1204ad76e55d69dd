"""Joins a data set, a split and a loss into the arrays that `tff_wide` trains on."""

import dataclasses
import logging
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from tasks import clients, labels, subsets
from tasks.readers import archives, public
from tasks.scaling import Scaling
from tasks.settings import Origin, TaskSettings
from tasks.source import Source
from tasks.wording import counted, listed
from tff_wide import machine
from tff_wide.data import FederatedData
from tff_wide.errors import UserError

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
    summary: str
    warnings: tuple[str, ...]  # what may make this data's scores mislead


def read_source(settings: TaskSettings) -> Source:
    name, path = settings.dataset, Path(settings.dataset).expanduser()
    origin = Origin.of(name)
    if name == "mnist5k":
        return public.load_mnist5k()
    if origin not in (Origin.TEXT, Origin.ARCHIVE):
        return public.load_tfds(name, settings.data_dir)
    try:
        if origin is Origin.ARCHIVE:
            return archives.read_npz(path, sequences=settings.sequences)
        from tasks.readers import tables  # pandas is slow to import

        return tables.read_csv(path, settings)
    except OSError as error:
        raise UserError(f"--dataset={name} cannot be read: {error.strerror}.") from error


def load_task(settings: _S, source: Source | None = None) -> Task[_S]:
    """Reads, subsets, splits, encodes and scales the data.

    Args:
        settings: The run's.
        source: What `read_source` gave for these settings, which saves reading it again.
    """
    source = source or read_source(settings)
    y, classes = labels.encode_labels(source, settings)
    settings = _with_task(settings, source, classification=bool(classes))
    y, classes = subsets.keep_classes(y, classes, settings)
    rows, test = subsets.choose_examples(y, classes, source, settings)
    groups, group_names = (y, classes) if classes else _bins(y[:, 0], rows)

    split = clients.split(rows, groups[rows], source, settings)
    settings = dataclasses.replace(settings, clients=len(split.names))
    counts = np.zeros((len(split.names), len(group_names)), np.int64)
    np.add.at(counts, (split.client_train, groups[split.train]), 1)
    client_test = clients.by_ids(test, source, settings)
    if client_test is None:
        client_test = clients.by_shares(groups[test], counts, settings.seed)

    size = (len(rows) + len(test)) * source.x_train[0].size * np.dtype(settings.dtype).itemsize
    machine.require_memory(2 * size, f"--dataset={settings.dataset}", "Lower --train_per_class.")
    raw_train, (raw_test, raw_labels) = source.x_train[split.train], _test_rows(source, test)
    scaling = Scaling.fit(settings.input_scaling, raw_train)
    targets = _targets(y, split.train, len(classes), settings)
    validates = len(split.validation) > 0
    data = FederatedData(
        x_train=scaling.apply(raw_train, settings.dtype),
        y_train=targets[split.train],
        x_test=scaling.apply(raw_test, settings.dtype),
        y_test=targets[test],
        client_train=split.client_train,
        clients=len(counts),
        classification=bool(classes),
        client_test=client_test,
        x_validation=scaling.apply(source.x_train[split.validation], settings.dtype)
        if validates
        else None,
        y_validation=targets[split.validation] if validates else None,
    )
    task = Task(
        settings=settings,
        data=data,
        data_hash=source.digest(),
        test_hash=source.hash_of([raw_test, raw_labels]),
        default_clients=source.default_clients,
        class_names=group_names,
        client_names=split.names,
        class_counts=counts,
        summary=f"{counted(len(rows) + len(test), 'row')}, {counted(len(counts), 'client')}.",
        warnings=source.warnings,
    )
    _announce(task)
    return task


def _with_task(settings: _S, source: Source, classification: bool) -> _S:
    if settings.augment and source.x_train.ndim != 4:
        raise UserError(
            f"--augment needs images, but an example has shape {source.x_train.shape[1:]}."
        )
    return dataclasses.replace(
        settings,
        task="classification" if classification else "regression",
        loss=settings.loss or ("cross_entropy" if classification else "mse"),
    )


def _test_rows(source: Source, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if source.x_test is None or source.y_test is None:
        return source.x_train[test], source.y_train[test]
    rows = test - len(source.x_train)
    return source.x_test[rows], source.y_test[rows]


def _targets(y: np.ndarray, train: np.ndarray, classes: int, settings: TaskSettings) -> np.ndarray:
    if not classes:
        scheme = "standardize" if settings.standardize_targets else "none"
        return Scaling.fit(scheme, y[train]).apply(y, settings.dtype)
    size = len(y) * classes * np.dtype(settings.dtype).itemsize
    machine.require_memory(2 * size, f"Encoding {classes} classes", "Check --task and the labels.")
    columns = np.array([1]) if classes == 2 and settings.loss == "mse" else np.arange(classes)
    return (y[:, np.newaxis] == columns).astype(settings.dtype)


def _bins(target: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Deciles of a regression target in `rows`, which stand in for classes in a split."""
    edges = np.unique(np.quantile(target[rows], np.arange(_REGRESSION_BINS) / _REGRESSION_BINS))
    return np.searchsorted(edges[1:], target, "right"), tuple(f"≥ {edge:.3g}" for edge in edges)


def _announce(task: Task) -> None:
    _LOG.info("%s: %s", task.settings.dataset, task.summary)
    for warning in task.warnings:
        _LOG.warning("%s", warning)
    if empty := np.flatnonzero(task.data.sizes == 0).tolist():
        _LOG.warning(
            "%d of %d clients are empty and have weight 0: %s.",
            *(len(empty), task.data.clients, listed(empty)),
        )
