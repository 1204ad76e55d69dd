"""Whether a stored run is the one that some settings describe, and may go on.

A run's identity is the settings that it uses, and the hashes of what they only point to: the data
and the user's own parts. A user's model is compared where it is built, by what it computes.
"""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path

from analysis.settings import Settings, describe
from tasks.settings import READER_SETTINGS
from tasks.source import Source
from tff_wide import fields, user_code
from tff_wide.errors import DamagedError, UserError
from tff_wide.fields import Stored, stored
from tff_wide.settings import ModelSettings
from tff_wide.storage import files
from tff_wide.storage.config import RunConfig
from tff_wide.storage.manifest import MANIFEST
from tff_wide.storage.run_folder import CONFIG, INITIAL_WEIGHTS, RunFolder

RECORDS = ("kernel.json", "prediction.json")  # of the commands that store θ⁰ without a run

Hashes = Mapping[str, str | None]  # by flag


def stored_config(folder: RunFolder) -> RunConfig | None:
    """The folder's config, or None if it is new or its settings are lost."""
    try:
        return folder.config()
    except DamagedError:
        return None


def check_resumable(settings: Settings, folder: RunFolder) -> RunConfig | None:
    """`stored_config`, if training with these settings would change and replace nothing."""
    config = check_same_run(settings, folder)
    has_weights = (folder.path / INITIAL_WEIGHTS).exists()
    if config is None and has_weights and not (folder.path / CONFIG).exists():
        _require_same_start(settings, folder)
    return config


def check_same_run(settings: Settings, folder: RunFolder) -> RunConfig | None:
    """`stored_config`, unless the folder holds a sweep or a run with other settings."""
    if (folder.path / MANIFEST).exists():
        raise UserError(f"{folder.path} holds a sweep. A run needs a folder of its own.")
    if (stored := stored_config(folder)) is None:
        return None
    if differences := describe(settings.changes(stored)):
        raise UserError(
            f"{folder.path} holds a run with other settings: {'; '.join(differences)}. "
            "Choose another --output_dir."
        )
    if settings.epsilon and settings.rounds != stored.rounds:
        raise UserError(
            f"The noise of {folder.path} was set for {stored.rounds} rounds, which spend all of "
            f"its --epsilon. For --rounds={settings.rounds}, choose another --output_dir: that run "
            "spends a budget of its own.",
            "budget_spent",
        )
    is_shorter = settings.rounds < stored.rounds and not settings.solves
    if is_shorter and settings.rounds <= (reached := folder.reached()):
        raise UserError(
            f"--rounds={settings.rounds}, but {folder.path} has reached round {reached} of "
            f"{stored.rounds}. A run can be extended, not cut back."
        )
    return stored


def hashes(settings: Settings, source: Source) -> Hashes:
    """Of the data, the anchors and each of the user's own parts, as they stand now."""
    return {"dataset": source.digest(), "anchors": anchors_hash(settings), **part_hashes(settings)}


def stored_hashes(config: RunConfig) -> Hashes:
    """`hashes` as they were when the run began."""
    return {"dataset": config.data_hash, "anchors": config.anchors_hash, **config.parts}


def part_hashes(settings: Settings) -> dict[str, str]:
    return {
        flag: "+".join(sorted(user_code.source_hash(part, flag) for part in parts))
        for flag, parts in settings.own_parts.items()
    }


def anchors_hash(settings: Settings) -> str | None:
    """Of the file that `--anchors` names, or of the files in that folder."""
    path = Path(settings.anchors).expanduser()
    if not settings.has_pool or settings.anchors == "validation":
        return None
    digest = hashlib.sha256()
    for file in filter(Path.is_file, [path, *sorted(path.rglob("[!.]*"))]):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def require_same_hashes(
    folder: RunFolder, stored: RunConfig | None, settings: Settings, current: Hashes
) -> None:
    """Refuses what has changed since the run began. A part may, until a round of it is kept."""
    if stored is None:
        return
    for flag, before in stored_hashes(stored).items():
        may_change = flag in stored.parts and not folder.keeps_rounds()
        if current.get(flag, before) != before and not may_change:
            raise changed(flag, folder, stored, settings)


def require_same_rows(path: Path, stored: RunConfig | None, test_hash: str | None = None) -> None:
    """Refuses to train on in or beside a run whose rows or columns would mean something else."""
    obstacle = stored.obstacle if stored else ""
    if stored and not obstacle and test_hash and stored.test_hash not in (None, test_hash):
        obstacle = "other rows would be held out now: another version drew them"
    if obstacle:
        raise UserError(
            f"{path} cannot go on, as {obstacle}. It still reports and loads. To train more, "
            "choose another --output_dir.",
            "cannot_go_on",
        )


def changed(flag: str, folder: RunFolder, config: RunConfig, settings: Settings) -> UserError:
    """The refusal of a flag that points to something else than for the run in `folder`."""
    names = READER_SETTINGS if flag == "dataset" else (flag,)
    spelled = "; ".join(describe(spelled_otherwise(settings, config, names)))
    value = ",".join(
        settings.own_parts.get(flag) or [getattr(settings, flag) or str(config.settings[flag])]
    )
    other_cause = ""
    if flag == "dataset":
        other_cause = " If the data is as it was, an earlier version read it otherwise."
    elif flag in config.parts:
        other_cause = " Another version of Python also counts as an edit."
    return UserError(
        f"--{flag}={value} has changed since {folder.path} was started"
        f"{f' ({spelled})' if spelled else ''}. Restore it, or choose another --output_dir."
        f"{other_cause} The run still reports and loads.",
        "changed",
    )


def spelled_otherwise(
    settings: Settings, config: RunConfig, names: tuple[str, ...]
) -> dict[str, tuple[Stored, Stored]]:
    """Those of the named settings whose text is not the config's, with both texts."""
    theirs = {name: config.settings.get(name, stored(getattr(Settings, name))) for name in names}
    ours = {name: stored(getattr(settings, name)) for name in names}
    return {name: (ours[name], theirs[name]) for name in names if ours[name] != theirs[name]}


def _require_same_start(settings: Settings, folder: RunFolder) -> None:
    """A run may join a kernel or a prediction that has the same θ⁰, and no other weights."""
    for record in RECORDS:
        with contextlib.suppress(FileNotFoundError, DamagedError, KeyError):
            theirs = files.read_json(folder.path / record)["settings"]
            there = RunConfig(settings=theirs, width=None, parameters=None, data_hash="")
            if not {*fields.names(ModelSettings), "classes"} & settings.changes(there).keys():
                return
    raise UserError(
        f"{folder.path} holds {INITIAL_WEIGHTS} of another model or seed, which this run would "
        "replace. Choose another --output_dir."
    )
