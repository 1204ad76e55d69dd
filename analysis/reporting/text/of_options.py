"""What to use and what it gains, beside the other ways of training."""

import math
from collections.abc import Sequence

from analysis import ways
from analysis.inference import constant_guess, options
from analysis.inference.conclusions import Conclusions
from analysis.inference.options import Option
from analysis.reporting.text import phrases
from analysis.ways import Method
from tasks.wording import counted
from tff_wide.algorithms import FEDAVG

_PARTS = {"all": "all its weights", "head": "its last layer", "bias": "its last layer's bias"}


def recommendation(found: Conclusions) -> list[str]:
    """What to use, what that gains, and why; or nothing while no options have been compared."""
    chosen, base, metric = found.recommended, found.base, found.question.metric
    if not (chosen and base):
        return []
    use = f"{'Use' if found.setting.complete else 'So far, use'} {_what(chosen)}."
    scores = options.scores(chosen.arm, metric)
    by_run = {run: scores[run.replicate] for run in chosen.arm.runs}
    if not constant_guess.beat_a_guess(by_run, metric, chosen.arm.way is ways.PERSONAL):
        return [
            "No model is shown to be worth using.",
            f"The choice would be {phrases.inside(phrases.name(chosen.arm))}, but its "
            f"{metric.title} of {phrases.score(chosen.score, metric)} does not clearly beat a "
            f"constant guess ({phrases.score(found.constant, metric)}).",
        ]
    return [use, _gain(found, chosen, base), *_against_alone(found), _why(found, chosen)]


def _against_alone(found: Conclusions) -> list[str]:
    """Whether federating is worth it at all."""
    gain, alone = found.over_alone, found.nearest(ways.ALONE)
    if not (gain and alone and math.isfinite(gain.low)):
        return []
    other = f"each client alone ({phrases.score(alone.score, found.question.metric)})"
    text = f"Over {other} it gains {phrases.interval(gain, found.question)}"
    return [f"{text}." if gain.low > 0 else f"{text}, so federating is not shown to help."]


def _what(chosen: Option) -> str:
    arm = chosen.arm
    if arm.way is ways.ALONE:
        return f"a model for each client, trained alone at {phrases.factors([arm.width_factor])}"
    shared = phrases.inside(phrases.shared_name(arm))
    if arm.way is not ways.PERSONAL:
        return f"one shared model: {shared}"
    settings = arm.runs[0].settings
    return (
        f"personal models: train {shared}, and then let each client fine-tune "
        f"{_PARTS[settings['personalize']]} on its own rows for "
        f"{counted(settings['personalize_steps'], 'step')}"
    )


def _gain(found: Conclusions, chosen: Option, base: Option) -> str:
    question, metric = found.question, found.question.metric
    text = f"The test {metric.title} is {phrases.score(chosen.score, metric)}"
    if chosen is base:
        return f"{text}."
    other = f"{phrases.inside(phrases.name(base.arm))} ({phrases.score(base.score, metric)})"
    gain = phrases.interval(chosen.gain, question)
    if chosen.gain.low > 0:
        return f"{text}, a gain of {gain} over {other}."
    if chosen.gain.high < 0:
        return (
            f"{text}. That is clearly worse than {other}, by a gain of {gain}, which the "
            "validation rows did not show: use that one if the difference matters."
        )
    return f"{text}, which cannot be told from {other}: the difference is {gain}."


def _why(found: Conclusions, chosen: Option) -> str:
    count = f"the {counted(len(found.deficits), 'option')} that could be recommended"
    if chosen.arm.way.method is not Method.FEDERATED:
        return f"Of {count}, every shared model was clearly worse on the validation rows."
    if options.best(found.deficits) is chosen.arm:
        return f"Of {count}, it was the best on the validation rows."
    return (
        f"Of {count}, it is the shared model with the least traffic that was not clearly worse "
        "than the best on the validation rows."
    )


def references(found: Conclusions) -> str:
    """What the data allows in one place, and what a guess scores."""
    metric, chosen = found.question.metric, found.recommended or found.base
    if chosen is None:
        return ""
    pooled = [option for way in (ways.POOLED, ways.TREES) if (option := found.nearest(way))]
    scores = [
        f"{phrases.score(o.score, metric)} for {phrases.inside(o.arm.way.title)}" for o in pooled
    ]
    if math.isfinite(found.constant):
        scores.append(f"{phrases.score(found.constant, metric)} for a constant guess")
    if not scores:
        return ""
    text = f"For comparison, it is {phrases.joined(scores)}."
    trees = found.nearest(ways.TREES)
    if trees and trees.gain.low > max(chosen.gain.value, 0):
        text += (
            " The trees are clearly better. They need the data in one place, but they show that "
            "another kind of model can get more from these inputs."
        )
    return text


def others(found: Conclusions) -> list[str]:
    """Which options clearly gain on the test rows, which do not, and which cannot say."""
    groups: dict[str, list[str]] = {}
    for option in found.options:
        if option is not found.base and option.arm.way.method is not Method.POOLED:
            groups.setdefault(_standing(option), []).append(
                phrases.inside(phrases.name(option.arm))
            )
    base = phrases.inside(phrases.name(found.base.arm)) if found.base else ""
    leads = {
        "better": f"Clearly better than {base}",
        "unclear": f"No clear difference from {base}",
        "worse": f"Clearly worse than {base}",
        "diverged": "Diverged for some seed",
        "one seed": "With one seed, and so no verdict",
    }
    return [f"{lead}: {'; '.join(groups[key])}." for key, lead in leads.items() if key in groups]


def terms(answers: Sequence[Conclusions]) -> dict[str, str]:
    """What each way of training that was tried is."""
    arms = (option.arm for found in answers for option in found.options)
    return {
        arm.way.title or arm.runs[0].method.title: arm.way.meaning
        for arm in arms
        if arm.way is not ways.OWN or arm.runs[0].method is FEDAVG
    }


def _standing(option: Option) -> str:
    if option.arm.diverged:
        return "diverged"
    if math.isnan(option.gain.low):
        return "one seed"
    return "better" if option.gain.low > 0 else "worse" if option.gain.high < 0 else "unclear"
