"""Every setting of a run, in one frozen object, and which of them decide its result."""

import dataclasses
from collections.abc import Iterable, Mapping

from tasks.forms import place
from tasks.settings import READER_SETTINGS, TaskSettings
from tasks.source import DEFAULT_CLIENTS
from tff_wide import fields, machine, model_args
from tff_wide.errors import UserError
from tff_wide.fields import Stored, is_own, setting, stored
from tff_wide.settings import FAMILIES, PERSONAL, EffortSettings
from tff_wide.storage.config import RunConfig

_EFFORT = fields.names(EffortSettings)
_FREE_ON_RESUME = ("rounds", *_EFFORT, *PERSONAL)
_PROBES = ("ntk", "linearization")
# These vanish at infinite width, but still say of which finite runs that is the limit.
_KEPT_AT_THE_LIMIT = ("weight_decay", "prox_mu")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(TaskSettings):
    """The settings of one run. Each field is the flag of that name; see `tff-wide train --help`."""

    probes: tuple[str, ...] = setting(
        (), "Extra columns of metrics.csv, as a list.", choices=_PROBES, objects=True
    )
    probe_client: int | str = setting(
        0, "The id of the client that local probes look at. If none has the id 0, the first."
    )
    probe_examples: int | None = setting(
        None, "Probe a fixed random subset of this many training examples.", at_least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "probes", tuple(sorted(set(self.probes))))
        drawn = self.partition not in (None, "natural")
        if drawn and self.clients and self.probe_client not in range(self.clients):
            raise UserError(
                f"--probe_client={self.probe_client}, but the clients are 0 to {self.clients - 1}."
            )

    def replace(self, **changes: object) -> "Settings":
        """A copy with some settings changed. Each value may also be its command-line text."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def resolved(self) -> dict[str, Stored]:
        """The settings as config.json holds them, with the defaults that depend on others."""
        values = {name: stored(value) for name, value in vars(self).items()}
        values |= self.options | ({"personalize": None} if self.personalize == "none" else {})
        rate = None if self.eta0 or self.solves else self.rate(width=1)
        return values | {"learning_rate": rate, "init": self.initialization}

    def ignored(self) -> set[str]:
        """The settings whose value makes no other run of this one."""
        return set(self.unused()) - set(_KEPT_AT_THE_LIMIT)

    def idle(self) -> dict[str, str]:
        unprobed = () if self.probes else ("probe_client", "probe_examples")
        return super().idle() | dict.fromkeys(unprobed, "without --probes")

    def changes(self, config: RunConfig) -> dict[str, tuple[Stored, Stored]]:
        """The settings that would change the run of `config`, with their values here and there.

        Where the data and a user's code lie, and how the data is read, are not compared: the
        config's hashes stand for them.
        """
        theirs = _DEFAULTS | dict(config.settings)
        task = theirs["task"] if self.task == "auto" else self.task
        ours = self.at_the_rate_of(config).resolved() | {"task": task}
        usual = {"clients": config.default_clients or DEFAULT_CLIENTS, **config.defaults}
        ours |= {k: v for k, v in usual.items() if ours[k] is None and k != "learning_rate"}
        # Solved personal models are no addition to a run: they change its shared part.
        free = set(_FREE_ON_RESUME) - ({"personalize"} if self.solves else set())
        skipped = {*free, *READER_SETTINGS, *self.ignored()}
        if self.model not in FAMILIES and theirs["model"] not in FAMILIES:
            skipped.add("model")
        for flag in self.own_parts.keys() & config.parts.keys():
            if _built_in(ours[flag]) == _built_in(theirs[flag]):
                skipped.add(flag)
        if not machine.has_tff():  # a run of the native runtime goes on with graph
            skipped.add("runtime")
        if _test_seed(ours) == _test_seed(theirs):
            skipped.add("test_seed")
        if self.fold_count == (theirs["folds"] or 1):
            skipped.add("folds")
        return {
            name: (value, theirs[name])
            for name, value in ours.items()
            if name not in skipped and value != theirs[name]
        }

    def repeatable(self) -> "Settings":
        """With noise from the seed, as the runs of sweeps and studies have it."""
        return self.replace(noise_seed=self.seed) if self.has_secret else self

    def keeping_personal(self, config: RunConfig | None) -> "Settings":
        """With a stored run's personal models, unless these settings say otherwise."""
        if self.personalize or not (config and config.settings.get("personalize")):
            return self
        return self.replace(**{name: config.settings[name] for name in PERSONAL})

    def at_the_rate_of(self, config: RunConfig | None) -> "Settings":
        """With the rate to which a run lowered the default, unless these have their own."""
        lowered = config and not self.eta0 and config.defaults.get("learning_rate")
        return self.with_defaults({"learning_rate": lowered}) if lowered else self

    def beside(self, configs: Iterable[RunConfig | None]) -> "Settings":
        """With the defaults of an earlier version, if one of these runs began with those."""
        earlier = next((config for config in configs if config and not config.checked), None)
        return self.with_defaults(earlier.defaults) if earlier else self

    def as_in(self, config: RunConfig) -> "Settings":
        """The stored run's settings, with the data and the code that these settings point to."""
        ours = {*READER_SETTINGS, "model", *self.own_parts}
        return self.replace(
            **{k: config.settings.get(k, getattr(Settings, k)) for k in NAMES if k not in ours}
        )


