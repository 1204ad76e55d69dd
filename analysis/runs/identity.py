"""Whether a stored run is the one that some settings, data and model describe."""

from analysis.settings import Settings
from tff_wide.errors import DamagedError, UserError
from tff_wide.storage.config import RunConfig
from tff_wide.storage.manifest import MANIFEST
from tff_wide.storage.run_folder import RunFolder


def stored_config(folder: RunFolder) -> RunConfig | None:
    """The folder's config, or None if it is new or its settings are lost."""
    try:
        return folder.config()
    except DamagedError:
        return None


def check_resumable(settings: Settings, folder: RunFolder) -> RunConfig | None:
    """The folder's config, or None if it is new or lost. Refuses settings that would change it."""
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


def require_unchanged(
    folder: RunFolder, stored: RunConfig | None, settings: Settings, **hashes: str | None
) -> None:
    """Refuses a `data_hash` or `model_hash` that is not the stored run's."""
    for key, value in hashes.items():
        flag = {"data_hash": "dataset", "model_hash": "model"}[key]
        if stored and getattr(stored, key) != value:
            raise UserError(
                f"--{flag}={getattr(settings, flag)} has changed since {folder.path} was started. "
                "Restore it, or choose another --output_dir."
            )
