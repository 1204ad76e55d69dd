"""sweep.json: the cells that were asked of a sweep, beside their run folders."""

from collections.abc import Mapping
from pathlib import Path

from tff_wide.fields import Stored
from tff_wide.storage import files
from tff_wide.storage.config import FORMAT_VERSION, require_known_format

MANIFEST = "sweep.json"

Cells = Mapping[str, Mapping[str, Stored]]


def read_manifest(folder: Path) -> Cells:
    """The resolved settings of each cell, by folder name."""
    if not (folder / MANIFEST).exists():
        return {}
    manifest = files.read_json(folder / MANIFEST)
    require_known_format(folder / MANIFEST, manifest)
    return manifest["cells"]


def write_manifest(folder: Path, cells: Cells) -> None:
    files.write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "cells": cells})
