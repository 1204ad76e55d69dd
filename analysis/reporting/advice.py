"""The conclusions on a problem as the user gets them: `Advice`, and answer.json."""

import dataclasses
import math
from pathlib import Path

from analysis import ways
from analysis.inference.conclusions import Caution, Conclusions, conclude
from analysis.inference.gaps import Gap
from analysis.inference.options import Option
from analysis.inference.verdict import Kind, Reason
from analysis.reporting.text import commands, of_the_model, phrases, sentences
from analysis.results import group, question
from analysis.results.study_file import FINAL
from tff_wide.fields import stored
from tff_wide.storage.files import Json


@dataclasses.dataclass(frozen=True)
class WidthResult:
    """What one width reached in the last 5% of rounds. A number that does not exist is None.

    Attributes:
        width_factor: k, or `math.inf`.
        rate: Its --learning_rate, or its --eta0 where it has that.
        seeds: How many have a gap.
        score, control_score: The mean test scores on the split and on its IID control. A width
            that has run on fewer folds than another has none, as its test rows differ.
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
        solver: descent or newton.
        width_factor: None for the trees, and `math.inf` for the solved limit.
        rate: Its learning rate; for personal models, that of their own steps.
        score: The final test score, with each row by the model that its client would use.
        gain, gain_low, gain_high: Over the user's own training at the answer's width, or else at
            the widest. The intervals allow for the number of options.
        bytes, flops: Of one run.
        clip: Its `--privacy_clip`, under a budget.
        run: The first replicate's folder, for `load_model`, under the study's or the sweep's.
    """

    name: str
    method: ways.Method
    width_factor: float | None
    rate: float | None
    score: float | None
    gain: float | None
    gain_low: float | None
    gain_high: float | None
    bytes: float | None
    flops: float | None
    run: str | None
    solver: str | None
    clip: float | None


@dataclasses.dataclass(frozen=True)
class Calibration:
    """How the delivered probabilities fared on held-out rows.

    Attributes:
        label: The rarer of two classes. With more it is None, for each row's likeliest.
        predicted, observed: Its mean probability, and the share of the rows that had it.
        slope: 1 is right. Under 1 the probabilities are too sure.
        corrected: Whether they differ from the model's own.
    """

    label: str | None
    predicted: float
    observed: float
    slope: float
    corrected: bool


@dataclasses.dataclass(frozen=True)
class PrivacyCost:
    """The `score` of the same choice with no budget, and its lead with a 95% interval."""

    score: float | None
    cost: float | None
    low: float | None
    high: float | None


@dataclasses.dataclass(frozen=True)
class Recommendation(OptionResult):
    """The option to use.

    Attributes:
        text: It and its reasons, in a few sentences.
        model: The folder of its fit on all rows, under the study's, if it has one.
        command: Makes that fit, or else its `run`. None if the data or model was a Python object.
        calibration: For classes.
        privacy_cost: Under a budget.
        use: What its model was fitted on, and a line for each command that takes it.
    """

    text: str
    model: str | None
    command: str | None
    calibration: Calibration | None
    privacy_cost: PrivacyCost | None
    use: str


@dataclasses.dataclass(frozen=True)
class NewClient:
    """The score to expect for a client that took no part, and the range that holds 95 in 100."""

    score: float
    low: float
    high: float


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
        new_client: What a study expects for a further client, or None with under 4 clients.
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
    new_client: NewClient | None = None

    def to_json(self) -> Json:
        content = dataclasses.asdict(self)
        chosen = [content["recommendation"]] if self.recommendation else []
        for one in (*content["widths"], *content["options"], *chosen):
            one["width_factor"] = stored(one["width_factor"])
        return content


