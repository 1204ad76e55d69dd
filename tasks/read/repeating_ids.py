"""Recognizes a column that names whom each row is from, such as the patient of a visit."""

import re

import numpy as np
import pandas as pd

from tasks.wording import flag
from tff_wide.notices import Notice

ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|idx|index|uid|key)|row.?(no|nr|num.*)?)|.*[a-z]I[dD]")
_OWNER_NAME = re.compile(
    r"(subject|patient|participant|user|person|student|pupil|speaker|writer|author|customer|"
    r"household|device|session)[\W_]?(id|no|nr|num|number|code|name)?",
    re.IGNORECASE,
)
_MANY = 20


def is_repeating_id(name: str, values: np.ndarray) -> bool:
    """Whether values repeat, under an id's name or each in one run of rows in the table's order."""
    codes, levels = pd.factorize(values)
    if not 2 < len(levels) <= len(values) / 1.5:
        return False
    if _OWNER_NAME.fullmatch(name):
        return True
    named = bool(ID_NAME.fullmatch(name)) and not name.lower().endswith("index")
    return len(levels) > _MANY and (named or np.count_nonzero(np.diff(codes)) < len(levels))


def share_labels(ids: np.ndarray, y: np.ndarray) -> bool:
    """Whether the labels of two rows with one id differ less than half as much as any two do."""
    shuffled = np.random.default_rng(0).permutation(len(ids))
    order = shuffled[np.argsort(ids[shuffled], kind="stable")]

    def differences(labels: np.ndarray) -> np.ndarray:
        return labels[1:] != labels[:-1] if y.dtype.kind == "U" else np.abs(np.diff(labels))

    within = differences(y[order])[np.diff(ids[order]) == 0]
    return len(within) > _MANY and within.mean() < differences(y[shuffled]).mean() / 2


def warning(name: str, kind: str, fault: str) -> Notice:
    """Why a column of this `kind`, with this `fault`, matters, and the flags for it."""
    text = (
        f"The {kind} {name!r} looks like an id that repeats, and {fault}. Test rows then share ids "
        "with training rows, so scores can reward recognizing them. Keep each id's rows together "
        f"with {flag('group_column', name)}; if each is a client, also give "
        f"{flag('client_column', name)}."
    )
    return Notice("repeating_id", text, f"--group_column={name}")
