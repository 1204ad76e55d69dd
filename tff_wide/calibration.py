"""From a model's outputs to the probabilities that it delivers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from tff_wide.errors import UserError
from tff_wide.losses import Loss

FLOOR = 1e-3  # under MSE a probability can be 0, which no factor would lift


class Correction(NamedTuple):
    """p → softmax(slope · log p + shifts), with no shifts or with one for each class."""

    slope: float
    shifts: tuple[float, ...] = ()

    @classmethod
    def parse(cls, texts: Sequence[str]) -> "Correction":
        """From the value of `--calibration`."""
        try:
            slope, *shifts = map(float, texts)
        except ValueError:
            slope, shifts = math.nan, []
        if not (slope > 0 and np.isfinite([slope, *shifts]).all()):
            raise UserError(
                "--calibration must be a slope above 0, and then perhaps a shift for each class, "
                f"not {','.join(texts)}."
            )
        return cls(slope, tuple(shifts))

    @classmethod
    def of_weights(cls, weights: Sequence[float]) -> "Correction":
        """Factors on the classes' losses multiply their odds. This divides them out again."""
        return cls(1, tuple(-np.log(weights)))

    @property
    def texts(self) -> tuple[str, ...]:
        """As `--calibration` takes it."""
        return tuple(f"{round(number, 3):zg}" for number in (self.slope, *self.shifts))

    def after(self, first: "Correction | None") -> "Correction":
        """The one correction that does what `first` and then this one do."""
        if first is None:
            return self
        shifts = self.slope * np.array(first.shifts or [0]) + (self.shifts or 0)
        return Correction(
            self.slope * first.slope, tuple(shifts.tolist()) if len(shifts) > 1 else ()
        )

    def log_probabilities(self, logs: np.ndarray) -> np.ndarray:
        return scipy.special.log_softmax(self.slope * logs + (self.shifts or 0), axis=1)


def logs_of(outputs: np.ndarray, loss: Loss) -> np.ndarray:
    """The log-probabilities [rows, classes] to which a correction applies."""
    outputs = outputs.astype(float)
    return loss.ranks(outputs) if loss.logits else np.log(loss.probabilities(outputs).clip(FLOOR))


def probabilities(outputs: np.ndarray, loss: Loss, correction: Correction | None) -> np.ndarray:
    if correction is None:
        return loss.probabilities(outputs)
    return np.exp(correction.log_probabilities(logs_of(outputs, loss)))
