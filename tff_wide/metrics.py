"""The scores of a model. Each is one record in `METRICS`, and nothing else knows its name.

A score is computed from outputs and targets of shape [examples, outputs]. Class targets are
one-hot, or one 0/1 column for two classes under MSE. A score that does not exist is NaN.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tff_wide.errors import UserError
from tff_wide.losses import NUMPY, Loss

_MAJORITY = 0.85
_Values = TypeVar("_Values")


def class_of(outputs: np.ndarray) -> np.ndarray:
    """The class that each row of outputs or targets names. A single output is cut at ½."""
    return (outputs[:, 0] > 0.5).astype(int) if outputs.shape[1] == 1 else outputs.argmax(axis=1)


def _loss(outputs: np.ndarray, targets: np.ndarray, loss: Loss) -> float:
    return loss.of_examples(NUMPY, outputs, targets).mean()


def _accuracy(outputs: np.ndarray, targets: np.ndarray, loss: Loss) -> float:
    return (class_of(outputs) == class_of(targets)).mean()


def _balanced_accuracy(outputs: np.ndarray, targets: np.ndarray, loss: Loss) -> float:
    """The mean recall of the classes that are present."""
    truth = class_of(targets)
    counts, hits = np.bincount(truth), np.bincount(truth, class_of(outputs) == truth)
    return (hits[counts > 0] / counts[counts > 0]).mean()


def _auc(outputs: np.ndarray, targets: np.ndarray, loss: Loss) -> float:
    """The mean AUC of each class that is present against the rest. Ties count as a half."""
    truth = class_of(targets)
    if len(present := np.flatnonzero(np.bincount(truth))) < 2:
        return math.nan
    outputs = loss.ranks(outputs)

    def against_rest(label: int) -> float:
        own, rest = (np.sort(outputs[rows, label]) for rows in (truth == label, truth != label))
        below = np.searchsorted(rest, own, "left") + np.searchsorted(rest, own, "right")
        return below.mean() / (2 * len(rest))

    return sum(map(against_rest, present)) / len(present)


def _average_precision(outputs: np.ndarray, targets: np.ndarray, loss: Loss) -> float:
    """Of the rarer of two classes, the second in a tie. Of more, the mean over those present."""
    truth, outputs = class_of(targets), loss.ranks(outputs)
    counts = np.bincount(truth)
    if len(present := np.flatnonzero(counts)) < 2:
        return math.nan
    if outputs.shape[1] == 2:
        present = present[[int(counts[1] <= counts[0])]]

    def against_rest(label: int) -> float:
        """The mean over the class's examples of its share among those that rank as high."""
        own, everyone = np.sort(outputs[truth == label, label]), np.sort(outputs[:, label])
        hits, named = (len(ranks) - np.searchsorted(ranks, own) for ranks in (own, everyone))
        return (hits / named).mean()

    return sum(map(against_rest, present)) / len(present)


def _r2(outputs: np.ndarray, targets: np.ndarray, loss: Loss) -> float:
    """The mean over the targets that vary of the share of their variance that is explained."""
    varying = np.ptp(targets, axis=0) > 0
    if not varying.any():
        return math.nan
    errors = np.square(outputs - targets).mean(axis=0)
    return 1 - (errors[varying] / targets.var(axis=0)[varying]).mean()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Metric:
    """A score, and how it is compared and shown.

    Attributes:
        name: The value of `--metric`, and the end of its columns' names.
        title: Its name in a sentence.
        compute: (outputs, targets, the loss) → the score.
        tasks: The tasks for which it exists.
        higher_is_better: If so a gap is a fall in the score; if not, a relative rise.
        largest_gap: A bound on a gap must be under this to mean anything.
        scores, gaps: The least and the most that a score, and a gap, can be.
        scale, form, unit: A score is shown as `format(scale * score, form) + unit`.
        gap_unit: The unit of 100 times a gap.
    """

    name: str
    title: str
    compute: Callable[[np.ndarray, np.ndarray, Loss], float]
    tasks: tuple[str, ...] = ("classification",)
    higher_is_better: bool = True
    largest_gap: float = 1.0
    scores: tuple[float, float] = (0, 1)
    gaps: tuple[float, float] = (-1, 1)
    scale: float = 100
    form: str = ".2f"
    unit: str = "%"
    gap_unit: str = "points"

    def column(self, part: str = "test") -> str:
        """Its column for `test`, `validation`, `personal`, `local_test` or `last_client_test`."""
        return f"{part}_{self.name}"

    def score(self, outputs: np.ndarray, targets: np.ndarray, loss: Loss) -> float:
        """The score in float64. It is NaN where there are no examples, or outputs are NaN."""
        if not len(targets) or np.isnan(outputs).any():
            return math.nan
        with np.errstate(over="ignore", invalid="ignore"):  # of a run that diverges
            return float(self.compute(np.asarray(outputs, float), np.asarray(targets, float), loss))

    def gap(self, control: _Values, score: _Values) -> _Values:
        """How much worse `score` is than `control`, for numbers, arrays or columns."""
        if self.higher_is_better:
            return control - score  # type: ignore[operator]
        return score / control - 1  # type: ignore[operator]

    def text(self, score: float) -> str:
        return format(self.scale * score, self.form) + self.unit


