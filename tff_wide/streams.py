"""Independent random streams. Each draw is a function of the seed, so resuming needs no state."""

import enum

import numpy as np


class Stream(enum.IntEnum):
    """The values are part of the run format: changing one changes every result."""

    INITIALIZATION = 0
    SPLIT = 1
    BATCHES = 2
    COHORT = 3
    SUBSET = 4
    HOLDOUT = 5
    PROBE = 6
    SHUFFLE = 7
    VALIDATION = 8
    TEST_CLIENTS = 9
    LANDMARKS = 10
    SERVER = 11


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    """The generator of one stream, at a position such as the round."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))
