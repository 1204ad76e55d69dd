"""Reads what earlier versions stored as today's format. No other file knows an old format."""

import contextlib
import re
import shlex
from pathlib import Path

import numpy as np

from tff_wide.errors import DamagedError
from tff_wide.storage.csv_files import read_rows
from tff_wide.storage.files import Json, read_arrays

# The flag that a warning advised, bare or quoted for a shell.
_FLAG = "--(?:ignore_columns|missing_values|group_column|standardize_targets)"
_ADVISED = re.compile(rf"(?:'{_FLAG}[^']*'(?:\"'\"'[^']*')*|{_FLAG}\S*?)(?=[.,;]?(?:\s|$))")
_FORMAT_2_WAYS = {"width": "own", "pooled": "pooled", "alone": "alone"}
_FORMAT_2_WAYS |= {"SCAFFOLD": "scaffold", "FedProx": "fedprox"}
_OTHER_ROWS = (
    "other rows would be held out now: an earlier version balanced them over client and label at "
    "once, which flatters models that know the client"
)
# Those that have changed since. A stored run keeps them, and so do cells that join it.
_DEFAULTS: Json = {"partition": "iid", "input_scaling": "standardize"}
_DEFAULTS |= {"standardize_targets": False, "min_category_rows": 1}

Arrays = dict[str, np.ndarray]


def config(old: Json, folder: Path) -> Json:
    """The content of a folder's config.json."""
    old = old | {"warnings": list(map(notice, old.get("warnings", ())))}
    if "defaults" not in old:
        loss = "mse" if old.get("task") == "regression" else "cross_entropy"
        old = _DEFAULTS | old | {"defaults": _DEFAULTS | {"loss": loss}, "checked": False}
    if old["format_version"] >= 4:
        return old
    if old["format_version"] == 1 and old.get("task") == "regression":
        with contextlib.suppress(OSError, DamagedError, LookupError):
            old["constant_scores"] = {"loss": _loss_of_the_mean(old, folder)}
    # Folds, validation rows and groups were balanced over client and label at once.
    given = {name for name, value in old.items() if value and value != 1}
    groups = old.get("held_out", "").startswith("Test rows are whole")
    balanced = groups or bool(given & {"folds", "validation_fraction"})
    earlier_rows = balanced and "time_column" not in given
    alike = old.get("shuffle_clients") or old.get("partition") in ("iid", "dirichlet_per_client")
    own_models = old.get("personalize") or old.get("algorithm") == "local"
    return old | {
        "obstacle": _OTHER_ROWS if earlier_rows else _probed_by_position(old),
        "mirrors_labels": earlier_rows or bool(alike and own_models),
        "finds_logits": not old.get("versions", {}).get("tff-wide", "").startswith("0.1."),
    }


def _loss_of_the_mean(old: Json, folder: Path) -> float:
    """Half the targets' variance, roughly, from the deciles that name a regression's classes."""
    untrained = read_rows(folder / "metrics.csv")[0]["test_loss"] or np.nan
    *_, last = read_arrays(folder / "initial_weights.npz").values()
    variance = 1.0 if old["standardize_targets"] else np.nan
    with contextlib.suppress(ValueError):  # a class that is no decile
        edges = np.array([float(name.removeprefix("≥ ")) for name in old["class_names"]])
        if len(edges) >= 4 and not old["standardize_targets"]:
            inner = (edges[1:-1] + edges[2:]) / 2
            centres = [2 * edges[1] - edges[2], *inner, 2 * edges[-1] - edges[-2]]
            counts = read_arrays(folder / "partition.npz")["class_counts"].sum(axis=0)
            variance = float(np.cov(centres, aweights=counts, ddof=0))
    return float(np.fmin(untrained, last.shape[-1] * variance / 2))


def _probed_by_position(old: Json) -> str:
    position = old.get("probe_client") if old.get("probes") else 0
    if position and old.get("client_names", [])[position : position + 1] != [str(position)]:
        return f"its --probe_client={position} was a position and is an id now"
    return ""


def checkpoint(old: Arrays, run: Json) -> Arrays:
    """The arrays of a checkpoint.npz, given the content of its run's config.json."""
    if "progress/format_version" in old:
        return old
    last_rounds = np.zeros(
        1 if run["algorithm"] == "centralized" else len(run["client_names"]), int
    )
    clients = [int(key.split("/")[1]) for key in old if re.fullmatch(r"client/\d+/0", key)]
    last_rounds[clients] = old["progress/round"]  # before format 3, only who took part was kept
    new = {"last_rounds": last_rounds, "progress/rate": np.array(run["rate"])} | old
    server = [key for key in old if key.startswith("server/")]
    if run["algorithm"] == "local":  # a client kept its statistics minus the server's
        for i in range(len(run["trainable_arrays"] or server), len(server)):
            new |= {f"client/{c}/{i}": old[f"client/{c}/{i}"] + old[f"server/{i}"] for c in clients}
    elif run.get("message") == "outputs" and run["algorithm"] != "centralized":
        del new[server[-1]]  # the anchors' seed, which follows from the round
    return new


def notice(old: str | Json) -> Json:
    """Up to format 3, a warning was its text alone."""
    if isinstance(old, dict):
        return old
    flag = shlex.split(match[0])[0] if (match := _ADVISED.search(old)) else ""
    is_whole = "=" in flag or flag == "--standardize_targets"
    return {"code": "earlier_version", "text": old, "fix": flag if is_whole else ""}


def study(old: Json) -> Json:
    """The content of a study.json."""
    problems = map(_inquiry, old.pop("inquiries")) if "inquiries" in old else old["settings"]
    return old | {
        "settings": [p | {"warnings": list(map(notice, p["warnings"]))} for p in problems]
    }


def _inquiry(old: Json) -> Json:
    """Format 2 named a remedy by its title, and judged whatever runs it had."""

    def arm(entry: Json) -> Json:
        role, title = entry.pop("role"), entry.pop("title")
        return entry | {"way": _FORMAT_2_WAYS.get(title if role == "remedy" else role, "one_step")}

    kept = {name: old[name] for name in ("data", "warnings", "rounds", "notes", "complete")}
    return kept | {
        "name": old["setting"],
        "first_look": 3 if old["adaptive"] else 0,
        "arms": list(map(arm, old["entries"])),
        "settled": bool(old["entries"]),
    }
