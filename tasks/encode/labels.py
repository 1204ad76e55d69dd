"""Decides between classification and regression, and numbers and weighs the classes."""

import logging

import numpy as np
import pandas as pd

from tasks.checks import asking, of_labels
from tasks.settings import TaskSettings, named_weights
from tasks.source import MOST_CLASSES, Label, Source, number
from tasks.wording import listed
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)


def encode_labels(source: Source, settings: TaskSettings) -> tuple[np.ndarray, tuple[str, ...]]:
    """Returns the training and then the test labels, and the names of the classes.

    Labels are class numbers [examples]; or, with no names, targets [examples, outputs].
    """
    where = settings.dataset
    parts = [source.y_train] + ([] if source.y_test is None else [source.y_test])
    if len({(part.shape[1:], part.dtype.kind == "U") for part in parts}) > 1:
        raise UserError(f"{where}: y_train and y_test hold their labels in different forms.")
    y = np.concatenate(parts)
    if not _is_classification(y, source, settings):
        if y.dtype.kind == "U":
            raise UserError(
                f"--task=regression needs numbers, but {where} has the label {str(y[0])!r}."
            )
        return y.reshape(len(y), -1).astype(np.float64), ()
    if y.ndim == 2:
        not_one_hot = ~(np.isin(y, (0, 1)).all(axis=1) & (y.sum(axis=1) == 1))
        if not_one_hot.any():
            raise UserError(
                f"{where}: {_row(not_one_hot.argmax(), source)} is not one-hot. Several labels "
                "for one example are not supported. For several numeric targets, give "
                "--task=regression."
            )
        y = y.argmax(axis=1)
    if (count := len(pd.unique(y))) > MOST_CLASSES:
        text = f"{where} has {count:,} classes, and the limit is {MOST_CLASSES:,}. Merge some."
        raise UserError(text, "limit")
    values, names = number(y)
    if len(names) < 2:
        raise UserError(f"{where} has only the class {names[0]!r}.")
    return values, names


def keep_classes(
    y: np.ndarray, names: tuple[str, ...], settings: TaskSettings
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Renumbers labels in the order of --classes, and gives the other classes -1."""
    if not settings.classes:
        return y, names
    if unknown := [name for name in settings.classes if name not in names]:
        raise UserError(
            f"--classes names {unknown[0]!r}, but the classes are {', '.join(names[:30])}."
        )
    numbers = [settings.classes.index(n) if n in settings.classes else -1 for n in names]
    return np.array(numbers)[y], settings.classes


def require_trained(
    y: np.ndarray, names: tuple[str, ...], source: Source, settings: TaskSettings
) -> None:
    """Refuses test rows of classes that no training row has. Those left out are below 0 in `y`."""
    if not names or source.x_test is None:
        return
    trained = np.unique(y[: len(source.y_train)])
    if (unseen := ~np.isin(y, trained) & (y >= 0)).any():
        others = [repr(names[i]) for i in np.unique(y[unseen]) if i != y[unseen.argmax()]]
        raise UserError(
            f"{settings.test_dataset or settings.dataset}: {_row(unseen.argmax(), source)} has the "
            f"class {names[y[unseen.argmax()]]!r}, which no training example has"
            f"{f', and nor has any {listed(others)}' if others else ''}. Keep the others with "
            f"--classes={','.join(names[i] for i in trained[trained >= 0][:30])}."
        )


def as_given(names: tuple[str, ...], source: Source) -> tuple[Label, ...]:
    """The labels that class names stand for, with the types that the user gave them."""
    y = source.y_train
    if source.given_labels:
        return tuple(source.given_labels[name] for name in names)
    if y.dtype.kind == "U":
        return names
    if y.ndim == 2 or y.dtype.kind in "iu":  # a one-hot row stands for its position
        return tuple(map(int, names))
    return tuple(np.array(names, float).astype(y.dtype).tolist())


def class_weights(
    counts: np.ndarray, names: tuple[str, ...], settings: TaskSettings
) -> np.ndarray | None:
    """[classes], the factors of `--class_weight`, given each class's count of training rows."""
    if settings.class_weight is None:
        return None
    if settings.class_weight == "balanced":
        balanced = counts.sum() / (len(names) * np.maximum(counts, 1))
        return np.where(counts > 0, balanced, 1).astype(settings.dtype)
    # Python spells a class True where a file has TRUE.
    known = {name.lower(): name for name in names} | {name: name for name in names}
    weights = dict.fromkeys(names, 1.0)
    for name, weight in named_weights(settings.class_weight).items():
        if (class_name := known.get(name) or known.get(name.lower())) is None:
            raise UserError(f"--class_weight names {name!r}, but the classes are {listed(names)}.")
        weights[class_name] = weight
    return np.array(list(weights.values()), settings.dtype)


def _row(index: np.integer, source: Source) -> str:
    train = len(source.y_train)
    if source.schema is not None:  # only a test table can have a label that is refused here
        return f"example {index - train + 1} of the test set"
    return f"y_train, row {index}," if index < train else f"y_test, row {index - train},"


def _is_classification(y: np.ndarray, source: Source, settings: TaskSettings) -> bool:
    if settings.task != "auto":
        return settings.task == "classification"
    if source.classification or (settings.classes and y.ndim == 1):
        return True
    if y.ndim == 2 and source.schema:  # several of a table's columns
        return False
    classes = of_labels.are_classes(source.y_train)
    asking.refuse((), [of_labels.about_the_task(y)] if classes is None else ())
    _LOG.info("Chose --task=%s from the labels.", "classification" if classes else "regression")
    return bool(classes)
