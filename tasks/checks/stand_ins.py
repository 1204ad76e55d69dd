"""Finds numbers that stand in for a missing cell, as −9 and 999 do."""

import re

import numpy as np

_CODE = re.compile(r"-?(9+[5-9]?(\.9+|\.25)?|7{2,}|8{2,})|-[1-8]|-200")
_MOST_CODES = 3  # at one end, as surveys have 97, 98 and 99
_MOST_SLIPS = 20
_FAR = 5  # times the range of the other values
_FINE = 20  # different values, from which a column is a measurement


def among(values: np.ndarray, fewest: int) -> list[float]:
    """The lowest or highest values that lie apart from all others, if `fewest` cells hold them.

    They are far away; or look like codes, and leave a clear gap; or are the only ones that are
    negative, or are 0 under a measurement that never comes near it.
    """
    levels, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    found: list[float] = []
    for end in (slice(None), slice(None, None, -1)):
        ordered, cells = levels[end], counts[end]
        most = int(np.clip(len(values) // 100, _MOST_CODES, _MOST_SLIPS))
        for size in range(min(most, len(levels) - 2), 0, -1):
            if cells[:size].sum() >= fewest and _lie_apart(ordered, cells, size):
                found += ordered[:size].tolist()
                break
    return found


def _lie_apart(levels: np.ndarray, counts: np.ndarray, size: int) -> bool:
    """Whether the first `size` of the levels, which run from one end to the other, do."""
    outer, rest, cells = levels[:size], levels[size:], counts[:size].sum()
    gap, span, is_fine = abs(rest[0] - outer[-1]), abs(rest[-1] - rest[0]), len(rest) > _FINE
    if gap > _FAR * span and len(rest) > 2 * size and cells < counts[size:].sum():
        return True
    if size <= _MOST_CODES and all(_CODE.fullmatch(f"{level:.10g}") for level in outer):
        step = np.median(np.abs(np.diff(rest)))
        if outer.max() < 0 <= rest.min():  # a scale may begin at −1, and a measurement dip under 0
            is_heaped = is_fine and counts[:size].min() > 3 * counts[size]
            return bool(gap > 2 * step or is_heaped)
        return bool(
            gap > 2 * step and gap > (span / 2 if np.abs(outer).min() > 10 else max(span - 1, 3))
        )
    if outer.tolist() != [0] or not is_fine or rest.min() < 0 or cells > counts[size:].sum():
        return False
    low, high = np.quantile(np.repeat(rest, counts[size:]), [0.25, 0.75])
    return bool(gap > high - low > 0)
