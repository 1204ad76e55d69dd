"""What to use and what it gains, which clients gain or lose, and what the answer is about."""

import math
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from analysis import ways
from analysis.inference import convergence, options, test_noise
from analysis.inference.conclusions import Conclusions
from analysis.inference.options import ClientGain, Option
from analysis.reporting.text.phrases import Units, factors, inside, joined, name, shared_name
from tasks.wording import counted

_PARTS = {"all": "all its weights", "head": "its last layer", "bias": "its last layer's bias"}
_MOST_NAMED = 5  # clients
_NAMES = {
    "mnist5k": "5,000 MNIST digits",
    "fnn": "fully connected network",
    "cnn": "convolutional network",
    "resnet": "residual network",
    "linear": "linear model",
}
_DIFFERENCES = {
    "labels": "Labels: for all clients to have the same mix, {:.0%} of the training rows would "
    "have to change their class (for a target, its decile).",
    "inputs": "Inputs: they give a row's client away {:.0%} of the time.",
    "rule": "Rule: knowing the client removes {:.0%} of a pooled linear model's squared error.",
}


def subject(answer: Conclusions) -> str:
    """What the answer is about: the data, the model and the clients."""
    name, run = answer.problem.name, next(iter(answer.problem.runs), None)
    if run is None:
        return name
    data, model = (PurePath(run.settings[flag]).name for flag in ("dataset", "model"))
    data = "data given in Python" if data.startswith("<") else _NAMES.get(data, data)
    model = _NAMES.get(model, f"your own model, {model.strip('<>')}")
    clients = counted(run.settings["clients"], "client") if run.settings["clients"] else ""
    name = name.removesuffix("natural") + "split as in the data" * name.endswith("natural")
    return " · ".join(filter(None, (data, model, clients, name)))


def held_out(answer: Conclusions) -> str:
    """What the test rows are, and so what a score means."""
    focus = answer.verdict.focus
    if not (focus and (meaning := focus.runs[0].config.held_out)):
        return ""
    folds, rows = test_noise.count_folds(focus.runs), test_noise.count_rows(focus.runs)
    return f"{meaning} There are {rows:,}{f', in {folds} folds' * (folds > 1)}."


def recommendation(answer: Conclusions) -> Iterator[str]:
    """What to use, what that gains, and why; or nothing while no options have been compared."""
    chosen, base, units = answer.recommended, answer.base, Units.of(answer.question)
    if not (chosen and base):
        return
    scores, title = options.scores(chosen.arm, units.metric), units.metric.title
    by_run = {run: scores[run.replicate] for run in chosen.arm.runs}
    if not convergence.beat_a_guess(by_run, units.metric, chosen.arm.way is ways.PERSONAL):
        yield "No model is shown to be worth using."
        yield (
            f"The choice would be {inside(name(chosen.arm))}, but its {title} of "
            f"{units.score(chosen.score)} does not clearly beat a constant guess "
            f"({units.score(answer.constant)})."
        )
        return
    yield f"{'Use' if answer.problem.complete else 'So far, use'} {_what(chosen)}."
    yield f"The test {title} is {units.score(chosen.score)}{_gain(chosen, base, units)}."
    gain, alone = answer.over_alone, answer.nearest(ways.ALONE)
    if gain and alone and math.isfinite(gain.low):
        text = (
            f"Over each client alone ({units.score(alone.score)}) it gains {units.interval(gain)}"
        )
        yield f"{text}." if gain.low > 0 else f"{text}, so federating is not shown to help."
    why = "it is the shared model with the least traffic that was not clearly worse than the best"
    if chosen.arm.way.method is not ways.Method.FEDERATED:
        why = "every shared model was clearly worse"
    elif options.best(answer.deficits) is chosen.arm:
        why = "it was the best"
    count = counted(len(answer.deficits), "option")
    yield f"Of the {count} that could be recommended, {why} on the validation rows."


def _what(chosen: Option) -> str:
    arm, settings = chosen.arm, chosen.arm.runs[0].settings
    if arm.way is ways.ALONE:
        return f"a model for each client, trained alone at {factors([arm.width_factor])}"
    if arm.way is not ways.PERSONAL:
        return f"one shared model: {inside(shared_name(arm))}"
    return (
        f"personal models: train {inside(shared_name(arm))}, and then let each client fine-tune "
        f"{_PARTS[settings['personalize']]} on its own rows for "
        f"{counted(settings['personalize_steps'], 'step')}"
    )


def _gain(chosen: Option, base: Option, units: Units) -> str:
    if chosen is base:
        return ""
    other, gain = (
        f"{inside(name(base.arm))} ({units.score(base.score)})",
        units.interval(chosen.gain),
    )
    if chosen.gain.low > 0:
        return f", a gain of {gain} over {other}"
    if chosen.gain.high < 0:
        return (
            f". That is clearly worse than {other}, by a gain of {gain}, which the validation rows "
            "did not show: use that one if the difference matters"
        )
    return f", which cannot be told from {other}: the difference is {gain}"


def references(answer: Conclusions) -> str:
    """What the data allows in one place, and what a guess scores."""
    units, chosen = Units.of(answer.question), answer.recommended or answer.base
    pooled = filter(None, map(answer.nearest, (ways.POOLED, ways.TREES)))
    scores = [
        f"{units.score(option.score)} for {inside(option.arm.way.title)}" for option in pooled
    ]
    if math.isfinite(answer.constant):
        scores.append(f"{units.score(answer.constant)} for a constant guess")
    if not (chosen and scores):
        return ""
    text = f"For comparison, it is {joined(scores)}."
    if (trees := answer.nearest(ways.TREES)) and trees.gain.low > max(chosen.gain.value, 0):
        text += (
            " The trees are clearly better. They need the data in one place, but they show that "
            "another kind of model can get more from these inputs."
        )
    return text


def client_tallies(answer: Conclusions) -> Iterator[str]:
    """Who does better than alone: under the user's own training, and under the recommendation."""
    for arm, clients in answer.clients.items():
        better, worse = (
            [c for c in clients if c.gain.low > 0],
            [c for c in clients if c.gain.high < 0],
        )
        every, rest = counted(len(clients), "client"), len(clients) - len(better) - len(worse)
        if rest == len(clients):
            yield (
                f"With {inside(name(arm))}, none of the {every} has enough test rows to say "
                "whether it does better than alone."
            )
        else:
            yield (
                f"Of {every}, {len(better) or 'none'}{named(better)} would clearly do better with "
                f"{inside(name(arm))} than alone, and {len(worse) or 'none'}{named(worse)} clearly "
                "worse." + f" For the other {rest}, the test rows cannot tell." * (rest > 0)
            )


def named(clients: Sequence[ClientGain]) -> str:
    """Such as " ('north' and 'coast')", or nothing for none or many."""
    are_few = 0 < len(clients) <= _MOST_NAMED
    return f" ({joined([repr(client.name) for client in clients])})" if are_few else ""


def differences(answer: Conclusions) -> Iterator[str]:
    """A sentence for each way in which a study's clients can differ, beside the control's value."""
    measured = answer.problem.stored.differences if answer.problem.stored else {}
    for kind, values in measured.items():
        yield f"{_DIFFERENCES[kind]} With the rows dealt at random it is {{:.0%}}.".format(*values)
