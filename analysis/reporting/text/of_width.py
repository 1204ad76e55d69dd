"""The verdict on width in plain words: what it is, what width does, and what remains."""

import math
from pathlib import PurePath

from analysis.inference import gaps, test_noise
from analysis.inference.conclusions import Conclusions
from analysis.inference.gaps import Gap, mean_cost, mean_score
from analysis.inference.verdict import FARTHEST, Reason
from analysis.reporting.text import of_sweep, phrases
from analysis.results.question import Question
from tasks.wording import counted
from tff_wide.machine import format_bytes

_WHOSE = {
    "aggregate": "the gap",
    "local": "the local models' gap",
    "last_client": "the last client's gap",
}
_NAMES = {
    "mnist5k": "5,000 MNIST digits",
    "fnn": "fully connected network",
    "cnn": "convolutional network",
    "resnet": "residual network",
    "linear": "linear model",
}


def subject(found: Conclusions) -> str:
    """What the answer is about: the data, the model and the clients."""
    name, run = found.setting.name, next(iter(found.setting.runs), None)
    name = name.removesuffix("natural") + "split as in the data" * name.endswith("natural")
    if run is None:
        return name
    data, model = (PurePath(run.settings[flag]).name for flag in ("dataset", "model"))
    data = "data given in Python" if data.startswith("<") else _NAMES.get(data, data)
    model = f"your own model, {model.strip('<>')}" if model not in _NAMES else _NAMES[model]
    clients = counted(run.settings["clients"], "client") if run.settings["clients"] else ""
    return " · ".join(filter(None, (data, model, clients, name)))


def held_out(found: Conclusions) -> str:
    """What the test rows are, and so what a score means."""
    focus = found.verdict.focus
    if not (focus and (meaning := focus.runs[0].config.held_out)):
        return ""
    folds, rows = test_noise.count_folds(focus.runs), test_noise.count_rows(focus.runs)
    return f"{meaning} There are {rows:,}{f', in {folds} folds' * (folds > 1)}."


def goal(question: Question) -> str:
    return f"{_WHOSE[question.gap_of]} under {question.bound} of {question.metric.title}"


def verdict(found: Conclusions) -> str:
    """The verdict in one sentence."""
    verdict, gap, question = found.verdict, found.verdict.subject, found.question
    if verdict.reason is Reason.UNFINISHED:
        so_far = [
            f"{phrases.amount(gap.mean, question)} at {phrases.factors([gap.width_factor])}"
            for gap in verdict.finite
            if gap.seeds
        ]
        text = f"It cannot yet tell which width keeps {goal(question)}"
        if not so_far:
            return f"{text}, as no gap has been measured."
        rounds = verdict.focus.runs[0].settings["rounds"] if verdict.focus else 0
        return (
            f"{text}. So far, from one seed and {rounds} rounds, the gap is "
            f"{phrases.joined(so_far)}, which longer runs and more seeds may change."
        )
    if gap is None:
        return (
            f"Too few runs have finished to tell which width keeps {goal(question)}: a gap needs "
            "a non-IID run and its IID control at a finite width."
        )
    size, at = (
        phrases.interval(verdict.interval(gap), question),
        phrases.factors([gap.width_factor]),
    )
    if verdict.measured:
        return (
            f"{at.capitalize()} is the smallest tried that keeps {goal(question)} with 95% "
            f"confidence: it is {size} over {counted(gap.seeds, 'seed')}."
        )
    if crossing := verdict.crossing:
        farthest = FARTHEST * gap.width_factor
        high = f"{crossing.high:.3g}" if crossing.high <= farthest else f"over {farthest}"
        return (
            f"No tried width keeps {goal(question)}, but a power law through them gets there at "
            f"width factor {math.ceil(crossing.value)} (95% interval {crossing.low:.3g} to "
            f"{high}), which is extrapolated, not measured."
        )
    no_width = f"No width is shown to keep {goal(question)}"
    if verdict.reason is Reason.DIVERGED:
        seeds = counted(gap.diverged + gap.seeds, "seed")
        return f"{no_width}: at {at}, training diverged for {gap.diverged} of {seeds}."
    if verdict.reason is Reason.NOT_LEARNED:
        metric = question.metric
        own, guess = mean_score(gap.runs, metric.column()), found.constant
        own = found.base.score if found.base and gap is verdict.focus else own
        return (
            f"{no_width}, because the model has not learned: at {at} its {metric.title} of "
            f"{phrases.score(own, metric)} does not clearly beat a constant guess "
            f"({phrases.score(guess, metric)})."
        )
    if verdict.reason is Reason.TOO_FEW_RUNS:
        return f"{no_width} yet: at {at} it is {size} from one seed, which gives no interval."
    if verdict.reason is Reason.GAP_GROWS:
        return f"{no_width}: it grows with width, to {size} at {at}."
    if verdict.reason is Reason.GAP_REMAINS:
        return f"No tried width keeps {goal(question)}: at {at}, {size} remain."
    rows, finest = (
        test_noise.count_rows(gap.runs),
        phrases.amount(verdict.resolution(gap), question),
    )
    limit = f", and {counted(rows, 'test row')} resolve no gap finer than about {finest}"
    return (
        f"The data cannot tell whether any width keeps {goal(question)}: at {at} it is {size} over "
        f"{gap.seeds} seeds{limit if rows else ''}."
    )


