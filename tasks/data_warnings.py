"""Warnings of what would make a data set's scores mislead. Each names the flag that mends it."""

import collections
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from tasks.read import dates, repeating_ids
from tasks.settings import TaskSettings
from tasks.source import Column, Source
from tasks.split.held_out import Chosen
from tasks.wording import counted, flag, listed, percent
from tff_wide.notices import Notice

_SAMPLE_ROWS = 20_000
_FEW = 20  # different values: a column with no more of them is no measurement and no id
_SENTINELS = {-9, -99, -999, -9999, -99999, 99, 999, 9999, 99999, 999999, -999.25, -99.9, -200}
MAJORITY_SHARE = 0.85
_REPEATED_SHARE = 0.02


def of_data(source: Source, task: str, class_names: Sequence[str]) -> tuple[Notice, ...]:
    """What no seed or split changes. `class_names` are all of the source's, or none."""
    if task not in source.findings:
        notices = list(_respelled(class_names, "The labels", "choose among them with --classes"))
        if source.clients is not None:
            notices += _respelled(
                source.clients.names, "The clients", "make their names more unlike"
            )
        if source.x_train.ndim == 2:
            notices += _of_columns(source, bool(class_names))
        source.findings[task] = tuple(notices)
    return source.findings[task]


def has_rare_label(labels: np.ndarray) -> bool:
    """Whether one of the numbered classes has over 85% of the rows."""
    return bool(np.bincount(labels).max() > MAJORITY_SHARE * len(labels))


def of_labels(y: np.ndarray, classes: Sequence[str], settings: TaskSettings) -> Iterator[Notice]:
    """One class with nearly all rows, or targets far from a network's first outputs."""
    if classes and has_rare_label(y):
        counts = np.bincount(y)
        name = classes[int(counts.argmax())]
        weigh = "" if settings.class_weight else ", and consider --class_weight=balanced"
        yield Notice(
            "rare_label",
            f"The class {name!r} has {percent(counts.max() / len(y))} of the "
            "rows, so always guessing it has that accuracy. Judge by --metric=auc, "
            f"average_precision or balanced_accuracy{weigh}.",
        )
    if not classes and not settings.standardize_targets:
        for mean, spread in zip(y.mean(axis=0), y.std(axis=0), strict=True):
            if np.hypot(mean, spread) > 100 or 0 < spread < max(0.01, abs(mean) / 50):
                yield Notice(
                    "target_scale",
                    f"The targets have the mean {mean:.3g} and the deviation {spread:.3g}, while a "
                    "network's outputs start near 0 and 1, so training may diverge or stall. Give "
                    "--standardize_targets.",
                    "--standardize_targets",
                )
                return


def of_test_rows(
    source: Source, chosen: Chosen, y: np.ndarray, classes: Sequence[str]
) -> Iterator[Notice]:
    """What the held-out rows cannot show. All folds are judged together, so each says the same."""
    yield from _repeated_rows(source, chosen)
    if source.groups is not None and source.x_test is not None:
        yield from _given_groups(source.groups, len(source.x_train))
    if not classes:
        return
    if untested := [repr(classes[i]) for i in np.setdiff1d(range(len(classes)), y[chosen.tested])]:
        yield Notice(
            "untested_class",
            f"No test row has the class {listed(untested)}, so no score says how it is predicted. "
            "Leave it out with --classes, or give a --test_dataset that has it.",
        )
    unseen = np.unique(np.concatenate([np.setdiff1d(y[b], y[a]) for a, b in chosen.folds]))
    if untrained := [repr(classes[i]) for i in unseen]:
        yield Notice(
            "untrained_class",
            f"All rows of the class {listed(untrained)} are held out together, so the model that "
            "is tested on it has never seen it. Leave it out with --classes.",
        )


def _repeated_rows(source: Source, chosen: Chosen) -> Iterator[Notice]:
    """Test rows that equal a training row, more often than a few coarse inputs make likely."""
    prints, tested, train = source.fingerprints, len(chosen.tested), chosen.folds[0][0]
    repeats = sum(np.isin(prints[test], prints[others]).sum() for others, test in chosen.folds)
    if repeats <= max(2, _REPEATED_SHARE * tested):
        return
    chance = _chance_of_repeats(source.x_train[train[:_SAMPLE_ROWS]], len(train))
    if repeats / tested > 2 * chance:
        yield Notice(
            "repeated_rows",
            f"{repeats:,} of the {tested:,} test rows repeat a training row, so test scores "
            "reward remembering. Remove the repeats, or give separate rows as --test_dataset "
            "(x_test, for arrays).",
        )


