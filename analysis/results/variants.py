"""Tells runs apart by what decides their results: data, model and the settings that they use."""

import math
from collections.abc import Collection, Mapping, Sequence

from analysis.results.load import Run, hashable
from analysis.settings import NAMES, effective, place_of

RATES = ("learning_rate", "eta0")
SPACINGS = ("eval_every", "final_eval_every")
KERNEL = ("kernel_width_factor", "kernel_rank")
PERSONAL = ("personalize", "personalize_steps", "personalize_rate")
SPLITS = ("partition", "alpha", "classes_per_client", "shuffle_clients")
# Infinite width has neither, and still stands beside finite runs that have them.
_NOT_AT_THE_LIMIT = ("clip_norm", "weight_decay")
_NOT_READ = {"weights": ("message_size", "anchors"), "top_k": ("anchors",), "outputs": ()}
_AXES = ("width_factor", "seed", "fold", *SPLITS)


def split_name(run: Run) -> str:
    return split_title(run.settings)


def split_title(settings: Mapping[str, object]) -> str:
    """The name of the split that some settings give."""
    name = str(settings["partition"])
    if name == "iid":
        return "IID"
    if name.startswith("dirichlet"):
        name += f" α={settings['alpha']:g}"
    elif name == "shards":
        name += f" ({settings['classes_per_client']} for each client)"
    return f"{name}, shuffled" if settings["shuffle_clients"] else name


class Variants:
    """What differs among some runs, besides their widths, splits and replicates."""

    def __init__(self, runs: Sequence[Run]) -> None:
        begun = [run for run in runs if run.config.data_hash]
        data = _labels({run: run.config.data_hash for run in begun}, "dataset")
        models = _labels(_model_identities(begun), "model")
        self._values = {
            run: _used(run) | {"dataset": data[run], "model": models[run]} for run in begun
        }
        self._varying = [name for name in NAMES if name not in _AXES and self._varies(name)]

    def _varies(self, name: str) -> bool:
        runs = self._values
        if name in _NOT_AT_THE_LIMIT:
            runs = {run: values for run, values in runs.items() if math.isfinite(run.width_factor)}
        return len({values[name] for values in runs.values() if name in values}) > 1

    def name(self, run: Run, ignoring: Collection[str] = ()) -> str:
        """The run's values of what differs, as in "algorithm=fedprox, prox_mu=0.01"."""
        values = self._values.get(run, run.settings)
        names = [name for name in self._varying if name not in ignoring]
        return ", ".join(f"{name}={values[name]}" for name in names if values.get(name) is not None)

    def identity(self, run: Run) -> object:
        """Equal for two folders that hold the same run."""
        if run not in self._values:
            return run.name
        return self.name(run), split_name(run), run.width_factor, run.replicate


def _used(run: Run) -> dict[str, object]:
    idle = {*(() if math.isinf(run.width_factor) else KERNEL), *_NOT_READ[run.settings["message"]]}
    return {k: hashable(value) for k, value in effective(run.config).items() if k not in idle}


def _model_identities(runs: Sequence[Run]) -> dict[Run, str]:
    """Text that is equal for runs of one model, whatever their widths.

    A run of format 1 has no `family_hash`. It joins the family of a run with the same network, or
    else the only family of its name, unless its network differs from another's of that width.
    """
    known = [run for run in runs if run.config.family_hash]
    places = {run: place_of(run.settings["model"]) for run in runs}
    by_network = {run.config.model_hash: run.config.family_hash for run in known}

    def family(run: Run) -> str:
        if found := run.config.family_hash or by_network.get(run.config.model_hash):
            return found
        namesakes = {other.config.family_hash for other in known if places[other] == places[run]}
        return str(namesakes.pop()) if len(namesakes) == 1 else places[run]

    families = {run: family(run) for run in runs}
    networks: dict[tuple[str, float], set[str | None]] = {}
    for run in runs:
        networks.setdefault((families[run], run.width_factor), set()).add(run.config.model_hash)
    mixed = {name for (name, _), hashes in networks.items() if len(hashes) > 1}
    return {
        run: str(run.config.model_hash) if name in mixed and not run.config.family_hash else name
        for run, name in families.items()
    }


def _labels(identities: dict[Run, str], setting: str) -> dict[Run, str]:
    """One spelling of a setting for each identity, with its hash where two are spelt alike."""
    spellings: dict[str, str] = {}
    for run, identity in identities.items():
        spellings.setdefault(identity, run.settings[setting])
    taken = list(spellings.values())
    labels = {
        identity: f"{text} ({identity[:8]})" if taken.count(text) > 1 else text
        for identity, text in spellings.items()
    }
    return {run: labels[identity] for run, identity in identities.items()}