def recommend_width(
    output_dir: str | Path, max_gap: float, *, gap_of: str | None = None, metric: str | None = None
) -> list[Advice]:
    """Advice for each non-IID problem of a stored sweep or study. It writes nothing.

    Args:
        output_dir: A folder with runs of several widths, on a split and on its IID control.
        max_gap: The bound on the gap, as a fraction: 0.01 is one point.
        gap_of: Whose gap: aggregate, local (the clients' mean) or last_client. Default: a study's
            own, or else the aggregate's.
        metric: The score. Default: a study's own, or else accuracy, AUC where a label is rare, or
            the loss for regression.
    """
    question.check(max_gap, gap_of)
    _, sections = group.sections(output_dir, metric, gap_of in (None, question.AGGREGATE))
    return [advise(answer) for section in sections for answer in conclude(section, max_gap, gap_of)]


def advise(answer: Conclusions) -> Advice:
    verdict, problem, study = answer.verdict, answer.problem, answer.section.study
    said = [sentences.unfinished(answer), sentences.verdict(answer)]
    factor, interval = None, None
    if gap := verdict.measured:
        factor = int(gap.width_factor)
        said.append(sentences.cost(gap))
    elif crossing := verdict.crossing:
        factor, interval = math.ceil(crossing.value), (crossing.low, crossing.high)
    run = next(iter(verdict.focus.runs if verdict.focus else problem.runs), None)
    return Advice(
        problem.name,
        verdict.kind,
        factor,
        interval,
        "\n".join([" ".join(said).strip(), *map(str, commands.next_steps(answer))]),
        verdict.reason,
        tuple(answer.cautions),
        tuple(_width(gap, answer) for gap in verdict.gaps),
        complete=problem.complete,
        metric=answer.question.metric.name,
        rounds=run.settings["rounds"] if run else None,
        folds=run.folds if run else study.folds if study else 1,
        options=tuple(_option(option, answer) for option in answer.options),
        recommendation=_recommendation(answer),
        new_client=NewClient(*answer.new_client) if answer.new_client else None,
    )


def _recommendation(answer: Conclusions) -> Recommendation | None:
    if not (chosen := answer.recommended):
        return None
    found, final, plain = answer.reliability, chosen.arm.final, answer.without_privacy
    return Recommendation(
        **vars(_option(chosen, answer)),
        text=" ".join(
            [*sentences.recommendation(answer), of_the_model.cost_of_privacy(answer)]
        ).strip(),
        model=f"{FINAL}/{final.path.name}" if final else None,
        command=commands.train(answer.delivered) if answer.delivered else None,
        privacy_cost=plain and PrivacyCost(*_or_none(plain.score, *plain.gain)),
        calibration=found and Calibration(found.label, *found.delivered[:3], found.corrected),
        use="\n".join([of_the_model.fit(answer), *map(str, commands.uses(answer))]),
    )


def _or_none(*numbers: float) -> list[float | None]:
    return [float(number) if math.isfinite(number) else None for number in numbers]


def _width(gap: Gap, answer: Conclusions) -> WidthResult:
    score, control, *interval = _or_none(
        gap.score, gap.control_score, *answer.verdict.interval(gap)
    )
    (mean, low, high), rate = interval, answer.arm_of(gap).rate or None
    kernel = gap.runs[0].config.limit_kernel if gap.runs else None
    return WidthResult(
        gap.width_factor, rate, gap.seeds, score, control, mean, low, high, gap.diverged, kernel
    )


def _option(option: Option, answer: Conclusions) -> OptionResult:
    arm, run, is_run = option.arm, option.arm.runs[0], option.arm.way is not ways.TREES
    costs = option.cost("bytes_communicated"), option.cost("train_flops")
    score, gain, low, high, traffic, flops = _or_none(option.score, *option.gain, *costs)
    personal_rate = run.settings["personalize_rate"] if arm.way is ways.PERSONAL else None
    return OptionResult(
        phrases.name(arm),
        arm.way.method,
        arm.width_factor if is_run else None,
        personal_rate or arm.rate or None,
        *(score, gain, low, high, traffic, flops),
        run=run.path.relative_to(answer.section.path).as_posix() if is_run else None,
        solver=run.settings["solver"] if is_run else None,
        clip=arm.clip,
    )
