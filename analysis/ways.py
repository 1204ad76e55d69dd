"""The ways of training that a study compares. Each is one record in `WAYS`."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence

from analysis.settings import Settings
from tff_wide.algorithms import OPTION_NAMES


class Method(enum.StrEnum):
    """Who ends up with which model."""

    FEDERATED = "federated"
    PERSONALIZED = "personalized"
    ALONE = "alone"
    POOLED = "pooled"  # a reference that needs the data in one place


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Way:
    """How a way of training differs from the user's own.

    Attributes:
        id: Its name in study.json.
        title: Its name in a report, where that is not its algorithm's.
        meaning: What it is, for a reader who has not met it.
        changes: (the user's settings, the number of clients) → the settings that it sets.
        values: Settings to search beside the rate. Each begins at its first value.
        own_rates: The one of `values` for each of whose values the rate is searched anew.
        start: Its search begins at this multiple of the user's training's rate.
        ruled_out_by: It is not tried if the user has given one of these flags.
        stretches: It takes as many more rounds as it takes fewer local steps.
    """

    id: str
    title: str = ""
    meaning: str
    method: Method = Method.FEDERATED
    changes: Callable[[Settings, int], Mapping[str, object]] = lambda settings, clients: {}
    values: Mapping[str, Sequence[object]] = dataclasses.field(default_factory=dict)
    own_rates: str | None = None
    start: float = 1.0
    ruled_out_by: tuple[str, ...] = ()
    stretches: bool = False


def _baseline(algorithm: str) -> dict[str, object]:
    return {**dict.fromkeys((*OPTION_NAMES, "clients_per_round")), "algorithm": algorithm}


def _pooled(settings: Settings, clients: int) -> dict[str, object]:
    """A step sees as many examples as all clients' steps do together."""
    batch = settings.batch_size * (settings.clients_per_round or clients)
    return _baseline("centralized") | ({} if settings.local_epochs else {"batch_size": batch})


OWN = Way(
    id="own",
    meaning="Each round, clients take steps from the shared model, and the server averages them.",
)
POOLED = Way(
    id="pooled",
    meaning="The same network, trained on all clients' data in one place.",
    title="Pooled training",
    method=Method.POOLED,
    changes=_pooled,
)
ALONE = Way(
    id="alone",
    meaning="Each client trains its own model, and shares nothing.",
    title="Each client alone",
    method=Method.ALONE,
    changes=lambda *_: _baseline("local"),
)
LINEAR = Way(
    id="linear",
    meaning="Logistic or linear regression, trained in the same federated rounds.",
    title="Linear model",
    changes=lambda *_: {"model": "linear"},
)
TREES = Way(
    id="boosted_trees",
    meaning="scikit-learn's gradient-boosted trees, on all clients' data in one place.",
    title="Pooled boosted trees",
    method=Method.POOLED,
)
PERSONAL = Way(  # goes on from the best shared model
    id="personal",
    meaning="Each client goes on from the final shared model for a few steps on its own rows.",
    title="Personal models",
    method=Method.PERSONALIZED,
    values={"personalize": ("bias", "head", "all"), "personalize_steps": (10, 3, 30, 100)},
    own_rates="personalize",
)
SCAFFOLD = Way(
    id="scaffold",
    meaning="FedAvg with a correction for each client's drift, at twice the traffic.",
    changes=lambda *_: {"algorithm": "scaffold"},
    ruled_out_by=("algorithm",),
)
REMEDIES = (
    SCAFFOLD,
    Way(
        id="fedprox",
        meaning="FedAvg with a pull of strength μ that keeps each client near the shared model.",
        changes=lambda *_: {"algorithm": "fedprox"},
        values={"prox_mu": (1.0, 0.1, 10.0)},
        ruled_out_by=("algorithm",),
    ),
    Way(
        id="server_momentum",
        meaning="FedAvg in which the server adds 0.9 of its last step to the next.",
        title="Server momentum",
        changes=lambda *_: {"algorithm": "fedavgm"},
        start=0.1,
        ruled_out_by=("algorithm",),
    ),
    Way(
        id="one_step",
        meaning="One step between averages, for as many more rounds as keep the steps in all.",
        title="One local step",
        changes=lambda *_: {"local_steps": 1},
        ruled_out_by=("local_steps", "local_epochs"),
        stretches=True,
    ),
)
MESSAGES = (  # for a wide shared model, at the narrowest one's traffic
    Way(
        id="outputs",
        meaning="A change of the weights travels as its effect on the outputs for some inputs.",
        title="Sending outputs",
        changes=lambda *_: {"message": "outputs"},
        ruled_out_by=("message",),
    ),
    Way(
        id="top_k",
        meaning="Only the largest changes of the weights travel, and the rest wait for their turn.",
        title="Sending top-k",
        changes=lambda *_: {"message": "top_k"},
        ruled_out_by=("message",),
    ),
)
WAYS = {way.id: way for way in (OWN, *REMEDIES, *MESSAGES, LINEAR, PERSONAL, ALONE, POOLED, TREES)}
