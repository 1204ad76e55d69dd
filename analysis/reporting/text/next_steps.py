"""What to do next, with the command that does it."""

import math
from typing import NamedTuple

from analysis import ways
from analysis.inference import intervals, test_noise
from analysis.inference.conclusions import Caution, Conclusions
from analysis.inference.verdict import Reason
from analysis.reporting.text import commands, of_cautions, of_study

_FEWEST_SEEDS = 3


class Step(NamedTuple):
    """Something to do, and the command that does it if there is one."""

    text: str
    command: str | None = None

    def __str__(self) -> str:
        return f"{self.text}: {self.command}" if self.command else f"{self.text}."


class _Change(NamedTuple):
    """Advice that a study's flags follow. `elsewhere` if the stored runs do not fit them."""

    text: str
    flags: tuple[str, ...] = ()
    elsewhere: bool = False


def next_steps(found: Conclusions) -> list[Step]:
    if Caution.MIRRORED_LABELS in found.cautions:
        text = "Run a study in a new folder, on held-out rows that flatter no model"
        steps = [Step(text, commands.study(found, elsewhere=True))]
    else:
        steps = _after_a_study(found) if found.setting.stored else _after_a_sweep(found)
    if Caution.RARE_LABEL in found.cautions:
        better = commands.report(found, "--metric=auc", "--gap_of=aggregate")
        steps.insert(0, Step(f"Judge by {of_cautions.BETTER_METRICS}", better))
    if found.verdict.reason is Reason.TOO_NOISY and (bound := smallest_bound(found)):
        text = f"These runs do support a bound of {found.question.amount(bound, '.3g')}"
        steps.append(Step(text, commands.report(found, f"--max_gap={bound:g}")))
    return steps


def smallest_bound(found: Conclusions) -> float | None:
    """The smallest resolvable bound that some width meets already, rounded up to two digits."""
    verdict = found.verdict
    floor = verdict.resolution(verdict.subject) if verdict.subject else 0.0
    gaps = [gap for gap in verdict.finite if gap.seeds]
    bounds = [
        max(verdict.interval(gap).high, floor, *(wider.mean for wider in gaps[i:]))
        for i, gap in enumerate(gaps)
        if gap.sound and gap.learned
    ]
    if not bounds or min(bounds) <= 0:
        return None
    unit = 10 ** (math.floor(math.log10(min(bounds))) - 1)
    bound = (math.floor(min(bounds) / unit) + 1) * unit
    return bound if bound < found.question.metric.largest_gap else None


def _after_a_study(found: Conclusions) -> list[Step]:
    """All the advice that changes a flag comes with one command, which holds all of it."""
    stored, study = found.setting.stored, found.section.study
    assert stored and study
    changes = _for_the_verdict(found)
    if mends := commands.advised(found.setting.warnings):
        text = "Follow the data's warnings, where they are right"
        changes.insert(0, _Change(text, tuple(mends), elsewhere=True))
    steps = [Step(change.text) for change in changes if not change.flags]
    changes = [change for change in changes if change.flags]
    flags, elsewhere = [f for c in changes for f in c.flags], any(c.elsewhere for c in changes)
    more = []
    if not stored.complete:
        more = [f"--minutes={of_study.minutes_to_finish(stored, study.minutes)}", *study.machines]
    if changes:
        text = ". ".join(change.text for change in changes)
        command = commands.study(found, *flags, *more, elsewhere=elsewhere)
        steps.append(Step(text if command else f"{text} ({' '.join(flags)})", command))
    if more and (elsewhere or not changes):
        start = "Or give" if changes else "Mend the crash, and give" if stored.failures else "Give"
        text = f"{start} the study more minutes, and it goes on from here"
        steps.append(Step(text, commands.study(found, *more)))
    return steps


