"""Joins a data set, a split and a loss into the arrays that `tff_wide` trains on."""

import dataclasses
import logging
import os
from typing import Generic, TypeVar

import numpy as np

from tasks import forms, summary
from tasks.encode import labels
from tasks.encode.encoding import Encoding
from tasks.read import public_rows
from tasks.read.dispatch import read_source
from tasks.settings import FEWEST_ROWS, TaskSettings
from tasks.source import Source
from tasks.split import clients, held_out
from tff_wide import losses
from tff_wide.data import FederatedData
from tff_wide.errors import UserError
from tff_wide.fields import Stored

__all__ = ["Task", "load_task", "read_source"]

_LOG = logging.getLogger(__name__)
_REGRESSION_BINS = 10
_S = TypeVar("_S", bound=TaskSettings)


@dataclasses.dataclass(frozen=True)
class Task(Generic[_S]):
    """Data ready for training, and its settings with nothing left open."""

    settings: _S
    data: FederatedData
    data_hash: str
    test_hash: str  # of the raw test rows and their labels
    default_clients: int
    defaults: dict[str, Stored]  # what the settings that follow the data are unless given
    given_loss: bool
    class_names: tuple[str, ...]  # for regression, the bins of the first target
    client_names: tuple[str, ...]
    class_counts: np.ndarray  # [clients, classes]
    encoding: Encoding
    summary: str
    has_test_set: bool = False  # of the data's own
    held_out: str = ""  # a sentence on what the test rows are, and so on what a score means


def load_task(settings: _S, source: Source | None = None) -> Task[_S]:
    """Reads, subsets, splits, encodes and scales the data.

    Args:
        settings: The run's.
        source: What `read_source` gave for these settings, which saves reading it again.
    """
    source = source or read_source(settings)
    if settings.epsilon and source.public and not settings.keeps("*"):
        public_rows.require_other_rows(source)
    y, all_classes = labels.encode_labels(source, settings)
    given_loss, settings = bool(settings.loss), _with_task(settings, source, bool(all_classes))
    defaults = _defaults(settings, source)
    settings = settings.with_defaults(defaults)
    y, classes = labels.keep_classes(y, all_classes, settings)
    labels.require_trained(y, classes, source, settings)
    if (shifts := len(settings.calibration[1:])) not in (0, len(classes)):
        raise UserError(f"--calibration has {shifts} shifts, for {len(classes)} classes.")
    everything = y if classes else _bins(y[:, 0], np.arange(len(y)))[0]
    chosen = held_out.choose_examples(everything, classes, source, settings)
    strata, bins = (y, classes) if classes else _bins(y[:, 0], chosen.train)
    split = clients.split(chosen.train, chosen.test, y, strata, len(bins), source, settings)
    settings = dataclasses.replace(settings, clients=len(split.names))

    given_classes = labels.as_given(classes, source)
    rows = np.concatenate(chosen.folds[0])
    encoding = Encoding.fit(source, split.train, y[split.train], given_classes, settings, rows)
    weights = labels.class_weights(split.counts.sum(axis=0), classes, settings)
    targets = encoding.encode_targets(y, settings.criterion)
    data = _federated(source, encoding, targets, split, weights)
    if settings.has_pool:
        data = dataclasses.replace(data, x_anchors=_pool(settings.anchors, data, encoding))
    task = Task(
        settings=settings,
        data=data,
        data_hash=source.digest(),
        test_hash=source.hash_of(_test_rows(source, split.test)),
        default_clients=source.default_clients,
        defaults=defaults,
        given_loss=given_loss,
        class_names=bins,
        client_names=split.names,
        class_counts=split.counts,
        encoding=encoding,
        summary=summary.describe(
            source, data, encoding, summary.of_labels(y, chosen, classes), split.names, settings
        ),
        has_test_set=source.x_test is not None,
        held_out=held_out.meaning(source, settings),
    )
    _announce(task, source)
    return task


