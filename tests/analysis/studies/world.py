"""A simulated trainer whose truth is known, and its runs as a table in memory."""

import dataclasses
import functools
import math
from pathlib import Path

import numpy as np
import pandas as pd

from analysis import Settings
from analysis.inference.conclusions import Conclusions
from analysis.reporting.advice import advise
from analysis.results import arms
from analysis.results.group import Section
from analysis.results.load import Outputs, Run
from analysis.studies import policy
from analysis.studies.request import Given
from analysis.studies.study import ask
from analysis.workers.jobs import Sources
from tff_wide.losses import CROSS_ENTROPY
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import State

BEST = {1: 0.01, 2: 0.1, 4: 0.1, 8: 0.3, 16: 1, 64: 1, math.inf: 30}
NARROW = {"width_factor": [1, 4], "rounds": [40], "local_steps": [5], "algorithm": ["fedavg"]}
ROWS = 2000


class World:
    """A rate loses two points for each decade from its width's best. Solved models are poor."""

    def __init__(self):
        self.gap = lambda cell: 0.1 / cell.width_factor
        self.bonus = lambda cell: 0
        self.solved = lambda cell: 0.55
        self.lag = lambda round_: 0
        self.diverges = lambda cell: False

    def scores(self, cell):
        """On the validation and the test rows, which prefer the wrong rates."""
        if cell.solves:
            return (self.solved(cell),) * 2
        off = abs(math.log10((cell.eta0 or cell.learning_rate or 0.01) / BEST[cell.width_factor]))
        held = 0.9 - 0.02 * off - (0 if cell.shuffle_clients else self.gap(cell)) + self.bonus(cell)
        return held, held + 0.04 * off

    def run(self, cell):
        settings, k = cell.settings, cell.settings.width_factor
        held, test = self.scores(settings)
        rounds = np.array(list(filter(settings.evaluates, range(settings.rounds + 1))))
        lag = np.array([self.lag(round_) if round_ else 0.4 for round_ in rounds])
        lag = lag * (not settings.solves)
        table = {"round": rounds, "train_loss": 1 / (1 + rounds)}
        for part, score in (("validation", held), ("test", test), ("local_test", test)):
            table |= {f"{part}_accuracy": score - lag, f"{part}_loss": 1 - score + lag}
        vectors = (2 if settings.algorithm == "scaffold" else 1) * settings.method.federates
        traffic = 2 * vectors * min(k, 99) * (1 if settings.model == "linear" else 9)
        traffic = 2 * settings.message_size / 100 if settings.compresses else traffic
        table |= {"bytes_communicated": rounds * traffic, "train_flops": rounds}
        diverged = self.diverges(settings)
        config = RunConfig(
            settings=settings.resolved() | {"task": "classification", "loss": "cross_entropy"},
            width=8 * min(k, 99),
            parameters=100,
            rate=settings.learning_rate,
            data_hash="0",
            train_examples=4 * ROWS,
            test_examples=ROWS,
            client_names=["a", "b"],
            class_names=["x", "y"],
            constant_scores={"accuracy": 0.5},
        )
        state, frame = State.DIVERGED if diverged else State.FINISHED, pd.DataFrame(table)
        run = Run(
            cell.name,
            Path(cell.sweep, cell.name),
            state,
            "",
            config,
            frame[: 1 if diverged else None],
        )
        for part, score in (("validation", held), ("test", test)):
            for personal in (False, True):
                run.memo[part, personal] = outputs(round(score - lag[-1], 3), settings.fold)
        vars(run)["class_counts"] = np.array([[3, 1], [1, 3]])
        return run


@functools.cache
def outputs(score, fold):
    """The model is right on the first rows, and the clients take turns."""
    targets = np.eye(2)[np.arange(ROWS) // 2 % 2]
    given = np.where((np.arange(ROWS) < round(score * ROWS))[:, None], targets, 1 - targets)
    return Outputs(given, targets, np.arange(ROWS) % 2, None, CROSS_ENTROPY, fold)


class Table:
    """A study whose results are in memory."""

    def __init__(
        self, world, dataset, grid=None, seeds=None, max_gap=0.02, max_rounds=None, **values
    ):
        given = Given(Settings(dataset=dataset, **values), grid or {}, seeds, max_rounds)
        self._asked = ask(given, Path("nowhere"), Sources(), max_gap, None, "aggregate")
        (self.request,), self.results, self._world = self._asked.requests, {}, world

    def plan(self):
        return policy.plan(self.request, self.results)

    def end(self, cells):
        self.results |= {cell: self._world.run(cell) for cell in cells}

    def finish(self):
        while cells := self.plan().cells:
            self.end(cells)
        return self.advice()

    @property
    def trained(self):
        return [cell.settings for cell in self.results if cell.sweep != "final"]

    def advice(self):
        decided = self.plan().decided
        runs = {c.name: run for c, run in self.results.items() if c.sweep != "rate_search"}
        study = dataclasses.replace(self._asked.stored, settings=[decided])
        setting = arms.of_study(decided, runs, decided.name)
        return advise(
            Conclusions(Section("", Path(), [], study=study), setting, self.request.question)
        )
