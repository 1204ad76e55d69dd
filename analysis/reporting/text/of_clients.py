"""Who gains and who loses by federating, and how the clients differ."""

import math
from collections.abc import Sequence

from analysis import ways
from analysis.inference.client_gains import ClientGain
from analysis.inference.conclusions import Conclusions
from analysis.reporting.text import phrases
from tasks.wording import counted

_MOST_NAMED = 5


def gains(found: Conclusions) -> list[str]:
    """Against training alone: under the user's own training, and under the recommendation."""
    compared = ((found.base, found.clients), (found.recommended, found.recommended_clients))
    return [
        _tally(phrases.inside(phrases.name(option.arm)), clients)
        for option, clients in compared
        if option and clients
    ]


def _tally(name: str, clients: Sequence[ClientGain]) -> str:
    better, worse = [c for c in clients if c.gain.low > 0], [c for c in clients if c.gain.high < 0]
    every, rest = counted(len(clients), "client"), len(clients) - len(better) - len(worse)
    if rest == len(clients):
        return (
            f"With {name}, none of the {every} has enough test rows to say whether it does better "
            "than alone."
        )
    return (
        f"Of {every}, {len(better) or 'none'}{named(better)} would clearly do better with {name} "
        f"than alone, and {len(worse) or 'none'}{named(worse)} clearly worse."
    ) + f" For the other {rest}, the test rows cannot tell." * (rest > 0)


def named(clients: Sequence[ClientGain]) -> str:
    """Such as " ('north' and 'coast')", or nothing for none or many."""
    few = 0 < len(clients) <= _MOST_NAMED
    return f" ({phrases.joined([repr(client.name) for client in clients])})" if few else ""


def standing(client: ClientGain) -> str:
    if math.isnan(client.gain.low):
        return "too few rows to tell"
    return "gains" if client.gain.low > 0 else "loses" if client.gain.high < 0 else "not clear"


def note(found: Conclusions) -> str:
    """How the clients were scored."""
    alone, metric = found.nearest(ways.ALONE), found.question.metric
    assert alone
    text = f"Each client's {metric.title} is on its own test rows"
    if metric.name == "r2":
        text += ", against the spread of all clients' targets"
    text += ". The intervals allow for the number of clients."
    if alone.arm.runs[0].settings["partition"] != "natural":
        text += (
            " Each seed draws new clients, and these are the first seed's. Test rows are dealt to "
            "them by their shares of the classes."
        )
    return text


def differences(found: Conclusions) -> list[str]:
    """A sentence for each way in which clients can differ, beside the control's value."""
    stored = found.setting.stored
    study = found.section.study
    label = "class" if study and study.task == "classification" else "decile of the target"
    sentences = {
        "labels": "Labels: for all clients to have the same mix, {:.0%} of the training rows would "
        f"have to change their {label}. With the rows dealt at random it is {{:.0%}}.",
        "inputs": "Inputs: they give a row's client away {:.0%} of the time. With the rows dealt "
        "at random it is {:.0%}.",
        "rule": "Rule: knowing the client removes {:.0%} of a pooled linear model's squared error. "
        "With the rows dealt at random it is {:.0%}.",
    }
    measured = stored.differences if stored else {}
    return [text.format(*measured[name]) for name, text in sentences.items() if name in measured]
