"""A verdict in plain words, and what to do next."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from analysis.results.assessment import Assessment, Width, mean_cost, mean_score
from analysis.results.commands import Commands
from analysis.results.question import Question
from analysis.results.stats import Interval
from analysis.results.verdicts import FIRST_SEEDS, Kind, Reason
from tff_wide.machine import format_bytes

_WHOSE = {
    "aggregate": "the gap",
    "local": "the local models' gap",
    "last_client": "the last client's gap",
}


class Step(NamedTuple):
    """Something to do, and the command that does it if there is one."""

    text: str
    command: str | None = None

    def __str__(self) -> str:
        return f"{self.text}: {self.command}" if self.command else f"{self.text}."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(words: Sequence[str]) -> str:
    """Such as "1, 4 and 16"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def factors(widths: Sequence[Width]) -> str:
    """Such as "width factors 1 and 4"."""
    noun = "width factor" if len(widths) == 1 else "width factors"
    return f"{noun} {listed([str(width.factor) for width in widths])}"


def gap_text(gap: Interval, question: Question) -> str:
    """Such as "0.8 points (0.1 to 1.5)", with more digits for a bound under one point."""
    form = gap_form(question)
    span = "" if math.isnan(gap.low) else f" ({100 * gap.low:{form}} to {100 * gap.high:{form}})"
    return (question.amount(gap.value, form) + span).replace("-", "−")


def gap_form(question: Question) -> str:
    return "z.1f" if question.max_gap >= 0.01 else "z.2f"


def goal(question: Question) -> str:
    return f"{_WHOSE[question.gap_of]} under {question.bound} of {question.metric.title}"


def verdict_sentence(assessment: Assessment) -> str:
    """The verdict in one sentence."""
    verdict, width, question = assessment.verdict, assessment.subject, assessment.question
    if width is None:
        return (
            f"Too few runs have finished to tell which width keeps {goal(question)}: a gap needs "
            "a non-IID run and its IID control at a finite width."
        )
    gap, at = gap_text(width.gap, question), factors([width])
    if verdict.kind is Kind.MEASURED:
        return (
            f"Width factor {width.factor} is the smallest tried that keeps {goal(question)} with "
            f"95% confidence: it is {gap} over {counted(len(width.runs), 'seed')}."
        )
    if crossing := verdict.crossing:
        return (
            f"No tried width keeps {goal(question)}, but a power law through them gets there at "
            f"width factor {math.ceil(crossing.value)} (95% interval {crossing.low:.3g} to "
            f"{crossing.high:.3g}), which is extrapolated, not measured."
        )
    no_width = f"No width is shown to keep {goal(question)}"
    if verdict.reason is Reason.DIVERGED:
        seeds = counted(width.evidence.diverged + len(width.runs), "seed")
        return f"{no_width}: at {at}, training diverged for {width.evidence.diverged} of {seeds}."
    if verdict.reason is Reason.NOT_LEARNED:
        metric = question.metric
        score = metric.text(mean_score(width.runs, metric.column()))
        return (
            f"{no_width}, because the model has not learned: at {at} its {metric.title} of {score} "
            f"does not clearly beat a constant guess ({metric.text(assessment.constant)})."
        )
    if verdict.reason is Reason.TOO_FEW_RUNS:
        return f"{no_width} yet: at {at} it is {gap} from one seed, which gives no interval."
    if verdict.reason is Reason.GAP_GROWS:
        return f"{no_width}: it grows with width, to {gap} at {at}."
    if verdict.reason is Reason.GAP_REMAINS:
        return f"No tried width keeps {goal(question)}: at {at}, {gap} remain."
    rows = width.runs[0].config.test_examples or 0
    finest = question.amount(assessment.judgement.resolution(width.evidence), gap_form(question))
    limit = f", and {counted(rows, 'test row')} resolve no gap finer than about {finest}"
    return (
        f"The data cannot tell whether any width keeps {goal(question)}: at {at} it is {gap} over "
        f"{len(width.runs)} seeds{limit if rows else ''}."
    )


def cost_sentence(width: Width) -> str:
    config = width.runs[0].config
    return (
        f"It has n = {config.width} and {config.parameters:,} parameters, and a run costs "
        f"{format_bytes(mean_cost(width.runs, 'bytes_communicated'))} of traffic, "
        f"{mean_cost(width.runs, 'train_flops'):.2g} FLOPs and "
        f"{mean_cost(width.runs, 'train_seconds'):.3g} s of training."
    )


def smallest_bound(assessment: Assessment) -> float | None:
    """The smallest bound that some width meets already, rounded up to two digits."""
    widths = assessment.finite
    bounds = [
        max(width.gap.high, *(wider.gap.value for wider in widths[i:]))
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
            steps.append(Step("Give the study more minutes, and it goes on from here", more))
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
        return [Step("Check the label, the inputs and the model, and let the rate be searched")]
    if verdict.reason is Reason.DIVERGED:
        return [Step("Lower the rate, set --clip_norm, or scale the inputs and targets")]
    if (rows := _needs_rows(assessment)) or not inquiry.complete:
        return rows
    if verdict.crossing:
        wider = math.ceil(verdict.crossing.value)
        return [Step(f"Check it by adding {wider} to --grid=width_factor=...")]
    if verdict.reason in (Reason.GAP_GROWS, Reason.GAP_REMAINS):
        return [
            Step("Try fewer local steps or another algorithm, with --local_steps or --algorithm")
        ]
    return [Step("Run the study with more --seeds")]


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