def _given_groups(groups: np.ndarray, train_rows: int) -> Iterator[Notice]:
    train, test = groups[:train_rows], groups[train_rows:]
    if not len(test):
        yield Notice(
            "test_set_without_groups",
            "The test set names no groups, so intervals take its rows as independent and may be "
            "too narrow. Give it the column of --group_column (group_test, for arrays).",
        )
    elif shared := np.isin(test, train).sum():
        yield Notice(
            "groups_in_both_sets",
            f"{shared:,} of the {len(test):,} test rows are of groups that training rows have too, "
            "so a score is not for new groups. Give all rows as one set to hold whole groups out.",
        )


def _chance_of_repeats(x: np.ndarray, rows: int) -> float:
    """The chance that some of `rows` equals a new one, if the columns were independent."""
    if x.ndim > 2:
        return 0.0
    log_shares = np.zeros(len(x))
    for column in x.T:
        codes, _ = pd.factorize(column, use_na_sentinel=False)
        log_shares += np.log(np.bincount(codes)[codes] / len(x))
    return float(np.mean(-np.expm1(-rows * np.exp(log_shares)))) if x.shape[1] > 1 else 1.0


def _of_columns(source: Source, classification: bool) -> Iterator[Notice]:
    step = len(source.x_train) // _SAMPLE_ROWS + 1
    rows = np.sort(np.random.default_rng(0).permutation(len(source.x_train))[::step])
    x, y = source.x_train[rows], source.y_train[rows]
    if y.ndim == 2:
        y = y.argmax(axis=1) if classification else y[:, 0]
    classes = pd.factorize(y)[0] if classification else None
    for position, values in enumerate(x.astype(float, copy=False).T):
        column = source.schema.columns[position] if source.schema else None
        if _copies(values, y, classes):
            name = repr(column.name) if column else f"{position} (counted from 0)"
            remedy = f"with {flag('ignore_columns', column.name)}" if column else "of the array"
            yield Notice(
                "giveaway",
                f"The column {name} alone gives the label away. Unless it is known before the "
                f"label is, leave it out {remedy}.",
                f"--ignore_columns={column.name}" if column else "",
            )
        elif column is None or column.date_order:
            continue
        elif column.levels and dates.look_like_dates(column.levels):
            yield Notice(
                "dates_as_categories",
                f"The column {column.name!r} holds dates, such as {column.levels[0]!r}, and is "
                f"read as {counted(len(column.levels), 'unordered level')}. {dates.ADVICE}.",
            )
        elif source.groups is None and _is_repeating_id(column, source.x_train[:, position]):
            yield repeating_ids.warning(column.name, "column", "is an input")
        elif column.levels is not None:
            yield from _of_categories(column.name, column.levels)
        else:
            yield from _of_numbers(column, values, source.x_train[:_SAMPLE_ROWS, position])


def _is_repeating_id(column: Column, values: np.ndarray) -> bool:
    whole = not np.nan_to_num(values[:_SAMPLE_ROWS] % 1).any()
    return whole and repeating_ids.is_repeating_id(column.name, values)


def _copies(values: np.ndarray, y: np.ndarray, classes: np.ndarray | None) -> bool:
    """Whether a column is the label in other units, or has few values that each tell the class."""
    present = ~np.isnan(values)
    if present.sum() < max(_FEW, len(values) / 2) or np.ptp(values[present]) == 0:
        return False
    if y.dtype.kind != "U" and np.ptp(targets := y[present].astype(float)) > 0:
        with np.errstate(all="ignore"):
            if abs(np.corrcoef(values[present], targets)[0, 1]) > 0.999:
                return True
    if classes is None:
        return False
    codes, levels = pd.factorize(values, use_na_sentinel=False)
    count, guessed_wrong = classes.max() + 1, len(classes) - np.bincount(classes).max()
    if len(levels) > min(max(count, _FEW), guessed_wrong / 3):
        return False
    pairs = np.bincount(codes * count + classes, minlength=len(levels) * count)
    return len(classes) - pairs.reshape(-1, count).max(axis=1).sum() <= guessed_wrong / 100


