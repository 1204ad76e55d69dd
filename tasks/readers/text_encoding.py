"""A file's bytes as text."""

import gzip
import math
import zlib
from pathlib import Path

import charset_normalizer

from tff_wide import machine
from tff_wide.errors import UserError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference: nearly all bytes are cp1252
_MEMORY_PER_BYTE = 8  # as bytes, as text, as cells and as numbers
_BLOCK_BYTES = 2**24


def read_text(path: Path, encoding: str | None) -> str:
    """The text of a file, which may be gzipped, in `encoding` or else in one of the usual three."""
    raw = _read_bytes(path)
    if encoding:
        try:
            text = raw.decode(encoding)
        except UnicodeError as error:
            raise UserError(f"{path} is not text in --encoding={encoding}: {error}.") from error
    else:
        # No threshold, as a table of codes and symbols is rightly unlike any language.
        matches = charset_normalizer.from_bytes(
            raw, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
        )
        match = min(matches, key=lambda found: _ENCODINGS.index(found.encoding), default=None)
        text = "\0" if match is None else str(match)
    if "\0" in text:
        raise UserError(
            f"{path} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Save it as CSV "
            "UTF-8, or give its --encoding."
        )
    return text.removeprefix("\ufeff").rstrip("\x1a")


def _read_bytes(path: Path) -> bytes:
    def require_room(size: int) -> None:
        remedy = "Save it as a .npz, or keep fewer rows."
        machine.require_memory(_MEMORY_PER_BYTE * size, f"Reading {path}", remedy)

    require_room(path.stat().st_size)
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    blocks = []
    try:
        with gzip.open(path) as file:
            while block := file.read(_BLOCK_BYTES):
                blocks.append(block)
                require_room(file.tell())
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(f"{path} is not a readable gzip file: {error}.") from error
    return b"".join(blocks)
