"""sweep.json: the cells that were asked of a sweep, beside their run folders.

Each cell has a folder from the start, and belongs to the sweep for as long as that is there.
"""

import contextlib
import logging
import tempfile
from collections.abc import Mapping, Set
from pathlib import Path

from tff_wide.errors import DamagedError
from tff_wide.fields import Stored
from tff_wide.storage import files
from tff_wide.storage.config import FORMAT_VERSION, require_known_format

MANIFEST = "sweep.json"
_LOG = logging.getLogger(__name__)

Cells = Mapping[str, Mapping[str, Stored]]


def read_manifest(folder: Path, repair: bool = False) -> Cells:
    """Returns each cell's resolved settings by folder name, and none from a damaged file.

    With `repair`, that file is moved aside.
    """
    if not (path := folder / MANIFEST).exists():
        return {}
    try:
        require_known_format(path, content := files.read_json(path))
        if not isinstance(cells := content.get("cells"), dict):
            raise DamagedError(f"{path} is damaged: it has no cells.")
    except DamagedError as error:
        if repair:
            kept = Path(tempfile.mkdtemp(prefix=".damaged-", dir=folder), "sweep.json.damaged")
            _LOG.warning("%s It is written anew, and kept as %s.", error, path.replace(kept))
        else:
            _LOG.warning("%s Cells that have not begun are unknown until a sweep runs.", error)
        return {}
    present = {child.name for child in folder.iterdir() if child.is_dir()}
    return {name: settings for name, settings in cells.items() if name in present}


def is_current(folder: Path, names: Set[str]) -> bool:
    """Whether it lists these cells, and no other that never began."""
    listed = read_manifest(folder).keys()
    return names <= listed and all(any((folder / name).iterdir()) for name in listed - names)


def update(folder: Path, cells: Cells) -> None:
    """Adds these cells, and drops the others that never began. The caller holds the lock."""
    listed = dict(read_manifest(folder, repair=True))
    for name in listed.keys() - cells.keys():
        with contextlib.suppress(OSError):  # it is not empty
            (folder / name).rmdir()
            del listed[name]
    for name in cells:
        (folder / name).mkdir(parents=True, exist_ok=True)
    content = {"format_version": FORMAT_VERSION, "cells": {**listed, **cells}}
    files.write_json(folder / MANIFEST, content)