LOSS = Metric(
    name="loss",
    title="loss",
    compute=_loss,
    tasks=("classification", "regression"),
    higher_is_better=False,
    largest_gap=math.inf,
    scores=(0, math.inf),
    gaps=(-1, math.inf),
    scale=1,
    form=".4g",
    unit="",
    gap_unit="percent",
)
ACCURACY = Metric(name="accuracy", title="accuracy", compute=_accuracy)
_OTHERS = (
    Metric(name="balanced_accuracy", title="balanced accuracy", compute=_balanced_accuracy),
    Metric(name="auc", title="AUC", compute=_auc, scale=1, form=".3f", unit=""),
    Metric(
        name="average_precision",
        title="average precision",
        compute=_average_precision,
        scale=1,
        form=".3f",
        unit="",
    ),
    Metric(
        name="r2",
        title="R²",
        compute=_r2,
        tasks=("regression",),
        scores=(-math.inf, 1),
        gaps=(-math.inf, math.inf),
        scale=1,
        form=".3f",
        unit="",
    ),
)
METRICS = {metric.name: metric for metric in (LOSS, ACCURACY, *_OTHERS)}
# Every client's local model is scored on the whole test set, so only by what is cheap.
OF_LOCAL_MODELS = (LOSS, ACCURACY)


def rmse(spread: ArrayLike) -> Metric:
    """The root of the mean squared error in the targets' own units, which is shown and not judged.

    `spread` is the factor from the targets of training to those units.
    """

    def compute(outputs: np.ndarray, targets: np.ndarray, loss: Loss) -> float:
        return np.sqrt(np.square((outputs - targets) * spread).mean())

    return dataclasses.replace(LOSS, name="rmse", title="RMSE", compute=compute)


def for_task(task: str) -> list[Metric]:
    """The metrics that exist for classification or for regression."""
    return [metric for metric in METRICS.values() if task in metric.tasks]


def choose(name: str | None, task: str) -> Metric:
    """The metric that `--metric` names. The default is accuracy, or the loss for regression."""
    if name is None:
        return ACCURACY if task in ACCURACY.tasks else LOSS
    names = [metric.name for metric in for_task(task)]
    if name not in names:
        raise UserError(f"--metric must be one of {', '.join(names)} for {task}, not {name!r}.")
    return METRICS[name]


def leading(task: str, class_counts: np.ndarray | None) -> Metric:
    """The score that says most: R², accuracy, or AUC where a label is rare."""
    if task == "regression":
        return METRICS["r2"]
    return METRICS["auc"] if is_rare(class_counts) else ACCURACY


def is_rare(class_counts: np.ndarray | None) -> bool:
    """Whether one class has so many of the rows that accuracy hardly sees the others."""
    return class_counts is not None and class_counts.max() > _MAJORITY * class_counts.sum()


_BUILT_IN_COLUMNS = {
    *(m.column(part) for m in METRICS.values() for part in ("test", "validation", "local_test")),
    *("test_rmse", "validation_rmse"),
    *("round", "train_seconds", "train_loss", "model_divergence", "parameter_drift"),
    *("bytes_communicated", "train_flops", "client_disagreement", "width_error"),
    *("ntk_drift", "ntk_drift_absolute", "local_ntk_drift", "local_ntk_drift_absolute"),
    *("linearization_gap", "local_linearization_gap", "local_step_error"),
}


def own_columns(columns: Iterable[str]) -> list[str]:
    """Those columns of a metrics.csv that come from a user's probes or aggregator."""
    return [column for column in columns if column not in _BUILT_IN_COLUMNS]
