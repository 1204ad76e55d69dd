"""A verdict in plain words."""

import math
from collections.abc import Sequence

from analysis.inference.assessment import Assessment, Width, mean_cost, mean_score
from analysis.inference.intervals import Interval
from analysis.inference.verdict import FARTHEST, Kind, Reason
from analysis.results.question import Question
from tasks.wording import counted
from tff_wide.machine import format_bytes

_WHOSE = {
    "aggregate": "the gap",
    "local": "the local models' gap",
    "last_client": "the last client's gap",
}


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
        farthest = FARTHEST * width.factor
        high = f"{crossing.high:.3g}" if crossing.high <= farthest else f"over {farthest}"
        return (
            f"No tried width keeps {goal(question)}, but a power law through them gets there at "
            f"width factor {math.ceil(crossing.value)} (95% interval {crossing.low:.3g} to "
            f"{high}), which is extrapolated, not measured."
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
