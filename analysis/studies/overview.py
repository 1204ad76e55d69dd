"""What a study says of the data before it trains."""

import numpy as np

from analysis.settings import Settings
from tasks.task import Task


def unlikeness(class_counts: np.ndarray) -> float:
    """The share of rows whose class would have to change for all clients to have one mix.

    It is the total variation distance from the pooled shares, weighted by the clients' sizes.
    """
    total = class_counts.sum()
    alike = np.outer(class_counts.sum(axis=1), class_counts.sum(axis=0)) / total
    return float(np.abs(class_counts - alike).sum() / (2 * total))


def describe(split: Task[Settings], control: Task[Settings]) -> list[str]:
    """Sentences on the data, and on how unlike the split's clients are beside its control's."""
    label = "class" if split.data.classification else "decile of the target"
    return [
        split.summary,
        f"For all clients to have the same mix of labels, {unlikeness(split.class_counts):.0%} of "
        f"the training rows would have to change their {label}. In the IID control, which keeps "
        f"each client's size, it is {unlikeness(control.class_counts):.0%}.",
    ]
