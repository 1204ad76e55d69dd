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
    """A state, the round that was reached, and for a run that did not finish, why."""

    state: State
    round: int = 0
    message: str = ""
