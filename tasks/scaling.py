"""Input scaling. Statistics come from the training inputs alone."""

import dataclasses

import numpy as np

from tff_wide import authors
from tff_wide.errors import UserError

_VALUES_PER_BLOCK = 200_000
_ROWS_PER_SUM = 256  # part of the run format, as it decides the last digit of a deviation


@dataclasses.dataclass(frozen=True, eq=False)
class Scaling:
    """(x − shift) / spread, per channel for images and per column for tables."""

    shift: np.ndarray
    spread: np.ndarray
    unit_norm: bool = False  # then each example is divided by its 2-norm

    @classmethod
    def fit(cls, scheme: str, x: np.ndarray) -> "Scaling":
        """The scaling that a value of `--input_scaling` gives the training examples `x`."""
        return cls(*_statistics(scheme, x), unit_norm=scheme == "unit_norm")

    @classmethod
    def of_authors(cls, x: np.ndarray) -> "Scaling":
        """The authors' constants, for grey or colour images like `x`."""
        if not (x.ndim == 4 and x.shape[3] in authors.MEANS and x.min() >= 0 and 1 < x.max() < 256):
            raise UserError(
                "--protocol=authors needs grey or colour images with pixels from 0 to 255."
            )
        return cls(255 * authors.MEANS[x.shape[3]], 255 * authors.DEVIATIONS[x.shape[3]])

    def apply(self, x: np.ndarray, dtype: str) -> np.ndarray:
        """`x`, of shape [examples, ...], scaled and in the precision `dtype`."""
        result = np.empty(x.shape, dtype)
        size = int(np.prod(x.shape[1:]))
        shifts, spreads = (np.tile(v, size // v.size) for v in (self.shift, self.spread))
        # In float64, so that a column with a large offset keeps its digits; in blocks, for memory.
        step = max(1, _VALUES_PER_BLOCK // size)
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            block = (x[rows].reshape(-1, size) - shifts) / spreads
            if self.unit_norm:
                block /= _nonzero(np.linalg.norm(block, axis=1, keepdims=True))
            result[rows] = block.reshape(-1, *x.shape[1:])
        return result

    def sparing(self, columns: np.ndarray) -> "Scaling":
        """This scaling, but with no shift or spread in the columns that a mask marks."""
        shift, spread = np.where(columns, 0.0, self.shift), np.where(columns, 1.0, self.spread)
        return Scaling(shift, spread, self.unit_norm)


def _statistics(scheme: str, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = x.reshape(len(x), -1)

    def by_channel(per_position: np.ndarray) -> np.ndarray:
        return per_position.reshape(-1, x.shape[-1]).astype(np.float64)

    if scheme not in ("standardize", "unit_interval"):
        return np.zeros(1), np.ones(1)
    low, high = by_channel(rows.min(axis=0)).min(axis=0), by_channel(rows.max(axis=0)).max(axis=0)
    if scheme == "unit_interval":
        return low, _nonzero(high - low)
    mean = by_channel(rows.mean(axis=0, dtype=np.float64)).mean(axis=0)
    means = np.tile(mean, rows.shape[1] // len(mean))
    squares = np.zeros(rows.shape[1])
    for start in range(0, len(rows), _ROWS_PER_SUM):
        centred = rows[start : start + _ROWS_PER_SUM] - means
        squares += np.einsum("ij,ij->j", centred, centred)
    deviation = np.sqrt(by_channel(squares).mean(axis=0) / len(rows))
    return mean, np.where(high > low, deviation, 1.0)


def _nonzero(divisor: np.ndarray) -> np.ndarray:
    return np.where(divisor > 0, divisor, 1.0)
