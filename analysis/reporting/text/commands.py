"""What to do next, and the commands that do it.

A command is None where the data or a part was a Python object.
"""

import dataclasses
import math
import shlex
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from analysis import ways
from analysis.inference import test_noise
from analysis.inference.conclusions import Caution, Conclusions
from analysis.inference.verdict import Reason
from analysis.reporting.text.sentences import BETTER_METRICS
from analysis.results.group import folds_of
from analysis.results.load import Run, hashable
from analysis.results.question import AGGREGATE
from analysis.results.variants import KERNEL, RATES, SPACINGS
from analysis.settings import Settings
from tff_wide import fields, metrics
from tff_wide.settings import EffortSettings

_DEFAULTS = {name: hashable(value) for name, value in Settings().resolved().items()}
_OF_A_CELL = {"width_factor", "seed", "noise_seed", "fold", "shuffle_clients", *KERNEL}
_OF_A_CELL |= {*fields.names(EffortSettings)}
_MAY_BE_OBJECTS = {
    field.name for field in dataclasses.fields(Settings) if field.metadata["objects"]
}
_FEWEST_SEEDS = 3


class Step(NamedTuple):
    """Something to do, and the command that does it if there is one."""

    text: str
    command: str | None = None

    def __str__(self) -> str:
        return f"{self.text}: {self.command}" if self.command else f"{self.text}."


def next_steps(answer: Conclusions) -> list[Step]:
    if Caution.MIRRORED_LABELS in answer.cautions:
        text = "Run a study in a new folder, on held-out rows that flatter no model"
        steps = [Step(text, study(answer, elsewhere=True))]
    else:
        steps = _after_a_study(answer) if answer.problem.stored else _after_a_sweep(answer)
    if Caution.RARE_LABEL in answer.cautions:
        better = _report(answer, "--metric=auc", "--gap_of=aggregate")
        steps.insert(0, Step(f"Judge by {BETTER_METRICS}", better))
    if answer.verdict.reason is Reason.TOO_NOISY:
        bound = answer.verdict.smallest_bound
        if 0 < bound < answer.question.metric.largest_gap:
            text = f"These runs do support a bound of {answer.question.in_words(bound)}"
            steps.append(Step(text, _report(answer, f"--max_gap={bound:g}")))
    return steps


def _after_a_study(answer: Conclusions) -> list[Step]:
    """All the advice that changes a flag comes with one command, which holds all of it."""
    stored, asked = answer.problem.stored, answer.section.study
    assert stored and asked
    text, flag = _remedy(answer)
    steps, changes = [Step(text)] if text and not flag else [], {text: [flag]} if flag else {}
    if fixes := _fixes(answer):
        changes = {"Follow the data's warnings, where they are right": fixes} | changes
    # A study stops when it is complete, so too many minutes cost nothing.
    least, most = stored.minutes_left or (asked.minutes, asked.minutes)
    minutes = math.ceil(max(min(most, 10 * least), 2 * asked.minutes)) + 1
    more = [] if stored.complete else [f"--minutes={minutes}", *asked.machines]
    if changes:
        text, flags = ". ".join(changes), [flag for flags in changes.values() for flag in flags]
        if answer.delivered and answer.delivered.config.privacy:
            text += " (that fits another model, so hand on only one of the two)"
        command = study(answer, *flags, *more, elsewhere=bool(fixes))
        steps.append(Step(text if command else f"{text} ({' '.join(flags)})", command))
    if more and (fixes or not changes):
        start = "Or give" if changes else "Mend the crash, and give" if stored.failures else "Give"
        text = f"{start} the study more minutes, and it goes on from here"
        steps.append(Step(text, study(answer, *more)))
    return steps


def _after_a_sweep(answer: Conclusions) -> list[Step]:
    """More seeds or widths join the sweep. For all else there is a study."""
    verdict, (text, flag) = answer.verdict, _remedy(answer)
    seeds = max([_FEWEST_SEEDS, *(len({r.seed for r in a.splits}) for a in answer.problem.widths)])
    if verdict.crossing:
        return [Step(text, _sweep(answer, seeds, math.ceil(verdict.crossing.value)))]
    if verdict.reason is Reason.TOO_FEW_RUNS:
        text = f"Run {seeds} seeds of a non-IID split and of its control"
        command = _sweep(answer, seeds)
        return [
            Step(text if command else f"{text}, as with --grid=partition=iid,dirichlet", command)
        ]
    if verdict.reason is Reason.TOO_NOISY:
        if not answer.needs_rows:
            return [Step("Add seeds", _sweep(answer, 2 * seeds))]
        return [Step(text, study(answer, flag) if flag else None)]
    if verdict.reason in (Reason.DIVERGED, Reason.GAP_GROWS, Reason.GAP_REMAINS):
        text = "A study tunes the rate and the length, and tries more width and other remedies"
    return [Step(text, study(answer, *_fixes(answer)))] if text else []


