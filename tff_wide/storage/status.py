"""The states of a run."""

import enum
from typing import NamedTuple


class State(enum.StrEnum):
    """status.json holds running, finished or diverged. The others are read off the folder."""

    PENDING = "pending"
    RUNNING = "running"
    FINISHED = "finished"
    DIVERGED = "diverged"
    CRASHED = "crashed"
    DAMAGED = "damaged"


class Status(NamedTuple):
    """A state, the round reached, and what went wrong with the run or its personal models.

    `code` is that of the notice with which a crashed run was refused.
    """

    state: State
    round: int = 0
    message: str = ""
    code: str = ""
