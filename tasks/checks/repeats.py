"""Keeps equal rows on one side of a split, and asks about a test set that shares some."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd

from tasks.checks import likeness
from tasks.checks.asking import question
from tasks.source import Source
from tasks.wording import counted
from tff_wide.notices import Notice

_FEWEST, _LEAST_SHARE = 3, 0.005  # of the rows; fewer copies move no score
_SAMPLE_ROWS = 20_000
_SAME_LABELS = 0.9


def copies(x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """A number that rows with equal inputs share, or None if chance explains those.

    It does if the inputs are coarse, which also shows in equal inputs having different labels.
    """
    numbers = pd.factorize(np.fromiter((hash(row.tobytes()) for row in x), np.int64, len(x)))[0]
    share = 1 - (numbers.max() + 1) / len(x)
    if share < max(_FEWEST / len(x), _LEAST_SHARE):
        return None
    firsts = np.unique(numbers, return_index=True)[1]
    if share < 2 * _chance(x[firsts[:_SAMPLE_ROWS]], len(firsts)):
        return None
    everyone, labels = np.zeros(len(x)), y.reshape(len(y), -1)
    pairs, are_equal = likeness.neighbours(numbers, everyone)
    alike = likeness.Likeness(labels, np.array(True), everyone).of(pairs.where(are_equal))
    return numbers if likeness.mean(alike) > _SAME_LABELS else None


def held_together(source: Source) -> Source:
    """With each set of equal rows as a group, if the source has such and nothing else parts it."""
    has_own_split = source.group_train is not None or source.time_train is not None
    numbers = None if has_own_split else copies(source.x_train, source.y_train)
    if numbers is None:
        return source
    repeated = counted(len(numbers) - int(numbers.max()) - 1, "row")
    note = f"{repeated} repeat others, and equal rows are held out together."
    return dataclasses.replace(source, copies=numbers, notes=(*source.notes, note))


def about_the_test_set(source: Source, group: str | None) -> Iterator[Notice]:
    """Asks if a given test set repeats training rows, or their `group`s, or names none."""
    if source.x_test is None or source.y_test is None:
        return
    train, tests = len(source.x_train), len(source.x_test)
    if source.group_train is None:
        parts = ((source.x_train, source.x_test), (source.y_train, source.y_test))
        if len({y.shape[1:] for y in parts[1]}) > 1:  # which the labels' own check refuses
            return
        numbers = copies(*map(np.concatenate, parts))
        shared = 0 if numbers is None else np.isin(numbers[train:], numbers[:train]).sum()
        if shared >= max(_FEWEST, _LEAST_SHARE * tests):
            yield question(
                "repeated_rows",
                f"{shared:,} of the {tests:,} test rows repeat a training row, so a score would "
                "reward remembering. Give all rows as one set, and equal ones stay together; or:",
                {"--group_column=none": "if they are separate cases that happen to be equal"},
            )
    elif group and source.groups is not None:
        shared = np.isin(source.groups[train:], source.groups[:train]).sum()
        fault = f"{shared:,} of the {tests:,} test rows are of groups that training rows have too"
        if shared or source.group_test is None:
            yield question(
                "shared_groups",
                f"{fault if shared else 'The test set names no groups'}, so a score may not be for "
                "new groups. Give all rows as one set, and whole groups are held out; or:",
                {f"--keep_columns={group}": "if the test set is meant as it is"},
            )


def _chance(x: np.ndarray, rows: int) -> float:
    """The chance that some of `rows` equals a new one, if the columns were independent."""
    if x.ndim > 2:
        return 0.0
    log_shares = np.zeros(len(x))
    for column in x.T:
        codes, _ = pd.factorize(column, use_na_sentinel=False)
        log_shares += np.log(np.bincount(codes)[codes] / len(x))
    return float(np.mean(-np.expm1(-rows * np.exp(log_shares))))
