"""The conclusions on a setting as the user gets them: `Advice`, and answer.json."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from analysis import ways
from analysis.inference.conclusions import Caution, Conclusions
from analysis.inference.gaps import Gap
from analysis.inference.options import Option
from analysis.inference.verdict import Kind, Reason
from analysis.reporting.text import commands, of_options, of_study, of_width, phrases
from analysis.reporting.text.next_steps import next_steps
from analysis.results import arms, group, question
from analysis.results.arms import Setting
from analysis.results.group import Section
from analysis.results.question import OWN_OR_AGGREGATE, Question
from analysis.ways import Method
from tff_wide.fields import stored
from tff_wide.storage.files import Json


@dataclasses.dataclass(frozen=True)
class WidthResult:
    """What one width reached in the last 5% of rounds. A number that does not exist is None.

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
    rate: float | None
    seeds: int
    score: float | None
    control_score: float | None
    gap: float | None
    gap_low: float | None
    gap_high: float | None
    diverged: int
    kernel: str | None


@dataclasses.dataclass(frozen=True)
class OptionResult:
    """A way of training that was tried. A number that does not exist is None.

    Attributes:
        method: federated, personalized, alone, or pooled for a reference.
        rate: Its learning rate; for personal models, that of their own steps.
        score: The final test score, with each row by the model that its client would use.
        gain, gain_low, gain_high: Over the user's own training at the answer's width, or else at
            the widest. The intervals allow for the number of options.
        bytes, flops: Of one run.
        run: The first replicate's folder, for `load_model`, under the study's or the sweep's.
    """

    name: str
    method: Method
    width_factor: float | None
    rate: float | None
    score: float | None
    gain: float | None
    gain_low: float | None
    gain_high: float | None
    bytes: float | None
    flops: float | None
    run: str | None


@dataclasses.dataclass(frozen=True)
class Recommendation(OptionResult):
    """The option to use, in a few sentences, with the command that trains its `run` again.

    There is no command where the data or the model was a Python object.
    """

    text: str
    command: str | None


@dataclasses.dataclass(frozen=True)
class Advice:
    """The answer for one non-IID split and one choice of the other settings.

    Attributes:
        setting: The split and settings to which it applies.
        kind: measured, extrapolated or unsupported.
        width_factor: The smallest width whose gap is under the bound, or None if none is shown.
        interval: The 95% interval of an extrapolated width factor.
        text: That verdict in a few sentences, with what to do next.
        reason: Why it is unsupported.
        cautions: What may weaken it.
        widths: Each width's result.
        complete: Whether nothing was left to run.
        metric, rounds, folds: What it rests on.
        options: Each way of training that was tried.
        recommendation: The one to use, or None while none have been compared.
    """

    setting: str
    kind: Kind
    width_factor: int | None
    interval: tuple[float, float] | None
    text: str
    reason: Reason | None = None
    cautions: tuple[Caution, ...] = ()
    widths: tuple[WidthResult, ...] = ()
    complete: bool = True
    metric: str | None = None
    rounds: int | None = None
    folds: int = 1
    options: tuple[OptionResult, ...] = ()
    recommendation: Recommendation | None = None

    def to_json(self) -> Json:
        content = dataclasses.asdict(self)
        for width in content["widths"]:
            width["width_factor"] = stored(width["width_factor"])
        return content


def recommend_width(
    output_dir: str | Path,
    max_gap: float,
    *,
    gap_of: str = OWN_OR_AGGREGATE,
    metric: str | None = None,
) -> list[Advice]:
    """Advice for each non-IID setting of a stored sweep or study. It writes nothing.

    Args:
        output_dir: A folder with runs of several widths, on a split and on its IID control.
        max_gap: The bound on the gap, as a fraction: 0.01 is one point.
        gap_of: Whose gap: aggregate, local (the clients' mean) or last_client. Default: a study's
            own, or else the aggregate's.
        metric: The score. Default: a study's own, or else accuracy, or the loss for regression.
    """
    question.check(max_gap, gap_of)
    _, sections = group.sections(output_dir, metric)
    return [advise(found) for own in sections for found in conclude(own, max_gap, gap_of)]


def conclude(section: Section, max_gap: float | None, gap_of: str) -> list[Conclusions]:
    """For each of a section's non-IID settings. Without `max_gap`, a sweep is asked nothing."""
    if study := section.study:
        max_gap = max_gap or study.max_gap
        applies = study.gap_of in question.measures_of(section.metric)
        gap_of = study.gap_of if gap_of is OWN_OR_AGGREGATE and applies else gap_of
    if max_gap is None:
        return []
    asked = Question(max_gap, section.metric, str(gap_of))
    ended = all(run.ended for run in section.runs)
    settings = arms.settings_of(section) or [Setting(section.name, [], complete=ended)]
    return [Conclusions(section, setting, asked) for setting in settings]


def advise(found: Conclusions) -> Advice:
    verdict, setting, study = found.verdict, found.setting, found.section.study
    sentences = [of_study.unfinished(setting.stored), of_width.verdict(found)]
    factor, interval, recommendation = None, None, None
    if gap := verdict.measured:
        factor = int(gap.width_factor)
        sentences.append(of_width.cost(gap))
    elif crossing := verdict.crossing:
        factor, interval = math.ceil(crossing.value), (crossing.low, crossing.high)
    if chosen := found.recommended:
        recommendation = Recommendation(
            **vars(_option(chosen, found.section)),
            text=" ".join(of_options.recommendation(found)),
            command=commands.train(chosen.arm.runs[0]),
        )
    run = next(iter(verdict.focus.runs if verdict.focus else setting.runs), None)
    return Advice(
        setting.name,
        verdict.kind,
        factor,
        interval,
        "\n".join([" ".join(filter(None, sentences)), *map(str, next_steps(found))]),
        verdict.reason,
        tuple(found.cautions),
        tuple(_width(gap, found) for gap in verdict.gaps),
        complete=setting.complete,
        metric=found.question.metric.name,
        rounds=run.settings["rounds"] if run else None,
        folds=(run.settings["folds"] or 1) if run else study.folds if study else 1,
        options=tuple(_option(option, found.section) for option in found.options),
        recommendation=recommendation,
    )


def _or_none(*numbers: float) -> Sequence[float | None]:
    return [float(number) if math.isfinite(number) else None for number in numbers]


def _width(gap: Gap, found: Conclusions) -> WidthResult:
    score, control, mean, low, high = _or_none(
        gap.score, gap.control_score, *found.verdict.interval(gap)
    )
    kernel, rate = next((run.config.limit_kernel for run in gap.runs), None), found.arm_of(gap).rate
    return WidthResult(
        gap.width_factor, rate, gap.seeds, score, control, mean, low, high, gap.diverged, kernel
    )


def _option(option: Option, section: Section) -> OptionResult:
    arm, is_run = option.arm, option.arm.way is not ways.TREES
    costs = option.cost("bytes_communicated"), option.cost("train_flops")
    score, gain, low, high, traffic, flops = _or_none(option.score, *option.gain, *costs)
    rate = arm.runs[0].settings["personalize_rate"] if arm.way is ways.PERSONAL else None
    return OptionResult(
        phrases.name(arm),
        arm.way.method,
        arm.width_factor if is_run else None,
        rate or arm.rate,
        *(score, gain, low, high, traffic, flops),
        run=arm.runs[0].path.relative_to(section.path).as_posix() if is_run else None,
    )
