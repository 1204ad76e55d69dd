"""Tells classes from quantities, and asks about labels that may be neither."""

from collections.abc import Iterator

import numpy as np

from tasks.checks import stand_ins
from tasks.checks.asking import question
from tasks.settings import FEWEST_ROWS, ReadSettings
from tasks.source import MOST_CLASSES, MOST_OBVIOUS_CLASSES
from tasks.wording import counted, listed
from tff_wide.notices import Notice

_MANY_VALUES, _FEW_ROWS = 200, 5
_SMALL_TABLE = 50  # rows, in which any class may be small


def are_classes(y: np.ndarray) -> bool | None:
    """Whether labels [rows] or [rows, outputs] are classes, or None if they do not show it."""
    if y.ndim == 2:
        return bool(np.isin(y, (0, 1)).all())
    if y.dtype.kind == "f" and (y % 1).any():
        return False
    values, counts = np.unique(y, return_counts=True)
    if y.dtype.kind == "U":
        return None if len(values) > max(MOST_OBVIOUS_CLASSES, len(y) / 2) else True
    if len(values) <= MOST_OBVIOUS_CLASSES:
        has_a_tail = len(values) > _FEW_ROWS and counts.min() < FEWEST_ROWS
        return None if has_a_tail and len(y) >= _SMALL_TABLE else True
    could_be_codes = float(values[-1]) - float(values[0]) < 1.1 * len(values)
    too_fine = len(values) > _MANY_VALUES or np.median(counts) < _FEW_ROWS
    return False if values[1] < -1 or (too_fine and not could_be_codes) else None


def wants_classes(y: np.ndarray, settings: ReadSettings) -> bool | None:
    """`are_classes` for a table's labels, unless the settings say. Several columns are targets."""
    if settings.task != "auto":
        return settings.task == "classification"
    return y.ndim == 1 and (bool(settings.classes) or are_classes(y))


def about_the_task(y: np.ndarray) -> Notice:
    """The question for labels that do not show whether they are classes."""
    if (distinct := len(np.unique(y))) > MOST_CLASSES:
        text = f"The labels have {distinct:,} values, and the limit is {MOST_CLASSES:,} classes."
        return question("limit", text, {"--task=regression": "if they are numbers that measure"})
    if y.dtype.kind == "U":
        text = (
            f"The labels are {distinct:,} different texts, such as {str(y[0])[:60]!r}. Write "
            "quantities as plain numbers; or:"
        )
        return question("task", text, {"--task=classification": "if they are classes"})
    answers = {"--task=regression": "if they are quantities, such as counts or prices"}
    answers["--task=classification"] = "if they are codes of classes"
    return question("task", f"The labels are {distinct:,} different whole numbers.", answers)


def questions(y: np.ndarray, names: list[str], settings: ReadSettings) -> Iterator[Notice]:
    """About a table's labels, none of which is missing. `names` are their columns."""
    plain = y
    for name, values in zip(names, y.reshape(len(y), -1).T, strict=True):
        is_open = not (settings.keeps(name) or settings.classes or y.dtype.kind == "U")
        if is_open and (codes := stand_ins.among(values, fewest=1)):
            plain = y[~np.isin(values, codes)]
            texts = [f"{code:.15g}" for code in codes]
            yield question(
                "stand_in_label",
                f"The label {name!r} is {listed(texts)} in {counted(len(y) - len(plain), 'row')}, "
                "apart from all its other values.",
                _left_out_or_kept(name, texts, "if that marks an unknown label, or is a slip"),
            )
    if (classes := wants_classes(plain, settings)) is None:
        yield about_the_task(plain)
    elif classes and y.ndim == 1 and len(y) >= _SMALL_TABLE and not settings.classes:
        values, counts = np.unique(plain, return_counts=True)
        rare = values[counts < FEWEST_ROWS].tolist()
        if rare and not settings.keeps(names[0]):
            texts = [value if isinstance(value, str) else f"{value:.15g}" for value in rare]
            answers = _left_out_or_kept(names[0], texts, "to leave those rows out")
            yield question(
                "lone_class",
                f"The label {names[0]!r} is {listed(list(map(repr, texts)))} in under "
                f"{FEWEST_ROWS} rows{' each' * (len(rare) > 1)}: too few to learn and to test, and "
                "a report would name them. Merge them, or keep others with --classes; or:",
                dict(list(answers.items())[len(rare) > MOST_OBVIOUS_CLASSES :]),
            )


def _left_out_or_kept(name: str, texts: list[str], case: str) -> dict[str, str]:
    markers = ",".join(f"{name}:{text}" for text in texts)
    return {
        f"--missing_values={markers}\t--drop_unlabelled": case,
        f"--keep_columns={name}": "to take the labels as they are",
    }
