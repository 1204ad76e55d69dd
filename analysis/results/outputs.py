"""A final model's outputs on held-out rows."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from tff_wide.losses import Loss
from tff_wide.metrics import Metric


@dataclasses.dataclass(frozen=True, eq=False)
class Outputs:
    """The test rows or the validation rows of a run, each by the model that its client would use.

    Attributes:
        outputs, targets: [rows, outputs].
        clients: Each row's client.
        blocks: For each row its group or its stretch of time, or None where rows are independent.
        key: Equal for runs that hold out the same rows.
        memo: What has been worked out from them already.
    """

    outputs: np.ndarray
    targets: np.ndarray
    clients: np.ndarray
    blocks: np.ndarray | None
    loss: Loss
    key: Hashable = None
    memo: dict = dataclasses.field(default_factory=dict, init=False)

    def score(self, metric: Metric) -> float:
        if metric not in self.memo:
            self.memo[metric] = metric.score(self.outputs, self.targets, self.loss)
        return self.memo[metric]

    def of(self, client: int) -> "Outputs":
        """One client's rows."""
        if client not in self.memo:
            own = self.clients == client
            parts = self.outputs, self.targets, self.clients, self.blocks
            outputs, targets, clients, blocks = (p if p is None else p[own] for p in parts)
            self.memo[client] = Outputs(outputs, targets, clients, blocks, self.loss, self.key)  # type: ignore[arg-type]
        return self.memo[client]
