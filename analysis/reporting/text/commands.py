"""Commands that a reader can paste, to repeat or extend what a folder holds.

One is None where the data or the model was a Python object.
"""

import math
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from analysis.inference.conclusions import Conclusions
from analysis.results.load import Run, hashable
from analysis.results.question import AGGREGATE
from analysis.results.variants import KERNEL, RATES, SPACINGS
from analysis.settings import Settings
from analysis.ways import Method
from tff_wide import losses
from tff_wide.metrics import choose

_DEFAULTS = {name: hashable(value) for name, value in Settings().resolved().items()}
_OF_A_CELL = ("width_factor", "seed", "fold", "shuffle_clients", "threads", "checkpoint_every")
_OF_A_CELL += KERNEL  # type: ignore[assignment]
_IN_MEMORY = ("--dataset=<", "--test_dataset=<", "--model=<")
_LISTS = ("ignore_columns", "missing_values")
_MENDING = "--(?:ignore_columns|missing_values|group_column|standardize_targets)"
_ADVISED = re.compile(rf"(?:'{_MENDING}[^']*'(?:\"'\"'[^']*')*|{_MENDING}\S*?)(?=[.,;]?(?:\s|$))")


def as_flags(values: Mapping[str, object]) -> list[str]:
    """Settings as they are written on a command line."""
    texts = {name: ",".join(v) if isinstance(v, tuple) else v for name, v in values.items()}
    return [f"--{name}" if text is True else f"--{name}={text}" for name, text in texts.items()]


def grid_flag(name: str, values: Iterable[object]) -> str:
    texts = ("+".join(v) if isinstance(v, tuple) else str(v) for v in values)
    return f"--grid={name}={','.join(texts)}"


def advised(warnings: Iterable[str]) -> list[str]:
    """The first flag that each of the data's warnings advises, where it gives one whole."""
    found = (shlex.split(match[0])[0] for text in warnings if (match := _ADVISED.search(text)))
    return [flag for flag in found if "=" in flag or flag == "--standardize_targets"]


def report(found: Conclusions, *changes: str) -> str | None:
    """Asks the same folder another question."""
    section = found.section
    folder = section.study.output_dir if section.study else section.path
    return _line("report", _changed([*_asked(found), f"--output_dir={folder}"], changes))


def study(found: Conclusions, *changes: str, elsewhere: bool = False) -> str | None:
    """The study itself or, for a sweep, a study of its data and model, with some flags changed.

    `elsewhere` gives it a new folder, for changes that the stored runs do not fit.
    """
    if stored := found.section.study:
        flags = [*stored.flags, *stored.grid, *_asked(found)]
        folder = stored.output_dir.rstrip("/") + "_2" * elsewhere
    elif runs := found.setting.runs:
        flags = [*_flags(runs[0], (*_OF_A_CELL, *RATES, "rounds", *SPACINGS)), *_asked(found)]
        folder = f"{found.section.path.resolve()}_study"
    else:
        return None
    return _line("study", [*_changed(flags, changes), f"--output_dir={folder}"])


def sweep(found: Conclusions, *, seeds: int, more_widths: Collection[int] = ()) -> str | None:
    """Adds seeds or widths to a sweep."""
    arms = [arm for arm in found.setting.widths if math.isfinite(arm.width_factor)]
    if not arms:
        return None
    first, runs = arms[0].splits[0], [run for arm in arms for run in arm.splits]
    axes: dict[str, Iterable[object]] = {
        "width_factor": sorted({*(arm.width_factor for arm in arms), *more_widths}),
        "eta0" if first.settings["eta0"] else "learning_rate": sorted({run.rate for run in runs}),
    }
    if all(run.settings["shuffle_clients"] for arm in arms for run in arm.controls):
        axes["shuffle_clients"] = ["false", "true"]
    else:
        axes["partition"] = ["iid", first.settings["partition"]]
    if (folds := sorted({run.replicate.fold for run in runs})) != [0]:
        axes["fold"] = folds
    rest = {"seed": lowest} if (lowest := min(run.seed for run in runs)) else {}
    flags = [*_flags(first, (*_OF_A_CELL, *axes)), *(grid_flag(*axis) for axis in axes.items())]
    return _line(
        "sweep", flags + as_flags(rest | {"seeds": seeds, "output_dir": found.section.path})
    )


def train(run: Run) -> str | None:
    """Trains a run again, to the same weights."""
    flags = _flags(run, ("checkpoint_every", *SPACINGS))
    return _line("train", [*flags, "--output_dir=runs/recommended"])


def load(found: Conclusions, run: Run) -> str:
    """The Python that opens the recommended run."""
    section, chosen = found.section, found.recommended
    folder = Path(section.study.output_dir if section.study else section.path)
    arguments = [repr((folder / run.path.relative_to(section.path)).as_posix())]
    if run.config.model_hash and not run.config.keras_model:
        model = run.settings["model"]
        arguments.append(f"model={model.strip('<>') if model.startswith('<') else repr(model)}")
    if chosen and chosen.arm.way.method is not Method.FEDERATED:
        arguments.append(f"client={run.config.client_names[0]!r}")
    return f"analysis.load_model({', '.join(arguments)}).predict(rows)"


def _asked(found: Conclusions) -> list[str]:
    question, section = found.question, found.section
    values: dict[str, object] = {"max_gap": f"{question.max_gap:g}"}
    tasks = {section.study.task} if section.study else {r.settings["task"] for r in section.started}
    rare = section.study and "rare_label" in found.cautions  # a new study would choose another
    if rare or not all(question.metric is choose(None, task) for task in tasks):
        values["metric"] = question.metric.name
    if question.gap_of != AGGREGATE or (section.study and section.study.gap_of != AGGREGATE):
        values["gap_of"] = question.gap_of
    return as_flags(values)


def _flags(run: Run, without: Collection[str]) -> list[str]:
    """A run's settings, but for those that it would have unasked."""
    loss = losses.default_for(run.settings["task"]).name
    implied = _DEFAULTS | {"loss": loss, "clients": run.config.default_clients}
    changed = {k: v for k, v in run.settings.items() if v not in (implied[k], None)}
    return as_flags({name: value for name, value in changed.items() if name not in without})


def _changed(flags: Iterable[str], changes: Iterable[str]) -> list[str]:
    """A change replaces the flag or the grid's axis of its name, and adds to a list of columns."""

    def name_of(flag: str) -> str:
        return flag.removeprefix("--").removeprefix("grid=").partition("=")[0]

    merged = {name_of(flag): flag for flag in flags}
    for change in changes:
        name = name_of(change)
        adds = name in _LISTS and name in merged
        merged[name] = f"{merged[name]},{change.partition('=')[2]}" if adds else change
    return list(merged.values())


def _line(command: str, flags: list[str]) -> str | None:
    if any(flag.startswith(_IN_MEMORY) for flag in flags):
        return None
    return shlex.join(["tff-wide", command, *flags])
