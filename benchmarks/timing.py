"""Interleaved timing, and the synthetic data that the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np

from tff_wide.data import FederatedData

Side = Callable[[], float]  # does the work once, and returns its seconds
_BURST_SECONDS = 0.3


def timed(work: Callable[[], object], clock: str = "perf_counter") -> Side:
    now = getattr(time, clock)

    def side() -> float:
        started = now()
        work()
        return now() - started

    return side


def interleaved(sides: Mapping[str, Side], repeats: int) -> dict[str, float]:
    """Median milliseconds of each side. After a warm-up, the sides take turns in short bursts."""
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for side in sides.values():
        side()
    for _ in range(repeats):
        for name, side in sides.items():
            burst = [side()]
            while sum(burst) < _BURST_SECONDS:
                burst.append(side())
            samples[name].append(statistics.median(burst))
    return {name: 1000 * statistics.median(values) for name, values in samples.items()}


def noise(
    shape: tuple[int, ...], examples: int, clients: int = 10, outputs: int = 10
) -> FederatedData:
    """Random inputs and labels in equal shares. The values do not change the time of a round."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((examples, *shape), np.float32)
    y = np.eye(outputs, dtype=np.float32)[rng.integers(outputs, size=examples)]
    return FederatedData(x, y, x[:100], y[:100], np.arange(examples) % clients, clients, True)


def table_row(*cells: object) -> None:
    print(
        "| "
        + " | ".join(f"{c:,.{1 + (c < 10)}f}" if isinstance(c, float) else str(c) for c in cells)
        + " |",
        flush=True,
    )
