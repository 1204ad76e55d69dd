"""Tells the columns that number the rows, or date them, from those that measure something."""

import numpy as np
import pandas as pd

_TIES = 10  # that chance must be expected to give, for their lack to mean something
_FEWEST_TIMES = 4
_CALENDARS = ((1800, 2100), (9e8, 2.2e9), (9e11, 2.2e12))  # years; 1998 to 2039 in Unix time


def counts_rows(values: np.ndarray, clients: np.ndarray) -> bool:
    """Whether whole numbers lie so close in each client that a measurement would often tie."""
    if not _are_whole(values):
        return False
    order = np.lexsort((values, clients))
    gaps = np.diff(values[order])[np.diff(clients[order]) == 0].astype(np.int64)
    if not (steps := gaps[gaps > 0]).size:
        return False
    expected = len(gaps) * np.gcd.reduce(steps) / (2 * np.median(steps))
    return bool(expected >= _TIES and len(gaps) - len(steps) <= expected / _TIES)


def always_rises(values: np.ndarray) -> bool:
    """Whether whole numbers rise from each row to the next, in too many rows for chance."""
    return len(values) > 2 * _TIES and _are_whole(values) and bool((np.diff(values) > 0).all())


def is_calendar(values: np.ndarray) -> bool:
    """Whether some numbers could all be years, or seconds or milliseconds since 1970."""
    known = values[np.isfinite(values)]
    if len(pd.unique(known)) < _FEWEST_TIMES:
        return False
    return any(low <= known.min() and known.max() <= high for low, high in _CALENDARS)


def spells_dates(values: np.ndarray) -> bool:
    """Whether some numbers are all days such as 20240131, or all months such as 202401."""
    known = pd.unique(values[np.isfinite(values)])
    if len(known) < _FEWEST_TIMES or not _are_whole(known):
        return False
    days = known if known.min() > 10**6 else 100 * known + 1
    year, month, day = days // 10**4, days // 100 % 100, days % 100
    parts = ((year, 1900, 2100), (month, 1, 12), (day, 1, 31))
    return all(low <= part.min() and part.max() <= high for part, low, high in parts)


def is_in_order(values: np.ndarray) -> bool:
    """Whether the rows go mostly one way in a column, as in a table by time or by unit and time."""
    steps = np.diff(values)
    fewer, more = sorted([np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)])
    return 2.5 * fewer < more


def _are_whole(values: np.ndarray) -> bool:
    return bool((np.abs(values) < 2**62).all() and not (values % 1).any())
