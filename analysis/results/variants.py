"""Tells runs apart by what decides their results: data, model and the settings that they use."""

import collections
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from analysis.results.load import Run, hashable
from analysis.settings import NAMES, effective

RATES = ("learning_rate", "eta0")
SPACINGS = ("eval_every", "final_eval_every")
KERNEL = ("kernel_width_factor", "kernel_rank")
SPLITS = ("partition", "alpha", "classes_per_client", "shuffle_clients")
# Infinite width has neither, and still stands beside finite runs that have them.
_NOT_AT_THE_LIMIT = ("clip_norm", "weight_decay")
_NOT_READ = {"weights": ("message_size", "anchors"), "top_k": ("anchors",), "outputs": ()}
_AXES = ("width_factor", "seed", "fold", *SPLITS)


class Key(NamedTuple):
    """What the replicates of one curve share.

    Attributes:
        variant: What else sets them apart in their folder, as in "algorithm=fedprox, prox_mu=0.1".
    """

    variant: str
    split: str
    width_factor: float


def split_title(settings: Mapping[str, object]) -> str:
    """The name of the split that some settings give."""
    name = str(settings["partition"] or "default")  # open in a cell that has not begun
    if name == "iid":
        return "IID"
    if name in ("dirichlet", "dirichlet_per_client"):
        name += f" α={settings['alpha']:g}"
    elif name == "shards":
        name += f" ({settings['classes_per_client']} for each client)"
    return f"{name}, shuffled" if settings["shuffle_clients"] else name


class Variants:
    """What differs among some runs."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._values = {run: _used(run) for run in runs if run.config.data_hash}
        self._split_unhashed_models()
        for flag in {"dataset", "model", *(flag for run in runs for flag in run.config.parts)}:
            self._spell(flag)
        arguments = sorted({name for values in self._values.values() for name in values} - {*NAMES})
        for values in self._values.values():
            values |= {name: str(values.get(name, "default")) for name in arguments}
        self._varying = [n for n in (*NAMES, *arguments) if n not in _AXES and self.varies(n)]

    def _split_unhashed_models(self) -> None:
        """A model with no `family_hash` goes by its name, unless that names two at one width."""
        runs = [run for run in self._values if run.config.model_hash and not run.config.family_hash]
        networks = {(self._values[r]["model"], r.width_factor, r.config.model_hash) for r in runs}
        if len(networks) > len({network[:2] for network in networks}):
            for run in runs:
                self._values[run]["model"] = run.config.model_hash

    def _spell(self, flag: str) -> None:
        """Replaces a flag's hashes by one spelling each, and the hash where two share one."""
        runs = [r for r in self._values if flag in ("dataset", "model", *r.config.parts)]
        hashes = {run: str(self._values[run][flag]) for run in runs}
        spellings = {hashes[run]: run.settings[flag] for run in reversed(runs)}
        # Without the folders that all have, as a figure's legend may be sent to others.
        paths = {key: text.split("/") for key, text in spellings.items()}
        levels = zip(*(path[:-1] for path in paths.values()), strict=False)
        shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
        spellings = {key: "/".join(path[shared:]) for key, path in paths.items()}
        # A model's hash covers its arguments, which are named by themselves.
        names = {
            r: (spellings[hashes[r]], flag == "model" and r.settings["model_args"]) for r in runs
        }
        versions = collections.Counter(name for name, _ in {(names[r], hashes[r]) for r in runs})
        for run, name in names.items():
            short = run.config.parts.get(flag, hashes[run])[:8]
            self._values[run][flag] = f"{name[0]} ({short})" if versions[name] > 1 else name[0]

    def varies(self, name: str) -> bool:
        runs = self._values
        if name in _NOT_AT_THE_LIMIT:
            runs = {run: values for run, values in runs.items() if math.isfinite(run.width_factor)}
        return len({values[name] for values in runs.values() if name in values}) > 1

    def key(self, run: Run, ignoring: Collection[str] = (), **changes: object) -> Key:
        """A run's key, without some settings in its variant, or with its split changed."""
        values = self._values.get(run, run.settings)
        names = [n for n in self._varying if n not in ignoring and values.get(n) is not None]
        split = split_title(run.settings | {"partition": values["partition"]} | changes)
        return Key(", ".join(f"{name}={values[name]}" for name in names), split, run.width_factor)


def _used(run: Run) -> dict[str, object]:
    idle = {*(() if math.isinf(run.width_factor) else KERNEL), *_NOT_READ[run.settings["message"]]}
    idle |= set() if run.settings["epsilon"] else {"delta", "privacy_unit", "privacy_clip"}
    return {k: hashable(value) for k, value in effective(run.config).items() if k not in idle}