def _of_numbers(column: Column, values: np.ndarray, first_rows: np.ndarray) -> Iterator[Notice]:
    name, values = column.name, values[~np.isnan(values)]
    levels, counts = np.unique(values, return_counts=True)
    ignore = f"--ignore_columns={name}"
    leave_out = f"Leave it out with {flag('ignore_columns', name)}."
    if not len(levels):
        yield Notice("empty_column", f"The column {name!r} is empty. {leave_out}", ignore)
    elif _identifies(name, levels, first_rows):
        yield Notice(
            "row_number",
            f"The column {name!r} only numbers or identifies the rows, and a model can learn their "
            f"order from it. {leave_out}",
            ignore,
        )
    elif len(levels) > 1:
        for end in (0, -1):
            if _is_sentinel(levels[end], counts[end], values[values != levels[end]]):
                marker = f"{name}:{levels[end]:g}"
                yield Notice(
                    "stand_in",
                    f"The column {name!r} is {levels[end]:g} in {counts[end] / len(values):.1%} of "
                    "its cells, far from its other values. If that marks a missing cell, give "
                    f"{flag('missing_values', marker)}.",
                    f"--missing_values={marker}",
                )


def _identifies(name: str, levels: np.ndarray, first_rows: np.ndarray) -> bool:
    if (levels % 1).any() or len(levels) <= min(_FEW, max(len(first_rows) - 1, 7)):
        return False
    steps = np.diff(first_rows)
    all_different = len(np.unique(first_rows)) == len(first_rows)
    dense = np.ptp(levels) < 2 * len(levels)
    is_index = name.lower().endswith("index")
    in_order = bool((steps > 0).all() or np.mean(steps == 1) > 0.9)
    return (
        in_order
        or (all_different and dense)
        or bool(repeating_ids.ID_NAME.fullmatch(name) and (all_different or not is_index))
    )


def _is_sentinel(value: float, count: int, rest: np.ndarray) -> bool:
    """Whether a column's lowest or highest value is a usual stand-in, and apart from the rest."""
    if value not in _SENTINELS and value not in (0, -1):
        return False
    gap, kinds = np.abs(rest - value).min(), len(np.unique(rest))
    if value in _SENTINELS:
        if value < 0:
            return rest.min() >= 0 or gap > np.ptp(rest) / 2
        return gap > np.ptp(rest) / 2 and (
            value > 99 or (count > 2 and kinds > 1 and rest.min() > 0)
        )
    if kinds <= _FEW or count > len(rest) or rest.min() < 0:
        return False
    if value == -1:
        return count > 2 and (count > 3 * np.sum(rest == rest.min()))
    low, high = np.quantile(rest, [0.25, 0.75])
    return gap > (1 if count > 2 else 3) * (high - low) > 0


def _of_categories(name: str, levels: Sequence[str]) -> Iterator[Notice]:
    remedy = f"leave the column out with {flag('ignore_columns', name)}"
    ignore = f"--ignore_columns={name}"
    yield from _respelled(levels, f"In the column {name!r}, the categories", remedy, ignore)
    measures = [level for level in levels if re.match(r"[<>~]?\s*-?\d", level)]
    if len(measures) > max(_FEW, len(levels) / 2) and not all(map(str.isdecimal, levels)):
        yield Notice(
            "quantities_as_categories",
            f"The column {name!r} is read as {counted(len(levels), 'unordered level')}, but they "
            f"look like quantities, such as {measures[0]!r}. Write them as plain numbers, "
            f"or {remedy}.",
            ignore,
        )


def _respelled(names: Sequence[str], subject: str, remedy: str, fix: str = "") -> Iterator[Notice]:
    """Names that differ only in case, accents, quotes, a last full stop, or joins of words."""
    groups = collections.defaultdict(list)
    for name in names:
        plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name.casefold()))
        groups[re.sub(r"(?<=[^\W\d])[\s_-]+(?=\w)", "", plain.strip("'\"").rstrip("."))].append(
            name
        )
    if alike := [" and ".join(map(repr, group)) for group in groups.values() if len(group) > 1]:
        yield Notice(
            "spelling",
            f"{subject} {listed(alike)} differ only in spelling, and count as different. Spell "
            f"them one way, or {remedy}.",
            fix,
        )
