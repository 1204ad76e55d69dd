"""Every setting of a run, in one frozen object."""

import dataclasses
from typing import Any

from tasks.settings import TaskSettings
from tasks.source import DEFAULT_CLIENTS
from tff_wide.errors import UserError
from tff_wide.fields import Stored, setting, stored
from tff_wide.storage.config import RunConfig

# These may differ when a run is started again. A different `threads` gives a warning.
_FREE_ON_RESUME = ("rounds", "checkpoint_every", "data_dir", "threads")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(TaskSettings):
    """The settings of one run. Each field is the flag of that name; see `tff-wide train --help`."""

    probes: tuple[str, ...] = setting(
        (), "Extra columns: ntk, linearization or both.", choices=("ntk", "linearization")
    )
    probe_client: int = setting(0, "The client that local probes look at.", at_least=0)
    probe_examples: int | None = setting(
        None, "Probe a fixed random subset of this many training examples.", at_least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "probes", tuple(sorted(set(self.probes))))
        if self.clients and self.probe_client >= self.clients:
            raise UserError(
                f"--probe_client={self.probe_client}, but the clients are 0 to {self.clients - 1}."
            )

    def replace(self, **changes: Any) -> "Settings":
        """A copy with some settings changed."""
        return dataclasses.replace(self, **changes)

    def resolved(self) -> dict[str, Stored]:
        """The settings as config.json holds them, with the defaults that depend on others."""
        values = {name: stored(value) for name, value in vars(self).items()}
        values |= self.options
        rate = None if self.eta0 else self.rate(width=1)
        return values | {"learning_rate": rate, "init": self.initialization}

    def differences(self, config: RunConfig) -> list[str]:
        """How these settings would change the run that `config` describes."""
        task = config.settings.get("task") if self.task == "auto" else self.task
        decided = {
            "task": task,
            "loss": self.loss or ("mse" if task == "regression" else "cross_entropy"),
            "clients": self.clients or config.default_clients or DEFAULT_CLIENTS,
        }
        defaults = Settings().resolved()
        return [
            f"--{name} is {_shown(value)} here and {_shown(there)} there"
            for name, value in (self.resolved() | decided).items()
            if name not in _FREE_ON_RESUME
            and value != (there := config.settings.get(name, defaults[name]))
        ]


NAMES = tuple(field.name for field in dataclasses.fields(Settings))


def _shown(value: Stored) -> str:
    if value is None or value == []:
        return "not set"
    return ",".join(value) if isinstance(value, list) else str(value)