def _fixes(answer: Conclusions) -> list[str]:
    return [warning.fix for warning in answer.problem.warnings if warning.fix]


def _remedy(answer: Conclusions) -> tuple[str, str]:
    """What could settle the verdict, and the flag of a study that does it. Either may be empty."""
    verdict, gap, stored = answer.verdict, answer.verdict.subject, answer.problem.stored
    is_blind = verdict.reason is Reason.NOT_LEARNED and Caution.RARE_LABEL in answer.cautions
    if gap is None or verdict.measured or is_blind:  # then another metric is the first step
        return "", ""
    if verdict.reason is Reason.NOT_LEARNED:
        return "Check the label, the inputs and the model, and any rate or rounds you gave", ""
    if verdict.reason is Reason.DIVERGED:
        return "Lower the rate, set --clip_norm, or scale the inputs and targets", ""
    if answer.needs_rows:
        return _more_rows(answer)
    seeds = max(2 * gap.seeds, _FEWEST_SEEDS)
    if verdict.first_look:  # each of --seeds is on all the folds
        seeds = max(seeds // test_noise.count_folds(gap.runs), 2 * _FEWEST_SEEDS)
    more_seeds = "Run the study with more --seeds", f"--seeds={seeds}"
    if stored and not stored.complete:  # more minutes add no seeds to those that the user fixed
        is_stuck = verdict.reason is Reason.TOO_NOISY and not stored.first_look
        return more_seeds if is_stuck else ("", "")
    if (asked := answer.section.study) and gap in answer.cautions.get(Caution.STILL_IMPROVING, []):
        given = map(_name_of, [*asked.flags, *asked.grid])
        is_fixed = "rounds" in given or gap.runs[0].settings["epsilon"]
        name = "rounds" if is_fixed else "max_rounds"
        longer = f"--{name}={4 * gap.runs[0].config.rounds}"
        return "Train longer, as the scores were still improving", longer
    if verdict.crossing:
        widths = {*(g.width_factor for g in verdict.finite), math.ceil(verdict.crossing.value)}
        return "Run that width to check it", grid_flag("width_factor", sorted(widths))
    if verdict.reason not in (Reason.GAP_GROWS, Reason.GAP_REMAINS):
        return more_seeds
    if any(option.arm.way in ways.REMEDIES for option in answer.options):
        return "Width does not close this gap, so choose among the options", ""
    return "Try fewer local steps or another algorithm, with --local_steps or --algorithm", ""


def _more_rows(answer: Conclusions) -> tuple[str, str]:
    gap, bound = answer.verdict.subject, answer.question.max_gap
    assert gap
    resolution, settings = answer.verdict.resolution(gap), gap.runs[0].settings
    if resolution < bound / 2:
        return "The gap is close to the bound, so only more test rows or width can tell", ""
    rows = test_noise.count_rows(gap.runs) * (2 * resolution / bound) ** 2
    wanted = f"about {float(f'{rows:.1g}'):,.0f}"
    if test_noise.count_folds(gap.runs) > 1:
        return f"Every row is a test row already, and this bound takes {wanted} rows", ""
    text = f"Score on more test rows: {wanted} would resolve it"
    if settings["test_seed"] is None or settings["time_column"] or settings["test_per_class"]:
        return text, ""
    return f"{text}, and with folds every row is one", "--folds=5"


def as_flags(values: Mapping[str, object]) -> list[str]:
    """Settings as they are written on a command line."""
    texts = {name: ",".join(v) if isinstance(v, tuple) else v for name, v in values.items()}
    return [f"--{name}" if text is True else f"--{name}={text}" for name, text in texts.items()]


def grid_flag(name: str, values: Iterable[object]) -> str:
    is_list = not name.startswith("model.")  # there, a tuple is one value
    texts = ("+".join(v) if is_list and isinstance(v, tuple) else str(v) for v in values)
    return f"--grid={name}={','.join(texts)}"


def study(answer: Conclusions, *changes: str, elsewhere: bool = False) -> str | None:
    """The study itself or, for a sweep, a study of its data and model, with some flags changed.

    `elsewhere` gives it a new folder, for changes that the stored runs do not fit.
    """
    if stored := answer.section.study:
        flags = [*stored.flags, *stored.grid]
        if "rounds" in map(_name_of, changes):
            flags = [flag for flag in flags if _name_of(flag) != "max_rounds"]
        folder = stored.output_dir.rstrip("/") + "_2" * elsewhere
    else:
        run = answer.problem.runs[0]
        unasked = {
            name for name, value in run.config.defaults.items() if run.settings[name] == value
        }
        flags = _flags(run, {*_OF_A_CELL, *RATES, "rounds", *SPACINGS, *unasked})
        folder = f"{answer.section.path.resolve()}_study"
    return _line("study", *flags, *_asked(answer), *changes, f"--output_dir={folder}")


def train(run: Run) -> str | None:
    """Trains a run again, to the same weights."""
    idle = ("rounds",) * run.solved
    flags = _flags(run, ("checkpoint_every", "score_local_models", *SPACINGS, *idle))
    return _line("train", *flags, "--output_dir=runs/recommended")


def uses(answer: Conclusions) -> list[Step]:
    """The two commands that take the recommended model."""
    if not (answer.recommended and (run := answer.delivered)):
        return []
    study, arm, folder = answer.section.study, answer.recommended.arm, Path(_folder(answer))
    if not (study and arm.final and answer.problem.complete and len(study.settings) == 1):
        folder /= run.path.relative_to(answer.section.path)
    flags = [f"--run={folder.as_posix()}"]
    flags += [f"--model={run.settings['model']}"] if run.config.needs_its_function else []
    has_own = arm.way.method is not ways.Method.FEDERATED
    client = [f"--client={run.config.client_names[0]}"] * has_own
    routes = has_own and run.settings["partition"] == "natural"
    ending = Path(run.settings["dataset"]).suffix
    rows = f"--dataset=new{ending if ending in ('.npz', '.xlsx', '.parquet') else '.csv'}"
    rows = rows if len(run.config.example_shape or ()) < 2 or ending else "--dataset=new"
    scoring = _line("apply", *flags, *client * (not routes), rows, "--output=scored.csv")
    whose, one = (", each by its client's model" * routes), "a client's" if has_own else "the"
    steps = [
        Step(f"Score new rows{whose}", scoring),
        Step(
            f"Export {one} model as one file",
            _line("export", *flags, *client, "--output=model.onnx"),
        ),
    ]
    in_python = Step(
        f"Open it with analysis.load_model({folder.as_posix()!r}, model=your_function)"
    )
    return steps if scoring else [in_python]


def _report(answer: Conclusions, *changes: str) -> str | None:
    return _line("report", *_asked(answer), f"--output_dir={_folder(answer)}", *changes)


def _sweep(answer: Conclusions, seeds: int, *more_widths: int) -> str | None:
    arms = [arm for arm in answer.problem.widths if math.isfinite(arm.width_factor)]
    if not (runs := [run for arm in arms for run in arm.splits]):
        return None
    settings = runs[0].settings
    axes: dict[str, Iterable[object]] = {
        "width_factor": sorted({*(arm.width_factor for arm in arms), *more_widths}),
    }
    if rates := sorted({run.rate for run in runs if run.rate}):
        axes["eta0" if settings["eta0"] else "learning_rate"] = rates
    if all(run.settings["shuffle_clients"] for arm in arms for run in arm.controls):
        axes["shuffle_clients"] = ["false", "true"]
    else:
        axes["partition"] = ["iid", settings["partition"]]
    if (folds := sorted(folds_of(runs))) != [0]:
        axes["fold"] = folds
    flags = _flags(runs[0], {*_OF_A_CELL, *axes} - {"score_local_models"})
    flags += [grid_flag(name, values) for name, values in axes.items()]
    flags += [f"--seed={lowest}"] if (lowest := min(run.seed for run in runs)) else []
    return _line("sweep", *flags, f"--seeds={seeds}", f"--output_dir={_folder(answer)}")


def _folder(answer: Conclusions) -> str | Path:
    return answer.section.study.output_dir if answer.section.study else answer.section.path


def _asked(answer: Conclusions) -> list[str]:
    question, study = answer.question, answer.section.study
    flags = [f"--max_gap={question.max_gap:g}"]
    if question.metric is not metrics.ACCURACY or Caution.RARE_LABEL in answer.cautions:
        flags.append(f"--metric={question.metric.name}")
    if question.gap_of != AGGREGATE or (study and study.gap_of != AGGREGATE):
        flags.append(f"--gap_of={question.gap_of}")
    return flags


def _flags(run: Run, without: Collection[str]) -> list[str]:
    """A run's settings, but for those that it would have unasked."""
    implied = _DEFAULTS | {"clients": run.config.default_clients, **run.config.defaults}
    if not run.config.checked:  # what its version did unasked must be asked for now
        implied |= dict.fromkeys(run.config.defaults.keys() - {"loss"})
    changed = {k: v for k, v in run.settings.items() if v not in (implied[k], None)}
    return as_flags({name: value for name, value in changed.items() if name not in without})


def _name_of(flag: str) -> str:
    return flag.removeprefix("--").removeprefix("grid=").partition("=")[0]


def _line(command: str, *flags: str) -> str | None:
    """A later flag replaces the flag or grid axis of its name, or adds to a list of columns."""
    merged: dict[str, str] = {}
    for flag in flags:
        name = _name_of(flag)
        if name in _MAY_BE_OBJECTS and "<" in flag:  # an object is stored as <its name>
            return None
        adds = name in ("ignore_columns", "missing_values") and name in merged
        merged[name] = f"{merged[name]},{flag.partition('=')[2]}" if adds else flag
    return shlex.join(["tff-wide", command, *merged.values()])
