"""Writes a command's files into a folder, and never replaces or removes a file of the user's.

A file is a command's own if that command's ledger lists it, and it is unchanged since.
"""

import hashlib
import itertools
import logging
from collections.abc import Collection, Mapping
from pathlib import Path

from tff_wide.errors import DamagedError
from tff_wide.storage import files

_LEDGER = ".tff-wide-{}.json"  # for a command, the names and hashes of the files that it last wrote
_LOG = logging.getLogger(__name__)


def published(root: Path, command: str = "report") -> dict[str, str]:
    """Returns the hash of each file in `root` that `command` wrote and that is unchanged since."""
    try:
        listed = files.read_json(root / _LEDGER.format(command))["files"]
        present = {path.name for path in root.iterdir() if path.is_file()}
        return {n: h for n, h in listed if n in present and _hash((root / n).read_bytes()) == h}
    except (FileNotFoundError, DamagedError, KeyError, TypeError, ValueError):
        return {}


def publish(root: Path, contents: Mapping[str, bytes], command: str = "report") -> dict[str, Path]:
    """Writes files in place of those that `command` wrote last time, and returns where each went.

    Where a name is taken by a file of the user's, or by one that they edited, ours gets another.
    """
    earlier, ledger = published(root, command), root / _LEDGER.format(command)
    places = {name: _free_place(root / name, contents[name], earlier) for name in contents}
    hashes = {places[name].name: _hash(content) for name, content in contents.items()}
    with files.writing_to(root):
        # With both in the ledger, a command that is cut short still knows its files.
        files.write_json(ledger, {"files": sorted({*earlier.items(), *hashes.items()})})
        for name, path in places.items():
            if earlier.get(path.name) != hashes[path.name]:
                files.write_bytes(path, contents[name])
        for name in earlier.keys() - hashes.keys():
            (root / name).unlink(missing_ok=True)
        files.write_json(ledger, {"files": sorted(hashes.items())})
    return places


def _free_place(wanted: Path, content: bytes, ours: Collection[str]) -> Path:
    others = (wanted.with_stem(f"{wanted.stem}.tff-wide-{i}") for i in itertools.count(1))
    for path in itertools.chain([wanted], others):
        is_same = path.is_file() and path.read_bytes() == content
        if is_same or path.name in ours or not path.exists():
            break
    if path != wanted:
        _LOG.warning("%s is not as tff-wide wrote it, so it is kept. See %s.", wanted, path.name)
    return path


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
