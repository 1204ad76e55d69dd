"""Commands that a reader can paste, to repeat or extend what a folder holds."""

import dataclasses
import math
import shlex
from collections.abc import Collection, Iterable, Mapping

from analysis.results.group import Section
from analysis.results.load import Run, hashable
from analysis.results.pairing import Comparison
from analysis.results.question import AGGREGATE, Question
from analysis.results.variants import KERNEL, RATES
from analysis.settings import Settings
from tff_wide import losses
from tff_wide.metrics import choose

_DEFAULTS = {name: hashable(value) for name, value in Settings().resolved().items()}
_OF_A_CELL = ("width_factor", "seed", "shuffle_clients", "threads", "checkpoint_every", *KERNEL)
_IN_MEMORY = ("--dataset=<", "--test_dataset=<", "--model=<")


def as_flags(values: Mapping[str, object]) -> list[str]:
    """Settings as they are written on a command line."""
    texts = {name: ",".join(v) if isinstance(v, tuple) else v for name, v in values.items()}
    return [f"--{name}" if text is True else f"--{name}={text}" for name, text in texts.items()]


def grid_flag(name: str, values: Iterable[object]) -> str:
    texts = ("+".join(v) if isinstance(v, tuple) else str(v) for v in values)
    return f"--grid={name}={','.join(texts)}"


@dataclasses.dataclass(frozen=True)
class Commands:
    """Commands for one setting. One is None where the data or model was a Python object."""

    section: Section
    comparison: Comparison
    question: Question

    def report(self, max_gap: float) -> str | None:
        """Asks the same folder about another bound."""
        folder = self.section.study.output_dir if self.section.study else self.section.path
        return _line("report", *self._asked(max_gap), f"--output_dir={folder}")

    def study(self, *, minutes: float | None = None) -> str | None:
        """The study itself, or for a sweep, a study of its data and model."""
        asked = self._asked(self.question.max_gap)
        if record := self.section.study:
            rest = f"--minutes={minutes or record.minutes:g}", f"--output_dir={record.output_dir}"
            return _line("study", *record.flags, *record.grid, *asked, *rest)
        flags = self._flags(without=(*RATES, "rounds", "eval_every", "final_eval_every"))
        folder = f"--output_dir={self.section.path.resolve()}_study"
        return _line("study", *flags, *asked, folder) if self.comparison.arms else None

    def sweep(self, *, seeds: int, more_widths: Collection[int] = ()) -> str | None:
        """Adds seeds or widths to a sweep."""
        arms = [arm for arm in self.comparison.arms if math.isfinite(arm.width_factor)]
        if not arms:
            return None
        first = arms[0].splits[0]
        rate = "eta0" if first.settings["eta0"] else "learning_rate"
        axes: dict[str, Iterable[object]] = {
            "width_factor": sorted({*(arm.width_factor for arm in arms), *more_widths}),
            rate: sorted({arm.rate for arm in arms}),
        }
        if self.comparison.keeps_sizes:
            axes["shuffle_clients"] = ["false", "true"]
        else:
            axes["partition"] = ["iid", first.settings["partition"]]
        lowest = min(run.seed for arm in arms for run in arm.splits)
        rest = {"seed": lowest} if lowest else {}
        return _line(
            "sweep",
            *self._flags(without=axes),
            *(grid_flag(name, values) for name, values in axes.items()),
            *as_flags(rest | {"seeds": seeds, "output_dir": self.section.path}),
        )

    def _asked(self, max_gap: float) -> list[str]:
        values: dict[str, object] = {"max_gap": f"{max_gap:g}"}
        metric = self.question.metric
        if not all(metric is choose(None, task) for task in self._tasks()):
            values["metric"] = metric.name
        if self.question.gap_of != AGGREGATE:
            values["gap_of"] = self.question.gap_of
        return as_flags(values)

    def _tasks(self) -> set[str]:
        study = self.section.study
        return {study.task} if study else {run.settings["task"] for run in self.section.started}

    def _flags(self, without: Collection[str]) -> list[str]:
        runs = [run for arm in self.comparison.arms for run in arm.splits]
        if not runs:
            return []
        implied = _DEFAULTS | _implied(runs[0])
        changed = {k: v for k, v in runs[0].settings.items() if v not in (implied[k], None)}
        return as_flags({k: v for k, v in changed.items() if k not in (*without, *_OF_A_CELL)})


def _implied(run: Run) -> dict[str, object]:
    """What the data decides for a run that does not say."""
    return {
        "loss": losses.default_for(run.settings["task"]).name,
        "clients": run.config.default_clients,
    }


def _line(command: str, *flags: str) -> str | None:
    if any(flag.startswith(_IN_MEMORY) for flag in flags):
        return None
    return shlex.join(["tff-wide", command, *flags])
