"""Whether a stored run is the one that some settings, data and model describe.

A run's identity is its data's hash, its model's hash and the settings that it uses.
"""

import contextlib
import dataclasses
import hashlib
from pathlib import Path

from analysis.settings import Settings, describe
from tasks.settings import READER_SETTINGS
from tff_wide.errors import DamagedError, UserError
from tff_wide.fields import Stored, stored
from tff_wide.settings import ModelSettings
from tff_wide.storage import files
from tff_wide.storage.config import FORMAT_VERSION, RunConfig
from tff_wide.storage.manifest import MANIFEST
from tff_wide.storage.run_folder import CONFIG, INITIAL_WEIGHTS, RunFolder

RECORDS = ("kernel.json", "prediction.json")  # of the commands that store θ⁰ without a run
HASHED = {"data_hash": "dataset", "model_hash": "model", "anchors_hash": "anchors"}  # of which flag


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
    if differences := settings.differences(stored):
        raise UserError(
            f"{folder.path} holds a run with other settings: {'; '.join(differences)}. "
            "Choose another --output_dir."
        )
    if settings.rounds < stored.rounds and settings.rounds <= (reached := folder.reached()):
        raise UserError(
            f"--rounds={settings.rounds}, but {folder.path} has reached round {reached} of "
            f"{stored.rounds}. A run can be extended, not cut back."
        )
    return stored


def anchors_hash(settings: Settings) -> str | None:
    """Of the file that `--anchors` names, or of the files in that folder."""
    path = Path(settings.anchors).expanduser()
    if not settings.has_pool or settings.anchors == "validation":
        return None
    digest = hashlib.sha256()
    for file in filter(Path.is_file, [path, *sorted(path.rglob("[!.]*"))]):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def require_unchanged(
    folder: RunFolder, stored: RunConfig | None, settings: Settings, **hashes: str | None
) -> None:
    """Refuses any of `HASHED` that is not the stored run's."""
    for key, flag in HASHED.items():
        if stored and key in hashes and getattr(stored, key) != hashes[key]:
            raise changed(flag, folder, stored, settings)


def require_same_rows(path: Path, stored: RunConfig | None, test_hash: str | None = None) -> None:
    """Refuses to train on in or beside a run whose rows would be held out otherwise today."""
    if stored and (
        stored.has_earlier_rows or (test_hash and stored.test_hash not in (None, test_hash))
    ):
        cause = (
            "an earlier version balanced them over client and label at once, which flatters "
            "models that know the client"
            if stored.format_version < FORMAT_VERSION
            else "another version of tff-wide or scikit-learn drew them"
        )
        raise UserError(
            f"{path} cannot go on, as other rows would be held out now: {cause}. It still reports "
            "and loads. To train more, choose another --output_dir."
        )


def require_same_probe(path: Path, stored: RunConfig | None) -> None:
    """Refuses to go on with another client. Up to format 3, `--probe_client` was a position."""
    if stored and stored.format_version < 4 and stored.settings.get("probes"):
        position = int(str(stored.settings["probe_client"]))
        if position and list(stored.client_names[position : position + 1]) != [str(position)]:
            raise UserError(
                f"{path} cannot go on, as its --probe_client={position} was a position and is an "
                "id now. It still reports and loads. To train more, choose another --output_dir."
            )


def changed(flag: str, folder: RunFolder, config: RunConfig, settings: Settings) -> UserError:
    """The refusal of a flag that points to something else than for the run in `folder`."""
    names = READER_SETTINGS if flag == "dataset" else (flag,)
    spelled = "; ".join(describe(spelled_otherwise(settings, config, names)))
    misread = (
        " If the data is as it was, an earlier version misread it; the run still reports and loads."
    ) * (flag == "dataset")
    return UserError(
        f"--{flag}={getattr(settings, flag)} has changed since {folder.path} was started"
        f"{f' ({spelled})' if spelled else ''}. Restore it, or choose another --output_dir."
        + misread
    )


def spelled_otherwise(
    settings: Settings, config: RunConfig, names: tuple[str, ...]
) -> dict[str, tuple[Stored, Stored]]:
    """Those of the named settings whose text is not the config's, with both texts."""
    pairs = {
        name: (
            stored(getattr(settings, name)),
            config.settings.get(name, stored(getattr(Settings, name))),
        )
        for name in names
    }
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _require_same_start(settings: Settings, folder: RunFolder) -> None:
    """A run may join a kernel or a prediction that has the same θ⁰, and no other weights."""
    names = {field.name for field in dataclasses.fields(ModelSettings)} | {"classes"}
    for record in RECORDS:
        with contextlib.suppress(FileNotFoundError, DamagedError, KeyError):
            content = files.read_json(folder.path / record)
            there = RunConfig(
                settings=content["settings"], width=None, parameters=None, data_hash=""
            )
            if not names & settings.changes(there).keys():
                return
    raise UserError(
        f"{folder.path} holds {INITIAL_WEIGHTS} of another model or seed, which this run would "
        "replace. Choose another --output_dir."
    )