def _for_the_verdict(found: Conclusions) -> list[_Change]:
    verdict, gap, stored = found.verdict, found.verdict.subject, found.setting.stored
    assert stored
    if gap is None or verdict.measured:
        return []
    if verdict.reason is Reason.NOT_LEARNED:
        return [_Change(text) for text in _if_not_learned(found, "any rate or rounds you gave")]
    if verdict.reason is Reason.DIVERGED:
        return [_Change("Lower the rate, set --clip_norm, or scale the inputs and targets")]
    if rows := _needs_rows(found):
        return [rows]
    seeds = max(2 * gap.seeds, _FEWEST_SEEDS)
    if stored.first_look:  # each of --seeds is on all the folds
        seeds = max(seeds // test_noise.count_folds(gap.runs), 2 * _FEWEST_SEEDS)
    more_seeds = [_Change("Run the study with more --seeds", (f"--seeds={seeds}",))]
    if not stored.complete:  # more minutes add no seeds to those that the user fixed
        return more_seeds if verdict.reason is Reason.TOO_NOISY and not stored.first_look else []
    if gap in found.cautions.get(Caution.STILL_IMPROVING, []):
        study = found.section.study
        fixed = study and any(flag.startswith("--rounds=") for flag in study.flags)
        longer = f"--{'rounds' if fixed else 'max_rounds'}={4 * stored.rounds}"
        return [_Change("Train longer, as the scores were still improving", (longer,))]
    if verdict.crossing:
        widths = {*(own.width_factor for own in verdict.finite), math.ceil(verdict.crossing.value)}
        return [
            _Change(
                "Run that width to check it", (commands.grid_flag("width_factor", sorted(widths)),)
            )
        ]
    if verdict.reason in (Reason.GAP_GROWS, Reason.GAP_REMAINS):
        tried = any(option.arm.way in ways.REMEDIES for option in found.options)
        text = "Try fewer local steps or another algorithm, with --local_steps or --algorithm"
        return [
            _Change("Width does not close this gap, so choose among the options" if tried else text)
        ]
    return more_seeds


def _if_not_learned(found: Conclusions, more: str) -> list[str]:
    """Under a rare label, accuracy cannot tell, and the first step names the metrics that can."""
    if Caution.RARE_LABEL in found.cautions:
        return []
    return [f"Check the label, the inputs and the model, and {more}"]


def _needs_rows(found: Conclusions) -> _Change | None:
    """Where the test rows leave the verdict open, and not the seeds, how many rows would not."""
    verdict, gap, bound = found.verdict, found.verdict.subject, found.question.max_gap
    if verdict.reason is not Reason.TOO_NOISY or gap is None:
        return None
    resolution = verdict.resolution(gap)
    of_seeds = intervals.mean_interval(gap.values, tail=verdict.tail(gap.seeds)).high - gap.mean
    # A study stops adding seeds where the rows would leave the verdict open anyway.
    stopped = verdict.first_look and found.setting.complete
    if (
        resolution < min(bound, abs(bound - gap.mean))
        or of_seeds > (3 if stopped else 1) * resolution
    ):
        return None
    if resolution < bound / 2:
        return _Change("The gap is close to the bound, so only more test rows or width can tell")
    rows, run = test_noise.count_rows(gap.runs), gap.runs[0]
    wanted = f"about {float(f'{rows * (2 * resolution / bound) ** 2:.1g}'):,.0f}"
    if test_noise.count_folds(gap.runs) > 1:
        return _Change(f"Every row is a test row already, and this bound takes {wanted} rows")
    text = f"Score on more test rows: {wanted} would resolve it"
    if (
        run.settings["test_seed"] is None
        or run.settings["time_column"]
        or run.settings["test_per_class"]
    ):
        return _Change(text)
    return _Change(f"{text}, and with folds every row is one", ("--folds=5",))


def _after_a_sweep(found: Conclusions) -> list[Step]:
    verdict = found.verdict
    seeds = max([_FEWEST_SEEDS, *(len({r.seed for r in a.splits}) for a in found.setting.widths)])
    study = commands.study(found, *commands.advised(found.setting.warnings))
    if verdict.measured:
        return []
    if verdict.crossing:
        wider = commands.sweep(found, seeds=seeds, more_widths=[math.ceil(verdict.crossing.value)])
        return [Step("Run that width to check it", wider)]
    if verdict.reason is Reason.TOO_FEW_RUNS:
        text = f"Run {seeds} seeds of a non-IID split and of its control"
        command = commands.sweep(found, seeds=seeds)
        return [
            Step(text if command else f"{text}, as with --grid=partition=iid,dirichlet", command)
        ]
    if verdict.reason is Reason.TOO_NOISY:
        if rows := _needs_rows(found):
            return [Step(rows.text, commands.study(found, *rows.flags) if rows.flags else None)]
        return [Step("Add seeds", commands.sweep(found, seeds=2 * seeds))]
    if verdict.reason is Reason.NOT_LEARNED:
        return [Step(text, study) for text in _if_not_learned(found, "let a study tune the rate")]
    texts = {
        Reason.DIVERGED: "Lower the rate, or let a study search it",
        Reason.GAP_GROWS: "A shared rate or a short run can cause that, and a study tunes both",
        Reason.GAP_REMAINS: "A study tunes the rate, and tries more width and other remedies",
    }
    assert verdict.reason
    return [Step(texts[verdict.reason], study)]
