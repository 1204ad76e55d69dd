"""sweep.json: the cells that were asked of a sweep, beside their run folders.

Each cell has a folder from the start, and belongs to the sweep for as long as that is there.
"""

import contextlib
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tff_wide.errors import DamagedError
from tff_wide.fields import Stored
from tff_wide.storage import files
from tff_wide.storage.config import FORMAT_VERSION, require_known_format

MANIFEST = "sweep.json"
_LOG = logging.getLogger(__name__)

Cells = Mapping[str, Mapping[str, Stored]]


def read_manifest(folder: Path) -> Cells:
    """The resolved settings of each cell, by folder name. A damaged file warns and gives none."""
    try:
        return _read(folder)
    except DamagedError as error:
        _LOG.warning("%s Cells that have not begun are unknown until the sweep runs again.", error)
        return {}


def write_manifest(folder: Path, cells: Cells) -> None:
    for name in cells:
        (folder / name).mkdir(exist_ok=True)
    files.write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "cells": cells})


def lists(folder: Path, cells: Cells) -> bool:
    """Whether the manifest is sound, has all these cells, and has no other that never began."""
    try:
        listed = _read(folder)
    except DamagedError:
        return False
    others = listed.keys() - cells.keys()
    return cells.keys() <= listed.keys() and all(any((folder / n).iterdir()) for n in others)


def update_manifest(folder: Path, cells: Cells) -> None:
    """Adds these cells, and drops the others that never began. The caller holds the lock."""
    try:
        listed = dict(_read(folder))
    except DamagedError as error:
        kept = Path(tempfile.mkdtemp(prefix=".damaged-", dir=folder), "sweep.json.damaged")
        (folder / MANIFEST).replace(kept)
        _LOG.warning("%s It is written anew, and kept as %s.", error, kept)
        listed = {}
    for name in listed.keys() - cells.keys():
        with contextlib.suppress(OSError):  # it is not empty
            (folder / name).rmdir()
            del listed[name]
    write_manifest(folder, {**listed, **cells})


def _read(folder: Path) -> Cells:
    path = folder / MANIFEST
    if not path.exists():
        return {}
    manifest = files.read_json(path)
    require_known_format(path, manifest)
    if not isinstance(cells := manifest.get("cells"), dict):
        raise DamagedError(f"{path} is damaged: it has no cells.")
    present = {child.name for child in folder.iterdir() if child.is_dir()}
    return {name: settings for name, settings in cells.items() if name in present}
