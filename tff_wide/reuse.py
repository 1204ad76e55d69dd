"""What a worker keeps from one run for the next: its built models.

A worker has one run at a time. Any other process keeps nothing, as its caller may still be using
what an earlier run was given.
"""

import collections
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")
_KEPT: collections.OrderedDict[Hashable, tuple[Any, int]] = collections.OrderedDict()
_room = 0


def allow(most_bytes: int) -> None:
    """Lets this process keep so much. What was used longest ago goes first."""
    global _room
    _room += most_bytes


def kept(key: Hashable, make: Callable[[], _T], size: Callable[[_T], int]) -> _T:
    """What `make` gives, or gave for the same key. `size` says how many bytes that takes."""
    global _room
    if key in _KEPT:
        _KEPT.move_to_end(key)
        return _KEPT[key][0]
    value = make()
    _KEPT[key] = value, size(value)
    _room -= _KEPT[key][1]
    while _room < 0:
        _room += _KEPT.popitem(last=False)[1][1]
    return value
