"""Joins a data set, a split and a loss into the arrays that `tff_wide` trains on."""

import dataclasses
import logging
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from tasks import labels, partitions, scaling, subsets
from tasks.readers import archives, public
from tasks.settings import TaskSettings
from tasks.source import Source
from tff_wide import machine, streams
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
    default_clients: int
    class_names: tuple[str, ...]  # for regression, the bins of the first target
    client_names: tuple[str, ...]
    class_counts: np.ndarray  # [clients, classes]


def read_source(settings: TaskSettings) -> Source:
    name, path = settings.dataset, Path(settings.dataset).expanduser()
    if name == "mnist5k":
        return public.load_mnist5k()
    if not (settings.is_table or name.lower().endswith(".npz")):
        return public.load_tfds(name, settings.data_dir)
    try:
        if not settings.is_table:
            return archives.read_npz(path, sequences=settings.sequences)
        from tasks.readers import tables  # pandas is slow to import

        return tables.read_csv(path, settings)
    except OSError as error:
        raise UserError(f"--dataset={name} cannot be read: {error.strerror}.") from error


def load_task(settings: _S, source: Source | None = None) -> Task[_S]:
    """Reads, subsets, scales and splits the data. `source` saves reading it again."""
    source = source or read_source(settings)
    y, class_names = labels.encode_labels(source, settings)
    settings = dataclasses.replace(
        settings,
        task="classification" if class_names else "regression",
        loss=settings.loss or ("cross_entropy" if class_names else "mse"),
    )
    if settings.augment and source.x_train.ndim != 4:
        raise UserError(
            f"--augment needs images, but an example has shape {source.x_train.shape[1:]}."
        )
    y, class_names = subsets.keep_classes(y, class_names, settings)
    train, test = subsets.choose_examples(y, class_names, source, settings)
    x_train, x_test = _inputs(source, train, test, settings)
    y_train, y_test = _targets(y[train], y[test], len(class_names), settings)

    groups, class_names = (y[train], class_names) if class_names else _bins(y[train, 0])
    client_train, client_names = _assign_clients(groups, source, train, settings)
    settings = dataclasses.replace(settings, clients=len(client_names))
    counts = np.zeros((len(client_names), len(class_names)), np.int64)
    np.add.at(counts, (client_train, groups), 1)
    data = FederatedData(
        x_train,
        y_train,
        x_test,
        y_test,
        client_train,
        len(counts),
        settings.task == "classification",
    )
    if len(empty := np.flatnonzero(data.sizes == 0)):
        listed = ", ".join(map(str, empty[:10])) + (", ..." if len(empty) > 10 else "")
        _LOG.warning(
            "%d of %d clients are empty and have weight 0: %s.", len(empty), len(counts), listed
        )
    return Task(
        settings, data, source.digest(), source.default_clients, class_names, client_names, counts
    )


def _inputs(
    source: Source, train: np.ndarray, test: np.ndarray, settings: TaskSettings
) -> tuple[np.ndarray, np.ndarray]:
    size = (len(train) + len(test)) * source.x_train[0].size * np.dtype(settings.dtype).itemsize
    machine.require_memory(2 * size, f"--dataset={settings.dataset}", "Lower --train_per_class.")
    if source.x_test is None:
        raw_test = source.x_train[test]
    else:
        raw_test = source.x_test[test - len(source.x_train)]
    return scaling.scale_inputs(
        settings.input_scaling, source.x_train[train], raw_test, settings.dtype
    )


def _targets(
    train: np.ndarray, test: np.ndarray, classes: int, settings: TaskSettings
) -> tuple[np.ndarray, np.ndarray]:
    if not classes:
        scheme = "standardize" if settings.standardize_targets else "none"
        return scaling.scale_inputs(scheme, train, test, settings.dtype)
    size = (len(train) + len(test)) * classes * np.dtype(settings.dtype).itemsize
    machine.require_memory(2 * size, f"Encoding {classes} classes", "Check --task and the labels.")
    columns = np.array([1]) if classes == 2 and settings.loss == "mse" else np.arange(classes)
    y_train, y_test = ((y[:, np.newaxis] == columns).astype(settings.dtype) for y in (train, test))
    return y_train, y_test


def _bins(target: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Deciles of a regression target, which stand in for classes in a synthetic split."""
    edges = np.unique(np.quantile(target, np.arange(_REGRESSION_BINS) / _REGRESSION_BINS))
    return np.searchsorted(edges, target, "right") - 1, tuple(f"≥ {edge:.3g}" for edge in edges)


def _assign_clients(
    groups: np.ndarray, source: Source, train: np.ndarray, settings: TaskSettings
) -> tuple[np.ndarray, tuple[str, ...]]:
    # Numbered before examples are held out, so that every seed has the same clients.
    natural = None if source.client_train is None else labels.number(source.client_train)
    if settings.partition == "natural":
        if natural is None:
            raise UserError(
                f"--partition=natural needs client ids, and {settings.dataset} has none. Give a "
                ".csv and --client_column, or a .npz with client_train."
            )
        if settings.clients not in (None, len(natural[1])):
            raise UserError(
                f"--clients={settings.clients}, but --partition=natural finds {len(natural[1])} "
                "client ids."
            )
        return natural[0][train], natural[1]
    clients = settings.clients or source.default_clients
    if clients > len(groups):
        raise UserError(f"--clients={clients} is more than the {len(groups)} training examples.")
    if natural:
        _LOG.info(
            "The split is %s. --partition=natural uses the data's own ids.", settings.partition
        )
    rng = streams.generator(settings.seed, streams.Stream.SPLIT)
    assignment = partitions.partition(settings.partition, groups, clients, settings.alpha, rng)
    return assignment, tuple(map(str, range(clients)))
