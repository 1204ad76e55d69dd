"""How wide is wide enough: the smallest width whose gap is under a bound."""

import dataclasses
import functools
import math
from pathlib import Path

from analysis.inference.alternatives import Alternatives
from analysis.inference.assessment import Assessment, Caution, Width
from analysis.inference.verdict import Kind, Reason
from analysis.reporting.text import phrases
from analysis.reporting.text.commands import Commands
from analysis.reporting.text.next_steps import Step, next_steps
from analysis.results import group, pairing, question
from analysis.results.group import Section
from analysis.results.pairing import Comparison
from analysis.results.question import Question
from tff_wide.fields import stored
from tff_wide.storage.files import Json


@dataclasses.dataclass(frozen=True)
class WidthResult:
    """What one width reached. A number that does not exist is None.

    Attributes:
        width_factor: k, or `math.inf`.
        rate: Its --learning_rate, or its --eta0 where it has that.
        seeds: How many have a gap.
        score, control_score: The mean test scores on the split and on its IID control.
        gap, gap_low, gap_high: The mean gap as a fraction, and the interval that judged it.
        diverged: How many seeds did.
        kernel: At infinite width, which kernel was used.
    """

    width_factor: float
    rate: float
    seeds: int
    score: float | None
    control_score: float | None
    gap: float | None
    gap_low: float | None
    gap_high: float | None
    diverged: int
    kernel: str | None


@dataclasses.dataclass(frozen=True)
class Advice:
    """The answer for one non-IID split and one choice of the other settings.

    Attributes:
        setting: The split and settings to which it applies.
        kind: measured, extrapolated or unsupported.
        width_factor: The width to use, or None if the data support none.
        interval: The 95% interval of an extrapolated width factor.
        text: The answer in a few sentences, with what to do next.
        reason: Why it is unsupported.
        cautions: What may weaken it.
        widths: Each width's result.
    """

    setting: str
    kind: Kind
    width_factor: int | None
    interval: tuple[float, float] | None
    text: str
    reason: Reason | None = None
    cautions: tuple[Caution, ...] = ()
    widths: tuple[WidthResult, ...] = ()

    def to_json(self) -> Json:
        content = dataclasses.asdict(self)
        for width in content["widths"]:
            width["width_factor"] = stored(width["width_factor"])
        return content


@dataclasses.dataclass(frozen=True, eq=False)
class Answer:
    """A setting's assessment, with what a report shows beside it."""

    section: Section
    assessment: Assessment

    @property
    def commands(self) -> Commands:
        return Commands(self.section, self.assessment.comparison, self.assessment.question)

    @functools.cached_property
    def alternatives(self) -> Alternatives:
        return Alternatives(self.section, self.assessment)

    @functools.cached_property
    def steps(self) -> list[Step]:
        return next_steps(self.assessment, self.commands)

    @functools.cached_property
    def advice(self) -> Advice:
        assessment = self.assessment
        verdict, sentences = assessment.verdict, [phrases.verdict_sentence(assessment)]
        factor, interval = None, None
        if verdict.kind is Kind.MEASURED and (width := assessment.subject):
            factor = int(width.factor)
            sentences.append(phrases.cost_sentence(width))
        elif crossing := verdict.crossing:
            factor, interval = math.ceil(crossing.value), (crossing.low, crossing.high)
        return Advice(
            assessment.comparison.setting,
            verdict.kind,
            factor,
            interval,
            "\n".join([" ".join(sentences), *map(str, self.steps)]),
            verdict.reason,
            tuple(assessment.cautions),
            tuple(map(_result, assessment.widths)),
        )


def _result(width: Width) -> WidthResult:
    score, control, gap, low, high = (
        number if math.isfinite(number) else None
        for number in (width.score, width.control_score, *width.gap)
    )
    seeds, diverged = len(width.evidence.gaps), width.evidence.diverged
    kernel = next((run.config.limit_kernel for run in width.runs), None)
    return WidthResult(
        width.factor, width.arm.rate, seeds, score, control, gap, low, high, diverged, kernel
    )


def recommend_width(
    output_dir: str | Path, max_gap: float, *, gap_of: str = "aggregate", metric: str | None = None
) -> list[Advice]:
    """Advice for each non-IID setting of a stored sweep or study. It writes nothing.

    Args:
        output_dir: A folder with runs of several widths, on a split and on its IID control.
        max_gap: The bound on the gap, as a fraction: 0.01 is one point.
        gap_of: Whose gap: aggregate, local (the clients' mean) or last_client.
        metric: The score. Default: a study's own, or else accuracy, or the loss for regression.
    """
    question.check(max_gap, gap_of)
    _, found = group.sections(output_dir, metric)
    return [answer.advice for section in found for answer in answers(section, max_gap, gap_of)]


def answers(section: Section, max_gap: float | None, gap_of: str) -> list[Answer]:
    """An answer for each of a section's non-IID settings.

    Without `max_gap`, a study is asked its own question, and a sweep none.
    """
    if max_gap is None:
        if section.study is None:
            return []
        max_gap = section.study.max_gap
        gap_of = section.study.gap_of if gap_of == question.AGGREGATE else gap_of
    asked = Question(max_gap, section.metric, gap_of)
    comparisons = pairing.comparisons(section) or [Comparison(section.name, [])]
    return [Answer(section, Assessment(comparison, asked)) for comparison in comparisons]
