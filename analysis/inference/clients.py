"""What each client gains over training alone, with the evidence pooled between clients."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from analysis.inference import options, shrinkage, test_noise
from analysis.inference.gaps import gaps_of
from analysis.inference.intervals import Interval
from analysis.results import arms
from analysis.results.arms import Arm
from analysis.results.load import Outputs, Replicate, Run
from tasks.settings import FEWEST_ROWS
from tff_wide.metrics import METRICS, Metric

ROWS_FOR_AN_INTERVAL = 10
_TAIL = 0.02  # that the clients share, which leaves room for the pooled model's false verdicts
_EXPLAINED = dataclasses.replace(
    METRICS["r2"], compute=lambda outputs, targets, _: 1 - np.square(outputs - targets).mean()
)


class ClientGain(NamedTuple):
    """A client's scores on its own test rows, and its gain over training alone."""

    number: int
    name: str
    train_rows: int
    test_rows: int
    alone: float
    score: float
    gain: Interval


def same_clients(runs: Sequence[Run]) -> bool:
    """Whether a client is the same in all these runs. A drawn split has new ones for each seed."""
    if all(run.settings["partition"] == "natural" for run in runs):
        return True
    return all(np.array_equal(run.class_counts, runs[0].class_counts) for run in runs)  # type: ignore[arg-type]


def client_gains(arm: Arm, alone: Arm, metric: Metric) -> list[ClientGain]:
    """The gain of each client that has test rows. Of redrawn clients, the first seed's."""
    pairs = options.paired(arm, alone)
    pairs = pairs if same_clients([run for run, _ in pairs]) else pairs[:1]
    held = {
        run.replicate: (ours, theirs)
        for run, other in pairs
        if (ours := options.outputs_of(arm, run)) and (theirs := other.outputs())
    }
    if not held or (counts := pairs[0][0].class_counts) is None:
        return []
    names, sizes = pairs[0][0].config.client_names, counts.sum(axis=1)
    owners = np.concatenate(list({k.fold: ours.clients for k, (ours, _) in held.items()}.values()))
    rows = np.bincount(owners[owners >= 0], minlength=len(names))
    tail = _TAIL / max(np.count_nonzero(rows >= ROWS_FOR_AN_INTERVAL), 1)
    if (metric := on_one_scale(metric)) is _EXPLAINED:
        spreads = {key: ours.targets.var(axis=0, dtype=float) for key, (ours, _) in held.items()}
        held = {k: (scaled(a, spreads[k]), scaled(b, spreads[k])) for k, (a, b) in held.items()}
    shown = np.flatnonzero(rows >= FEWEST_ROWS).tolist()  # a score on fewer is one person's
    found = [
        _on_its_own({k: (a.of(c), b.of(c)) for k, (a, b) in held.items()}, metric, rows[c], tail)
        for c in shown
    ]
    gains = shrinkage.pooled([own for *_, own in found], sizes[shown], rows[shown], tail)
    return [
        ClientGain(
            c, names[c], int(sizes[c]), int(rows[c]), by_itself, score, gain.within(metric.gaps)
        )
        for c, (by_itself, score, _), gain in zip(shown, found, gains, strict=True)
    ]


def _on_its_own(
    held: Mapping[Replicate, tuple[Outputs, Outputs]], metric: Metric, rows: int, tail: float
) -> tuple[float, float, shrinkage.Evidence]:
    """A client's score alone, its score, and what only its own rows say of its gain."""
    both = {key: (a.score(metric), b.score(metric)) for key, (a, b) in held.items()}
    both = {key: pair for key, pair in both.items() if math.isfinite(sum(pair))}
    gaps, noise = gaps_of(both, metric), None
    if rows >= ROWS_FOR_AN_INTERVAL:
        tested = [held[k] for k in both if all(test_noise.jackknife(o, metric) for o in held[k])]
        noise = test_noise.measured(tested, metric, len({key.fold for key in both}))

    def half_width(tail: float) -> float:
        margin = noise.margin(tail) if noise else math.nan
        gain = options.mean_gain(gaps, tail, margin)
        return margin if len(arms.by_seed(gaps)) == 1 else gain.high - gain.value

    score, alone = np.mean(list(both.values()), axis=0) if both else (math.nan, math.nan)
    gain = options.mean_gain(gaps, tail, 0).value
    return alone, score, shrinkage.Evidence(gain, half_width(tail), half_width(shrinkage.OWN_TAIL))


def on_one_scale(metric: Metric) -> Metric:
    """For R², its form on `scaled` outputs, under which the clients' mean is the whole's."""
    return _EXPLAINED if metric is METRICS["r2"] else metric


def scaled(held: Outputs, variance: np.ndarray) -> Outputs:
    """In units of all clients' spread, and without the targets that have none."""
    varies = variance > 0
    outputs, targets = (
        a[:, varies] / np.sqrt(variance[varies]) for a in (held.outputs, held.targets)
    )
    return dataclasses.replace(held, outputs=outputs, targets=targets)
