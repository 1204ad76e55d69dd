"""The losses. Each is one record in `LOSSES`, and nothing else knows its name.

Outputs and targets have the shape [examples, outputs]. A record's functions use only arithmetic
operators and their `tf`, which is TensorFlow in a round and `NUMPY` elsewhere.
"""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import numpy as np


def _log_softmax(outputs: np.ndarray) -> np.ndarray:
    shifted = np.array(outputs.T, order="C")  # NumPy is slow along a short last axis
    shifted -= shifted.max(axis=0)
    return (shifted - np.log(np.exp(shifted).sum(axis=0))).T


def _cross_entropy(targets: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    return -(targets * _log_softmax(outputs)).sum(axis=1)


NUMPY = types.SimpleNamespace(
    reduce_sum=np.sum, nn=types.SimpleNamespace(softmax_cross_entropy_with_logits=_cross_entropy)
)


def _cut_and_scaled(outputs: np.ndarray) -> np.ndarray:
    both = np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs
    shares = np.maximum(both, np.finfo(float).tiny)
    return shares / shares.sum(axis=1, keepdims=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loss:
    """A loss, and what a model's outputs mean under it.

    Attributes:
        name: The value of `--loss`.
        tasks: The tasks that it can train. A task's default is the first loss that has it.
        of_examples: (tf, outputs, targets) → each example's loss.
        ranks: outputs → [examples, classes], higher where a class is more likely.
        probabilities: outputs → [examples, classes].
        constant: The targets' mean → the best outputs that ignore the inputs.
        logits: The outputs are logits, one for each class. If not, two classes share one output.
        quadratic: The residual is linear in the outputs, as the paper's theory needs.
    """

    name: str
    tasks: tuple[str, ...]
    of_examples: Callable[[Any, Any, Any], Any]
    ranks: Callable[[np.ndarray], np.ndarray]
    probabilities: Callable[[np.ndarray], np.ndarray]
    constant: Callable[[np.ndarray], np.ndarray]
    logits: bool = False
    quadratic: bool = False

    def columns(self, classes: int) -> np.ndarray:
        """The class for which each output stands."""
        return np.array([1]) if classes == 2 and not self.logits else np.arange(classes)


CROSS_ENTROPY = Loss(
    name="cross_entropy",
    tasks=("classification",),
    of_examples=lambda tf, f, y: tf.nn.softmax_cross_entropy_with_logits(y, f),
    ranks=_log_softmax,
    probabilities=lambda outputs: np.exp(_log_softmax(outputs)),
    constant=lambda mean: np.log(np.maximum(mean, np.finfo(float).tiny)),
    logits=True,
)
MSE = Loss(  # ½‖f − y‖² of Eq. 2, whose residual is the g of Eq. 7
    name="mse",
    tasks=("classification", "regression"),
    of_examples=lambda tf, f, y: tf.reduce_sum((f - y) * (f - y), axis=1) / 2,
    ranks=lambda outputs: np.hstack([-outputs, outputs]) if outputs.shape[1] == 1 else outputs,
    probabilities=_cut_and_scaled,
    constant=lambda mean: mean,
    quadratic=True,
)
LOSSES = {loss.name: loss for loss in (CROSS_ENTROPY, MSE)}


def default_for(task: str) -> Loss:
    """A task's loss. One that is still open gets that of classes."""
    return next((loss for loss in LOSSES.values() if task in loss.tasks), CROSS_ENTROPY)


def scoring_loss(loss: str | None, task: str) -> Loss:
    """The record of `--loss`. A run with a user's own loss is scored by its task's."""
    return LOSSES.get(str(loss)) or default_for(task)
