"""What to do about a verdict that names no measured width."""

import math
from typing import NamedTuple

from analysis.inference.assessment import Assessment, Caution
from analysis.inference.verdict import FIRST_SEEDS, Kind, Reason
from analysis.reporting.text.commands import Commands


class Step(NamedTuple):
    """Something to do, and the command that does it if there is one."""

    text: str
    command: str | None = None

    def __str__(self) -> str:
        return f"{self.text}: {self.command}" if self.command else f"{self.text}."


def smallest_bound(assessment: Assessment) -> float | None:
    """The smallest resolvable bound that some width meets already, rounded up to two digits."""
    widths, subject = assessment.finite, assessment.subject
    floor = assessment.judgement.resolution(subject.evidence) if subject else 0.0
    bounds = [
        max(width.gap.high, floor, *(wider.gap.value for wider in widths[i:]))
        for i, width in enumerate(widths)
        if width.evidence.sound and width.evidence.learned
    ]
    if not bounds or min(bounds) <= 0:
        return None
    unit = 10 ** (math.floor(math.log10(min(bounds))) - 1)
    bound = (math.floor(min(bounds) / unit) + 1) * unit
    return bound if bound < assessment.question.metric.largest_gap else None


def next_steps(assessment: Assessment, commands: Commands) -> list[Step]:
    """What to do about a verdict. A measured one needs nothing."""
    verdict, inquiry = assessment.verdict, assessment.comparison.inquiry
    if verdict.kind is Kind.MEASURED:
        return []
    if inquiry and (record := commands.section.study):
        steps = _after_a_study(assessment)
        if not inquiry.complete:
            more = commands.study(minutes=max(2 * record.minutes, 1))
            gain = "it finishes its other steps" if steps else "it goes on from here"
            steps.append(Step(f"Give the study more minutes, and {gain}", more))
    else:
        steps = _after_a_sweep(assessment, commands)
    if verdict.reason is Reason.TOO_NOISY and (bound := smallest_bound(assessment)):
        text = f"These runs do support a bound of {assessment.question.amount(bound, '.3g')}"
        steps.append(Step(text, commands.report(bound)))
    return steps


def _needs_rows(assessment: Assessment) -> list[Step]:
    """Where the test set alone leaves the verdict open, how many rows would not."""
    width, bound = assessment.subject, assessment.question.max_gap
    if assessment.verdict.reason is not Reason.TOO_NOISY or width is None:
        return []
    resolution = assessment.judgement.resolution(width.evidence)
    if resolution < min(bound, abs(bound - width.gap.value)):
        return []
    if resolution < bound / 2:
        return [Step("The gap is close to the bound, so only more test rows or width can tell")]
    rows = (width.runs[0].config.test_examples or 0) * (2 * resolution / bound) ** 2
    return [Step(f"Score on more test rows: about {float(f'{rows:.1g}'):,.0f} would resolve it")]


def _after_a_study(assessment: Assessment) -> list[Step]:
    verdict, inquiry = assessment.verdict, assessment.comparison.inquiry
    assert inquiry
    if verdict.reason is Reason.NOT_LEARNED:
        return [Step("Check the label, the inputs and the model, and any rate or rounds you gave")]
    if verdict.reason is Reason.DIVERGED:
        return [Step("Lower the rate, set --clip_norm, or scale the inputs and targets")]
    if rows := _needs_rows(assessment):
        return rows
    more_seeds = [Step("Run the study with more --seeds")]
    if not inquiry.complete:  # more minutes add no seeds to those that the user fixed
        return more_seeds if verdict.reason is Reason.TOO_NOISY and not inquiry.adaptive else []
    if Caution.STILL_IMPROVING in assessment.cautions:
        return [Step("Train longer with more --rounds, as the scores were still improving")]
    if verdict.crossing:
        wider = math.ceil(verdict.crossing.value)
        return [Step(f"Check it by adding {wider} to --grid=width_factor=...")]
    if verdict.reason in (Reason.GAP_GROWS, Reason.GAP_REMAINS):
        return [
            Step("Try fewer local steps or another algorithm, with --local_steps or --algorithm")
        ]
    return more_seeds


def _after_a_sweep(assessment: Assessment, commands: Commands) -> list[Step]:
    verdict, arms = assessment.verdict, assessment.comparison.arms
    seeds = max([FIRST_SEEDS, *(len(arm.splits) for arm in arms)])
    if verdict.crossing:
        wider = [math.ceil(verdict.crossing.value)]
        return [Step("Run that width to check it", commands.sweep(seeds=seeds, more_widths=wider))]
    if verdict.reason is Reason.TOO_FEW_RUNS:
        text = f"Run {seeds} seeds of a non-IID split and of its control"
        command = commands.sweep(seeds=seeds)
        return [
            Step(text if command else f"{text}, as with --grid=partition=iid,dirichlet", command)
        ]
    if verdict.reason is Reason.TOO_NOISY:
        return _needs_rows(assessment) or [Step("Add seeds", commands.sweep(seeds=2 * seeds))]
    texts = {
        Reason.NOT_LEARNED: "Check the label and the model, then search the rate and train longer",
        Reason.DIVERGED: "Lower the rate, or let a study search it",
        Reason.GAP_GROWS: "A shared rate or a short run can cause that, and a study tunes both",
        Reason.GAP_REMAINS: "A study tunes the rate, and tries more width and other remedies",
    }
    assert verdict.reason
    return [Step(texts[verdict.reason], commands.study())]
