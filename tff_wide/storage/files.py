"""Whole-or-nothing file writes, and the lock that keeps a second process out of a folder."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
from numpy.typing import ArrayLike

from tff_wide.errors import BusyError, DamagedError, UserError

Json = dict[str, Any]


@contextlib.contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[IO[bytes]]:
    """A file that becomes `path` only once all of it is written.

    A `durable` one also outlasts a power cut. That wait is spared the files that can be rebuilt.
    """
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_json(path: Path, content: object, durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write((json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode())


def write_arrays(path: Path, *arrays: ArrayLike, **named: ArrayLike) -> None:
    with replacing(path) as file:
        zip_arrays(file, {f"arr_{i}": array for i, array in enumerate(arrays)} | named)


def zip_arrays(file: IO[bytes], arrays: Mapping[str, ArrayLike]) -> None:
    """`np.savez`, which on a full disk would leave its archive open to print a traceback later."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return dict(archive)
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise DamagedError(f"{path} is damaged: {error}.") from error


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedError(f"{path} is damaged: {error}.") from error
    if not isinstance(content, dict):
        raise DamagedError(f"{path} is damaged: it holds no JSON object.")
    return content


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Makes a folder, and explains a failure to write in it, such as a full disk."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(
            f"Cannot use --output_dir={folder}: {error}. What was finished is kept; mend that "
            "and run the same command again."
        ) from error


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Writes to a folder under a lock, which the kernel frees however the process ends."""
    with writing_to(folder):
        try:
            held = filelock.FileLock(folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise BusyError(f"Another process is using {folder}.") from None
        with held:
            yield
