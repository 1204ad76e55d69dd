"""Lets a policy be written as plain steps. A step that lacks results raises `Waiting`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from analysis.results.load import Run
from analysis.studies.planned_arm import Cell

Results = Mapping[Cell, Run]  # of the cells that finished or diverged
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Waiting(Exception):
    """The cells that must end before anything more can be decided."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        self.cells = list(dict.fromkeys(cells))


def need(cells: Sequence[Cell], results: Results) -> list[Run]:
    """The runs of all these cells, so that no decision rests on a part of them."""
    if missing := [cell for cell in cells if cell not in results]:
        raise Waiting(missing)
    return [results[cell] for cell in cells]


def each(step: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """The results of steps that do not depend on each other. They wait for their cells together."""
    done, cells = [], []
    for item in items:
        try:
            done.append(step(item))
        except Waiting as waiting:
            cells += waiting.cells
    if cells:
        raise Waiting(cells)
    return done
