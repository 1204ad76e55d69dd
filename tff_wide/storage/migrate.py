"""Reads what earlier versions stored as today's format. No other file knows an old format."""

import re
import shlex

from tff_wide.storage.files import Json

# The flag that a warning advised, bare or quoted for a shell.
_FLAG = "--(?:ignore_columns|missing_values|group_column|standardize_targets)"
_ADVISED = re.compile(rf"(?:'{_FLAG}[^']*'(?:\"'\"'[^']*')*|{_FLAG}\S*?)(?=[.,;]?(?:\s|$))")


def config(old: Json) -> Json:
    """The content of a config.json."""
    old = old | {"warnings": list(map(notice, old.get("warnings", ())))}
    if old["format_version"] >= 4:
        return old
    # Folds, validation rows and groups were balanced over client and label at once.
    given = {name for name, value in old.items() if value and value != 1}
    groups = old.get("held_out", "").startswith("Test rows are whole")
    balanced = groups or bool(given & {"folds", "validation_fraction"})
    earlier_rows = balanced and "time_column" not in given
    alike = old.get("shuffle_clients") or old.get("partition") in ("iid", "dirichlet_per_client")
    own_models = old.get("personalize") or old.get("algorithm") == "local"
    return old | {
        "has_earlier_rows": earlier_rows,
        "mirrors_labels": earlier_rows or bool(alike and own_models),
        "finds_logits": not old.get("versions", {}).get("tff-wide", "").startswith("0.1."),
    }


def notice(old: str | Json) -> Json:
    """Up to format 3, a warning was its text alone."""
    if isinstance(old, dict):
        return old
    flag = shlex.split(match[0])[0] if (match := _ADVISED.search(old)) else ""
    is_whole = "=" in flag or flag == "--standardize_targets"
    return {"code": "earlier_version", "text": old, "fix": flag if is_whole else ""}