NAMES = fields.names(Settings)
_DEFAULTS = Settings().resolved()


def effective(config: RunConfig) -> dict[str, Stored]:
    """The settings that decide a run's result. Runs that are the same have equal ones.

    `dataset` is the data's hash, and a user's `model` is its family's hash or, in a run that has
    none, its file and function. An own part is its source's hash, and each of the model's arguments
    has a key `model.NAME`. A setting that the run does not use has its default. Settings
    that only say how to read the data, or how to use the machine, are left out.
    """
    model = str(config.settings.get("model", Settings.model))
    try:
        run = Settings(model=model if model in FAMILIES else "user:model").as_in(config)
        values = run.replace(**{name: getattr(Settings, name) for name in run.ignored()}).resolved()
    except UserError:  # from a release that allowed more
        values = {name: config.settings.get(name, _DEFAULTS[name]) for name in NAMES}
    if values["folds"] in (None, 1):
        values["folds"] = None
    else:
        values["test_seed"] = _test_seed(values)
    if values["noise_seed"] == values["seed"]:
        values["noise_seed"] = None
    left_out = {*READER_SETTINGS, *_EFFORT, "model_args"}
    values = {name: value for name, value in values.items() if name not in left_out}
    values |= {flag: ",".join([*_built_in(values[flag]), h]) for flag, h in config.parts.items()}
    for name, value in model_args.parse(config.settings.get("model_args")).items():
        values[f"model.{name}"] = repr(value) if isinstance(value, list | tuple | dict) else value
    return values | {"dataset": config.data_hash, "model": config.family_hash or place_of(model)}


def place_of(reference: str) -> str:
    """The same text for all spellings of a data file's path, or of a function's module."""
    if reference.startswith("<") or reference in FAMILIES:  # an object in memory has no place
        return str(reference)
    return place(reference)


def describe(changes: Mapping[str, tuple[Stored, Stored]]) -> list[str]:
    """A phrase for each setting that has one value here and another there."""
    return [
        f"--{name} is {_shown(here)} here and {_shown(there)} there"
        for name, (here, there) in changes.items()
    ]


def _built_in(value: object) -> list[str]:
    """Those of a setting's values that are not the user's code."""
    items = value if isinstance(value, list) else [value]
    return [str(item) for item in items if not is_own(item)]


def _test_seed(values: Mapping[str, Stored]) -> Stored:
    usual = values["seed"] if values["folds"] in (None, 1) else 0
    return usual if values["test_seed"] is None else values["test_seed"]


def _shown(value: Stored) -> str:
    if value is None or value == []:
        return "not set"
    return ",".join(value) if isinstance(value, list) else str(value)
