"""What a study says while it runs."""

import sys
import textwrap
from pathlib import Path

import tqdm

from analysis import ways
from analysis.inference.conclusions import Conclusions
from analysis.reporting.text import phrases, sentences
from analysis.results import arms
from analysis.results.group import Section
from analysis.results.study_file import FINAL, RUNS, SEARCH, StoredStudy
from analysis.studies.planned_arm import Cell, Results
from tasks.wording import counted


class Progress(tqdm.tqdm):
    """A line for each stage, and in a terminal or a notebook a count of the runs."""

    def __init__(self, wanted: bool | None) -> None:
        live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._silent, self._said, self._advised = wanted is False, {""}, set[str]()
        super().__init__(unit=" runs", leave=False, disable=self._silent or not live)

    def recommend(self, study: StoredStudy, results: Results) -> None:
        """Gives each problem's first recommendation, once the solved models are there."""
        for stored in () if self._silent else study.settings:
            if stored.name in self._advised or stored.settled or not stored.arms:
                continue
            self._advised.add(stored.name)
            runs = {cell.name: run for cell, run in results.items() if cell.sweep == RUNS}
            question = next(iter(results)).arm.request.question
            section = Section("", Path(), [], study=study)
            answer = Conclusions(section, arms.of_study(stored, runs, stored.name), question)
            if text := " ".join(sentences.recommendation(answer)):
                about = f"{stored.name}: " * (len(study.settings) > 1)
                self.write(f"\n{textwrap.fill(about + text, 100)}\n", file=sys.stderr)

    def announce(self, cells: list[Cell]) -> None:
        for line in map(_stage, cells):
            if line not in self._said and not self._silent:
                self.write(line, file=sys.stderr)
            self._said.add(line)


def _stage(cell: Cell) -> str:
    arm, at = cell.arm, phrases.factors([cell.arm.width_factor])
    if cell.sweep == FINAL:
        return "Fitting the recommended model on all rows."
    if "epsilon" in arm.values:
        return "Training the recommended model without privacy, to compare."
    if "new_clients" in arm.values:
        return "Scoring clients that take no part."
    if arm.way is not ways.OWN:
        return f"Trying {phrases.inside(arm.way.title or cell.settings.method.title)}."
    if cell.sweep == SEARCH:
        doing = "Trying the given rate" if len(arm.given_rates) == 1 else "Searching the rate"
        return f"{doing} at {at}, over {cell.rounds} rounds."
    seeds = counted(len({seed for seed, _ in arm.request.replicates(arm.count)}), "seed")
    return f"Measuring the gap at {at} on {seeds}, over {cell.rounds} rounds."
