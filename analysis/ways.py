"""The ways of training that a study compares. Each is one record in `WAYS`."""

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence

from tff_wide.methods import OPTION_NAMES


class Method(enum.StrEnum):
    """Who ends up with which model."""

    FEDERATED = "federated"
    PERSONALIZED = "personalized"
    ALONE = "alone"
    POOLED = "pooled"  # a reference that needs the data in one place


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Way:
    """How a way of training differs from the user's own."""

    id: str  # its name in study.json
    title: str = ""  # its name in a report, where that is not its algorithm's
    meaning: str  # for a reader who has not met it
    method: Method = Method.FEDERATED
    changes: Mapping[str, object] = dataclasses.field(default_factory=dict)  # of the settings
    # Settings to search beside the rate. Each begins at its first value.
    values: Mapping[str, Sequence[object]] = dataclasses.field(default_factory=dict)
    own_rates: str | None = None  # the one of `values` for which each value gets its own rate
    start: float = 1.0  # its search begins at this multiple of the rate of the user's training
    ruled_out_by: tuple[str, ...] = ()  # it is not tried if the user has given one of these flags
    stretches: bool = False  # it takes as many more rounds as it takes fewer local steps

    @property
    def solves(self) -> bool:
        return self.changes.get("solver") == "newton"


_NO_SERVER = {**dict.fromkeys((*OPTION_NAMES, "clients_per_round")), "aggregator": "mean"}

OWN = Way(
    id="own",
    meaning="Each round, clients take steps from the shared model, and the server averages them.",
)
POOLED = Way(
    id="pooled",
    meaning="The same network, trained on all clients' data in one place.",
    title="Pooled training",
    method=Method.POOLED,
    changes=_NO_SERVER | {"algorithm": "centralized"},
)
ALONE = Way(
    id="alone",
    meaning="Each client trains its own model, and shares nothing.",
    title="Each client alone",
    method=Method.ALONE,
    changes=_NO_SERVER | {"algorithm": "local"},
)
LINEAR = Way(
    id="linear",
    meaning="Logistic or linear regression, trained in the same federated rounds.",
    title="Linear model",
    changes={"model": "linear", "model_args": None},
)
TREES = Way(
    id="boosted_trees",
    meaning="scikit-learn's gradient-boosted trees, on all the data in one place, client and all.",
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
    changes={"algorithm": "scaffold"},
    ruled_out_by=("algorithm", "aggregator"),  # its controls would go round the aggregator
)
REMEDIES = (
    SCAFFOLD,
    Way(
        id="fedprox",
        meaning="FedAvg with a pull of strength μ that keeps each client near the shared model.",
        changes={"algorithm": "fedprox"},
        values={"prox_mu": (1.0, 0.1, 10.0)},
        ruled_out_by=("algorithm",),
    ),
    Way(
        id="server_momentum",
        meaning="FedAvg in which the server adds 0.9 of its last step to the next.",
        title="Server momentum",
        changes={"algorithm": "fedavgm"},
        start=0.1,
        ruled_out_by=("algorithm",),
    ),
    Way(
        id="one_step",
        meaning="One step between averages, for as many more rounds as keep the steps in all.",
        title="One local step",
        changes={"local_steps": 1},
        ruled_out_by=("local_steps", "local_epochs"),
        stretches=True,
    ),
)
MESSAGES = (  # for a wide shared model, at the narrowest one's traffic
    Way(
        id="outputs",
        meaning="A change of the weights travels as its effect on the outputs for some inputs.",
        title="Sending outputs",
        changes={"message": "outputs"},
        ruled_out_by=("message", "aggregator"),
    ),
    Way(
        id="top_k",
        meaning="Only the largest changes of the weights travel, and the rest wait for their turn.",
        title="Sending top-k",
        changes={"message": "top_k"},
        ruled_out_by=("message", "aggregator"),
    ),
)

_NEWTON = {**dict.fromkeys(OPTION_NAMES), "algorithm": "fedavg", "solver": "newton", "probes": ()}
_LINEAR, _KERNEL = {**_NEWTON, **LINEAR.changes}, _NEWTON | {"width_factor": math.inf}
_OWN_PART = "terms of each client's own, which are shrunken towards zero."
SOLVED = Way(
    id="solved",
    meaning="Ridge or logistic regression, solved exactly from the clients' sums.",
    title="Solved linear model",
    changes=_LINEAR,
    ruled_out_by=("solver",),
)
SOLVED_PERSONAL = Way(
    id="solved_personal",
    meaning=f"A mixed model: the solved linear model with {_OWN_PART}",
    title="Solved linear model with a part for each client",
    method=Method.PERSONALIZED,
    changes=_LINEAR | {"personalize": "all"},
    ruled_out_by=("solver",),
)
SOLVED_ALONE = Way(
    id="solved_alone",
    meaning="Each client solves for its own linear model and penalty, and shares nothing.",
    title="Solved linear model of each client alone",
    method=Method.ALONE,
    changes={**_LINEAR, **ALONE.changes},
    ruled_out_by=("solver",),
)
KERNEL = Way(
    id="kernel",
    meaning="The solved linear model with the features of an infinitely wide network added.",
    title="Solved infinite width",
    changes=_KERNEL,
    ruled_out_by=("solver",),
)
KERNEL_PERSONAL = Way(
    id="kernel_personal",
    meaning=f"Solved infinite width with {_OWN_PART}",
    title="Solved infinite width with a part for each client",
    method=Method.PERSONALIZED,
    changes=_KERNEL | {"personalize": "all"},
    ruled_out_by=("solver",),
)
SOLVED_LINEAR, KERNELS = (SOLVED, SOLVED_PERSONAL, SOLVED_ALONE), (KERNEL, KERNEL_PERSONAL)
_DESCENDING = OWN, *REMEDIES, *MESSAGES, LINEAR, PERSONAL, ALONE
WAYS = {way.id: way for way in (*_DESCENDING, *SOLVED_LINEAR, *KERNELS, POOLED, TREES)}