def cost(gap: Gap) -> str:
    config = gap.runs[0].config
    return (
        f"It has n = {config.width} and {config.parameters:,} parameters, and a run costs "
        f"{format_bytes(mean_cost(gap.runs, 'bytes_communicated'))} of traffic and "
        f"{mean_cost(gap.runs, 'train_flops'):.2g} FLOPs."
    )


def effect(found: Conclusions) -> str:
    """What width does to the gap, from the narrowest to the widest."""
    sound, question = [gap for gap in found.verdict.finite if gap.sound], found.question
    if len(sound) < 2:
        return ""
    narrow, wide = sound[0], sound[-1]
    fall = gaps.rise(wide, narrow)
    if fall.low > 0:
        change = f"so width removes {phrases.interval(fall, question)}"
    else:
        change = "so width adds to it" if fall.high < 0 else "a change that is within the noise"
    return (
        f"From width factor {narrow.width_factor} to {wide.width_factor}, the gap goes from "
        f"{phrases.number(narrow.mean, question)} to {phrases.amount(wide.mean, question)}, "
        f"{change}."
    )


def passed_over(found: Conclusions) -> str:
    if not (widths := [gap.width_factor for gap in found.passed_over]):
        return ""
    every = ",".join(str(gap.width_factor) for gap in found.verdict.gaps)
    return (
        f"At {phrases.factors(widths)} there is one seed and no interval, as a narrower width "
        f"meets the bound. --grid=width_factor={every} gives each width an interval."
    )


def remains(found: Conclusions) -> list[str]:
    """The gap that is left at the width to use, and at infinite width."""
    verdict, focus, question = found.verdict, found.verdict.focus, found.question
    if focus is None or not verdict.settled:
        return []
    at = phrases.factors([focus.width_factor])
    if not (focus.learned or focus.control_learned):
        return [f"At {at} the model has not learned, so its gap means nothing."]
    gap = verdict.interval(focus)
    unclear = "" if gap.low > 0 or gap.high < 0 else ", which cannot be told from zero"
    limits = (own for own in verdict.gaps if math.isinf(own.width_factor) and own.seeds)
    return [f"At {at} the gap is {phrases.interval(gap, question)}{unclear}."] + [
        f"At infinite width ({own.runs[0].config.limit_kernel}) the gap is "
        f"{phrases.interval(verdict.interval(own), question)}. {of_sweep.LIMIT_NOTE}"
        for own in limits
    ]
