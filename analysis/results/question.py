"""What is asked of stored runs."""

import dataclasses
import math

from tff_wide import metrics
from tff_wide.errors import UserError
from tff_wide.metrics import Metric

# For each value of --gap_of, the start of its columns' names.
MEASURES = {"aggregate": "test", "local": "local_test", "last_client": "last_client_test"}
AGGREGATE = "aggregate"


@dataclasses.dataclass(frozen=True)
class Question:
    """Which is the smallest width whose gap is under `max_gap`?

    Attributes:
        max_gap: The bound, as a fraction: 0.01 is one point, or one percent of a loss.
        metric: The score whose gap is taken.
        gap_of: Whose score it is, as a key of `MEASURES`.
    """

    max_gap: float
    metric: Metric
    gap_of: str = AGGREGATE

    def __post_init__(self) -> None:
        check(self.max_gap, self.gap_of)
        if self.max_gap >= self.metric.largest_gap:
            raise UserError(
                f"--max_gap={self.max_gap:g} is {100 * self.max_gap:g} {self.metric.gap_unit} of "
                f"{self.metric.title}, which any model meets. It is a fraction: for "
                f"{self.in_words(self.max_gap / 100)}, give --max_gap={self.max_gap / 100:g}."
            )
        if self.gap_of not in measures_of(self.metric):
            names = " or ".join(metric.name for metric in metrics.OF_LOCAL_MODELS)
            raise UserError(
                f"--gap_of={self.gap_of} needs --metric={names}: local models are not scored by "
                f"{self.metric.title}."
            )

    @property
    def column(self) -> str:
        return self.metric.column(MEASURES[self.gap_of])

    @property
    def bound(self) -> str:
        """The bound in words, such as "2 points"."""
        return self.in_words(self.max_gap)

    def in_words(self, gap: float) -> str:
        number, unit = f"{100 * gap:g}", self.metric.gap_unit
        return f"{number} {unit.removesuffix('s') if number == '1' else unit}"


def check(max_gap: float | None, gap_of: str | None) -> None:
    """Refuses what is wrong for any metric."""
    if max_gap is not None and not (isinstance(max_gap, int | float) and 0 < max_gap < math.inf):
        raise UserError(f"--max_gap must be a finite number above 0, not {max_gap!r}.")
    if gap_of not in (*MEASURES, None):
        raise UserError(f"--gap_of must be one of {', '.join(MEASURES)}, not {gap_of!r}.")


def measures_of(metric: Metric) -> list[str]:
    """The models that have this score."""
    return list(MEASURES) if metric in metrics.OF_LOCAL_MODELS else [AGGREGATE]
