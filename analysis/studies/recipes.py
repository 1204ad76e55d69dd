"""The ways of training that a study tries, and the cells that each of them makes."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping

from analysis.results.study_file import Role
from analysis.settings import Settings
from analysis.studies.request import Request
from analysis.sweeps import grid
from tff_wide.algorithms import ALGORITHMS, OPTION_NAMES
from tff_wide.errors import UserError

Cells = dict[str, Settings]
_OTHER_ALGORITHMS: dict[str, dict[str, object]] = {"scaffold": {}, "fedprox": {"prox_mu": 0.1}}


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """A way of training at one width, whose rate is still open.

    Attributes:
        changes: How it differs from the request's settings.
        stretch: It takes this many times the rounds.
    """

    request: Request
    role: Role
    title: str
    width_factor: float
    changes: Mapping[str, object] = dataclasses.field(default_factory=dict)
    stretch: int = 1

    @property
    def rate_flag(self) -> str:
        scaled = "eta0" in self.request.rates and "learning_rate" not in self.request.rates
        return "eta0" if scaled or math.isinf(self.width_factor) else "learning_rate"

    @property
    def allowed_rates(self) -> list[float] | None:
        """The user's rates, or None if the search is free."""
        return self.request.rates.get(self.rate_flag)

    def search_cells(self, rate: float, rounds: int, seeds: int, spacing: int) -> Cells:
        """Runs that score a rate. Their names hold no length, so that they can be extended."""
        named = {"rounds": rounds} if "rounds" in self.request.fixed else {}
        every = {"eval_every": spacing * self.stretch}
        return dict(
            self._cell(rate, rounds, every, named | {"seed": seed})
            for seed in self.request.search_seeds(seeds)
        )

    def trial_cells(self, rate: float, rounds: int, seed: int) -> Cells:
        """The runs of one seed: the non-IID split's, and for a width also its control."""
        length = rounds * self.stretch
        every = {"eval_every": max(length // 10, 1), "final_eval_every": max(length // 60, 1)}
        named: dict[str, object] = {"rounds": rounds, "seed": seed}
        sides = [named, named | {"shuffle_clients": True}] if self.role is Role.WIDTH else [named]
        return dict(self._cell(rate, rounds, every, side) for side in sides)

    def _cell(
        self, rate: float, rounds: int, spacing: Mapping[str, int], named: Mapping[str, object]
    ) -> tuple[str, Settings]:
        own = {"width_factor": self.width_factor, self.rate_flag: rate, **named}
        own |= {"rounds": rounds * self.stretch} if "rounds" in named else {}
        shown = {name: value for name, value in self.changes.items() if value is not None}
        name = ",".join(filter(None, (self.request.prefix, grid.name_of(shown | own))))
        values: dict[str, object] = {"learning_rate": None, "eta0": None, **self.changes, **own}
        values |= {key: value for key, value in spacing.items() if key not in self.request.fixed}
        values["rounds"] = rounds * self.stretch
        return grid.shortened(name), self.request.settings.replace(**values)


def width(request: Request, factor: float) -> Recipe:
    """The user's own training at a width."""
    return Recipe(request, Role.WIDTH, request.settings.method.title, factor)


def baselines(request: Request, factor: float, clients: int) -> list[Recipe]:
    """Pooled training, whose steps see as many examples as all clients' do, and each alone."""
    settings, found = request.settings, []
    cleared = dict.fromkeys((*OPTION_NAMES, "clients_per_round"))
    for name, method in ALGORITHMS.items():
        changes: dict[str, object] = {**cleared, "algorithm": name}
        if method.pools and not settings.local_epochs:
            changes["batch_size"] = settings.batch_size * (settings.clients_per_round or clients)
        if not method.federates:
            role = Role.POOLED if method.pools else Role.ALONE
            found.append(Recipe(request, role, method.title, factor, changes))
    return found


def remedies(request: Request, factor: float) -> list[Recipe]:
    """SCAFFOLD, FedProx and fewer local steps, as far as the user left those settings open."""
    settings, found = request.settings, []
    if "algorithm" not in request.fixed:
        for name, options in _OTHER_ALGORITHMS.items():
            changes, title = {"algorithm": name, **options}, ALGORITHMS[name].title
            with contextlib.suppress(UserError):  # it does not suit the user's optimizer
                settings.replace(**changes)
                found.append(Recipe(request, Role.REMEDY, title, factor, changes))
    if not request.fixed & {"local_steps", "local_epochs"}:
        same_length = request.fixed & {"rounds", "learning_rate_decay"}
        stretch = 1 if same_length else settings.local_steps
        title = "One local step" + ("" if same_length else f", {stretch} times the rounds")
        found.append(Recipe(request, Role.REMEDY, title, factor, {"local_steps": 1}, stretch))
    return found
