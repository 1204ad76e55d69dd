"""Finds the columns of which a numeric label is the sum, the mean, the product or the ratio."""

import numpy as np

_EXACT = 1e-4  # the share of the label's variance that rounding may leave
_MOST_COLUMNS, _ROWS_PER_COLUMN = 100, 3


def parts_of(y: np.ndarray, x: np.ndarray) -> list[int]:
    """The positions of two or more columns of `x` that make `y` with like weights; or none."""
    with np.errstate(all="ignore"):
        return _terms(y, x) or _terms(np.log(y), np.log(x))


def _terms(y: np.ndarray, x: np.ndarray) -> list[int]:
    known = np.isfinite(x)
    used = np.flatnonzero(known.mean(axis=0) > 0.95).tolist()
    rows = np.isfinite(y) & known[:, used].all(axis=1)
    if not 1 < len(used) <= min(_MOST_COLUMNS, rows.sum() / _ROWS_PER_COLUMN - 1):
        return []
    both = np.column_stack([np.where(known, x, 0), y])[rows]
    spreads = np.where(np.ptp(both, axis=0) > 0, both.std(axis=0), np.inf)
    gram = np.cov((both / spreads).T, ddof=0)

    def fit(columns: list[int]) -> tuple[np.ndarray, float]:
        weights = np.linalg.lstsq(gram[np.ix_(columns, columns)], gram[columns, -1], rcond=1e-10)[0]
        return weights, 1 - weights @ gram[columns, -1]

    weights, rest = fit(used)
    if not rest < _EXACT:
        return []
    for column in np.array(used)[np.argsort(np.abs(weights))].tolist():
        if (others := [other for other in used if other != column]) and fit(others)[1] < _EXACT:
            used = others
    sizes = np.abs(fit(used)[0] / spreads[used])
    return used if len(used) > 1 and np.allclose(sizes, sizes[0], rtol=0.02, atol=0) else []
