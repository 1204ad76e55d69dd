"""What width does, in plain words: an answer's verdict, and a sweep's findings."""

import math
from collections.abc import Iterator, Sequence

from analysis.inference import gaps, test_noise
from analysis.inference.conclusions import Conclusions
from analysis.inference.gaps import Gap
from analysis.inference.verdict import FARTHEST, Reason
from analysis.reporting.text.phrases import Units, factors, joined
from analysis.results import arms
from analysis.results.group import Section, grouped
from tasks.wording import counted
from tff_wide.machine import format_bytes

SIZE_NOTE = (
    "The control has clients of equal size, so any difference in size is part of the gap. "
    "--grid=shuffle_clients=false,true gives a control that keeps the sizes."
)
_WHOSE = {"local": "the local models' gap", "last_client": "the last client's gap"}


def verdict(answer: Conclusions) -> str:
    """The verdict in one sentence."""
    verdict, gap, question = answer.verdict, answer.verdict.subject, answer.question
    units, metric = Units.of(question), question.metric
    goal = f"{_WHOSE.get(question.gap_of, 'the gap')} under {question.bound} of {metric.title}"
    if verdict.reason is Reason.UNFINISHED:
        if not verdict.focus:
            return f"It cannot yet tell which width keeps {goal}, as no gap has been measured."
        ran = (gap for gap in verdict.finite if gap.seeds)
        so_far = joined([f"{units.amount(g.mean)} at {factors([g.width_factor])}" for g in ran])
        return (
            f"It cannot yet tell which width keeps {goal}. So far, from one seed and "
            f"{verdict.focus.runs[0].config.rounds} rounds, the gap is {so_far}, which longer runs "
            "and more seeds may change."
        )
    if gap is None:
        return (
            f"Too few runs have finished to tell which width keeps {goal}: a gap needs a non-IID "
            "run and its IID control at a finite width."
        )
    size, at = units.interval(verdict.interval(gap)), factors([gap.width_factor])
    if verdict.measured:
        return (
            f"{at.capitalize()} is the smallest tried that keeps {goal} with 95% confidence: it is "
            f"{size} over {counted(gap.seeds, 'seed')}."
        )
    if crossing := verdict.crossing:
        farthest = FARTHEST * gap.width_factor
        high = f"{crossing.high:.3g}" if crossing.high <= farthest else f"over {farthest}"
        return (
            f"No tried width keeps {goal}, but a power law through them gets there at width factor "
            f"{math.ceil(crossing.value)} (95% interval {crossing.low:.3g} to {high}), which is "
            "extrapolated, not measured."
        )
    score = gaps.mean_score(gap.runs, metric.column())
    score = answer.base.score if answer.base and gap is verdict.focus else score
    rows, finest = test_noise.count_rows(gap.runs), units.amount(verdict.resolution(gap))
    limit = f", and {counted(rows, 'test row')} resolve no gap finer than about {finest}"
    no_width = f"No width is shown to keep {goal}"
    assert verdict.reason
    return {
        Reason.DIVERGED: f"{no_width}: at {at}, training diverged for {gap.diverged} of "
        f"{counted(gap.diverged + gap.seeds, 'seed')}.",
        Reason.NOT_LEARNED: f"{no_width}, because the model has not learned: at {at} its "
        f"{metric.title} of {units.score(score)} does not clearly beat a constant guess "
        f"({units.score(answer.constant)}).",
        Reason.TOO_FEW_RUNS: f"{no_width} yet: at {at} it is {size} from one seed, which gives no "
        "interval.",
        Reason.GAP_GROWS: f"{no_width}: it grows with width, to {size} at {at}.",
        Reason.GAP_REMAINS: f"No tried width keeps {goal}: at {at}, {size} remain.",
        Reason.TOO_NOISY: f"The data cannot tell whether any width keeps {goal}: at {at} it is "
        f"{size} over {gap.seeds} seeds{limit if rows else ''}.",
    }[verdict.reason]


def cost(gap: Gap) -> str:
    config = gap.runs[0].config
    return (
        f"It has n = {config.width} and {config.parameters:,} parameters, and a run costs "
        f"{format_bytes(gaps.mean_cost(gap.runs, 'bytes_communicated'))} of traffic and "
        f"{gaps.mean_cost(gap.runs, 'train_flops'):.2g} FLOPs."
    )


def effect(answer: Conclusions) -> list[str]:
    """What width does to an answer's gap, and why some widths have no interval."""
    kept = [gap for gap in answer.verdict.gaps if gap.sound or math.isinf(gap.width_factor)]
    said = list(_effect(kept, Units.of(answer.question))) if answer.verdict.settled else []
    if answer.passed_over:
        every = ",".join(str(gap.width_factor) for gap in answer.verdict.gaps)
        said.append(
            f"At {factors(gap.width_factor for gap in answer.passed_over)} there is one seed and "
            f"no interval, as a narrower width meets the bound. --grid=width_factor={every} gives "
            "each width an interval."
        )
    return said


def _effect(widths: Sequence[Gap], units: Units) -> Iterator[str]:
    """The gap from the narrowest width to the widest, and at infinite width."""
    finite = [gap for gap in widths if gap.seeds and math.isfinite(gap.width_factor)]
    if len(finite) > 1:
        narrow, wide = finite[0], finite[-1]
        fall, change = gaps.rise(wide, narrow), "a change that is within the noise"
        if math.isnan(fall.low):
            change = "but one seed gives no interval"
        elif fall.low > 0:
            change = f"so width removes {units.interval(fall)}"
        elif fall.high < 0:
            change = "so width adds to it"
        yield (
            f"From width factor {narrow.width_factor} to {wide.width_factor}, the gap goes from "
            f"{units.number(narrow.mean)} to {units.amount(wide.mean)}, {change}."
        )
    elif finite:
        yield f"At {factors([finite[0].width_factor])} the gap is {units.amount(finite[0].mean)}."
    for gap in (gap for gap in widths if gap.seeds and gap not in finite):
        yield (
            f"At infinite width ({gap.runs[0].config.limit_kernel}) the gap is "
            f"{units.amount(gap.mean)}. That much stays with no width error at all, from local "
            "steps and client sampling, at this rate and length and without clipping. It is a "
            "reference, not a floor: a finite network learns features, and can beat it."
        )


def findings(section: Section, answered: bool) -> Iterator[str]:
    """What a sweep shows beside its tables. An answer gives the gaps in its own words."""
    units, column = Units(section.metric), section.metric.column()
    paired = {key: arm for key, arm in arms.arms_of(section).items() if arm.pairs}
    for names in () if answered else dict.fromkeys(key[:2] for key in paired):
        widths = [Gap.of(arm, units.metric, column) for k, arm in paired.items() if k[:2] == names]
        yield from (f"{_about(*names)}: {sentence}" for sentence in _effect(widths, units))
    if not all(c.settings["shuffle_clients"] for arm in paired.values() for c, _ in arm.pairs):
        yield SIZE_NOTE
    for key, runs in () if paired else grouped(section.finished, section.key).items():
        about = _about(key.variant, key.split, factors([key.width_factor]))
        score = units.score(gaps.mean_score(runs, column))
        yield f"{about}: The final test {units.metric.title} is {score}."
    if left := len(section.runs) - len(section.finished):
        yield f"{left} of {len(section.runs)} runs did not finish and are in no average."


def _about(variant: str, split: str, width: str = "") -> str:
    """Such as "With the dirichlet α=0.1 split and algorithm=fedprox"."""
    return "With " + joined(list(filter(None, (f"the {split} split", variant, width))))
