"""The shape of a problem for the solver, and its limits."""

import dataclasses
import math
from typing import Self

import numpy as np
import scipy.linalg

from tff_wide.data import FederatedData
from tff_wide.errors import UserError
from tff_wide.settings import TrainingSettings

MOST_WEIGHTS = 3000  # a client sends their square
LANDMARKS = 128  # on ten tables, twice as many scored within 0.3 points


@dataclasses.dataclass(frozen=True)
class Design:
    """All that the graph of a round holds. Weights are flat, feature by feature.

    Attributes:
        inputs, kernel: How many features of each kind follow the 1 in φ.
        own: How many of φ's first features are ψ.
        outputs: Of the model.
        softmax: Whether the loss is cross-entropy, and not MSE.
        estimates: Whether the penalties on W are estimated, and not given.
    """

    inputs: int
    kernel: int
    own: int
    outputs: int
    softmax: bool
    estimates: bool

    @classmethod
    def of(
        cls, settings: TrainingSettings, data: FederatedData, landmarks: int = LANDMARKS
    ) -> Self:
        """The shape of a run's problem, unless that is too large."""
        inputs, kernel = math.prod(data.input_shape), landmarks * settings.infinite
        own = (1 if settings.personalize == "bias" else 1 + inputs) * settings.personalizes
        estimates = settings.infinite or not settings.weight_decay
        design = cls(inputs, kernel, own, data.outputs, settings.criterion.logits, estimates)
        if design.size > MOST_WEIGHTS:
            raise UserError(
                f"--solver=newton would solve for {design.features:,} features × {design.columns} "
                f"outputs, and the limit is {MOST_WEIGHTS:,} weights. Give --solver=descent.",
                "too_large_to_solve",
            )
        return design

    def work(self, data: FederatedData, alone: bool) -> int:
        """Roughly the multiplications of a round."""
        eliminated = self.size if alone else self.own * self.columns
        return self.size**2 * (len(data.x_train) + data.clients * (1 + 3 * eliminated))

    @property
    def features(self) -> int:
        return 1 + self.inputs + self.kernel

    @property
    def columns(self) -> int:
        """Of W and V_c. A softmax ignores what all its logits share, so it needs one fewer."""
        return self.outputs - self.softmax

    @property
    def size(self) -> int:
        return self.features * self.columns

    @property
    def to_outputs(self) -> np.ndarray:
        """[columns, outputs], with orthonormal rows, so that it changes no penalty."""
        return scipy.linalg.helmert(self.outputs) if self.softmax else np.eye(self.outputs)

    @property
    def shared_blocks(self) -> np.ndarray:
        """[size, 3], which is 1 for a weight's block: the intercept, the inputs or the kernel."""
        return np.repeat(np.eye(3), self.columns * np.array([1, self.inputs, self.kernel]), axis=0)

    @property
    def own_blocks(self) -> np.ndarray:
        """The same for V_c: its intercept, or its slopes."""
        counts = min(self.own, 1), max(self.own - 1, 0)
        return np.repeat(np.eye(2), self.columns * np.array(counts), axis=0)
