"""checkpoint.npz: all that is needed to go on with a run, and to rebuild its other files."""

import contextlib
import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tff_wide.errors import DamagedError
from tff_wide.storage import files, migrate
from tff_wide.storage.config import FORMAT_VERSION, RunConfig

CURRENT, PREVIOUS = "checkpoint.npz", "checkpoint.previous.npz"
_LOG = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    """`progress` holds the round and the running costs; `arrays` the state, by name."""

    progress: dict[str, float]
    arrays: dict[str, np.ndarray]

    @property
    def round(self) -> int:
        return int(self.progress["round"])


def save(folder: Path, checkpoint: Checkpoint, copies: Sequence[str]) -> None:
    """Stores the checkpoint with the text of the files in `copies`, and keeps the one before."""
    texts = {name: np.fromfile(folder / name, np.uint8) for name in copies}
    numbers = checkpoint.progress | {"format_version": FORMAT_VERSION}
    progress = {f"progress/{key}": value for key, value in numbers.items()}
    with files.replacing(folder / CURRENT, durable=True) as file:
        files.zip_arrays(file, {**progress, **texts, **checkpoint.arrays})
        if (folder / CURRENT).exists():
            (folder / CURRENT).replace(folder / PREVIOUS)


def load(folder: Path, config: RunConfig) -> Checkpoint | None:
    """The newest checkpoint that can be read. None means that training starts at round 0."""
    for path in (folder / CURRENT, folder / PREVIOUS):
        try:
            arrays = migrate.checkpoint(files.read_arrays(path), config.to_json())
        except FileNotFoundError:
            continue
        except DamagedError:
            _LOG.warning("%s is damaged. Its rounds are trained again, to the same result.", path)
            path.unlink()
            continue
        keys = [key for key in arrays if key.startswith("progress/")]
        return Checkpoint({k.removeprefix("progress/"): arrays.pop(k).item() for k in keys}, arrays)
    return None


def copy_of(folder: Path, name: str) -> bytes | None:
    """A file as it was at the last checkpoint, if that holds it and can be read."""
    with (
        contextlib.suppress(OSError, KeyError, ValueError, zipfile.BadZipFile),
        zipfile.ZipFile(folder / CURRENT) as archive,
        archive.open(f"{name}.npy") as member,
    ):
        return np.lib.format.read_array(member).tobytes()
    return None