def _federated(
    source: Source,
    encoding: Encoding,
    targets: np.ndarray,
    split: clients.Split,
    class_weights: np.ndarray | None,
) -> FederatedData:
    def inputs(raw: np.ndarray) -> np.ndarray:
        return encoding.encode(raw, source.schema)

    data = FederatedData(
        x_train=inputs(source.x_train[split.train]),
        y_train=targets[split.train],
        x_test=inputs(_test_rows(source, split.test)[0]),
        y_test=targets[split.test],
        client_train=split.client_train,
        clients=len(split.names),
        classification=bool(encoding.classes),
        client_test=split.client_test,
        rows_test=source.row_numbers(split.test),
        blocks_test=held_out.blocks(split.test, source),
        class_weights=class_weights,
        target_spread=encoding.target_scaling.spread if encoding.target_scaling else None,
    )
    if not len(split.validation):
        return data
    return dataclasses.replace(
        data,
        x_validation=inputs(source.x_train[split.validation]),
        y_validation=targets[split.validation],
        client_validation=split.client_validation,
        rows_validation=source.row_numbers(split.validation),
        blocks_validation=held_out.blocks(split.validation, source),
    )


def _pool(anchors: str, data: FederatedData, encoding: Encoding) -> np.ndarray:
    """The inputs that `--anchors` names."""
    is_path = os.path.exists(os.path.expanduser(anchors))
    if anchors != "validation" and (not is_path or forms.form_of(anchors) is forms.Form.FUNCTION):
        raise UserError(f"--anchors={anchors} is not noise, validation or a path that exists.")
    try:
        x = data.x_validation if anchors == "validation" else encoding.inputs(anchors)
    except UserError as error:
        raise UserError(f"--anchors={anchors}: {error}") from error
    if x is None or not len(x):
        hint = " Give a --validation_fraction that leaves some." * (anchors == "validation")
        raise UserError(f"--anchors={anchors} has no rows.{hint}")
    return x


def _with_task(settings: _S, source: Source, classification: bool) -> _S:
    if settings.augment and source.x_train.ndim != 4:
        raise UserError(
            f"--augment needs images, but an example has shape {source.x_train.shape[1:]}."
        )
    return dataclasses.replace(settings, task="classification" if classification else "regression")


def _defaults(settings: TaskSettings, source: Source) -> dict[str, Stored]:
    has_its_clients = source.clients and settings.clients in (None, source.default_clients)
    return {
        "partition": "natural" if has_its_clients and not settings.protocol else "iid",
        "input_scaling": default_scaling(settings, source),
        "min_category_rows": FEWEST_ROWS,
        "standardize_targets": settings.task == "regression",
        "loss": losses.default_for(settings.task).name,
    }


def default_scaling(settings: TaskSettings, source: Source) -> str:
    if not (source.x_train.ndim == 4 or settings.protocol):
        return "robust"
    has_pixels = source.x_train.dtype == np.uint8 or (source.layout and source.layout.decoded)
    is_fixed = settings.epsilon and has_pixels and not (source.public or settings.protocol)
    return "pixels" if is_fixed else "standardize"


def _test_rows(source: Source, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if source.x_test is None or source.y_test is None:
        return source.x_train[test], source.y_train[test]
    rows = test - len(source.x_train)
    return source.x_test[rows], source.y_test[rows]


def _bins(target: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Deciles of a regression target in `rows`, which stand in for classes in a split."""
    edges = np.unique(np.quantile(target[rows], np.arange(_REGRESSION_BINS) / _REGRESSION_BINS))
    names = ("lowest", *(f"≥ {edge:.3g}" for edge in edges[1:]))  # the least target is one row's
    return np.searchsorted(edges[1:], target, "right"), names


def _announce(task: Task, source: Source) -> None:
    _LOG.info("%s: %s", task.settings.dataset, task.summary)
    settings = task.settings
    if source.group_train is not None or source.times is not None:
        _LOG.info("%s", task.held_out)
    if source.x_test is not None and settings.test_fraction != TaskSettings.test_fraction:
        _LOG.warning("--test_fraction has no effect, as the data has a test set of its own.")
    if settings.test_seed is not None and source.x_test is not None and not settings.test_per_class:
        _LOG.info("--test_seed has no effect, as the data has a test set of its own.")
