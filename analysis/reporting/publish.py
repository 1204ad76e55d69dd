"""Writes a report's files. It replaces and removes only what an earlier report wrote."""

import base64
import hashlib
import html
import itertools
import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from tff_wide.errors import DamagedError
from tff_wide.storage import files

PAGE = "report.html"
_LEDGER = ".tff-wide-report.json"  # the hashes of the last report's files, by name
_LOG = logging.getLogger(__name__)

# What the first release wrote, which kept no ledger.
_TITLE = "· tff-wide</title>"
_RESOLUTION = b"pHYs" + (5118).to_bytes(4)  # 130 dots an inch, in dots a metre
_HEADERS = {
    "results.csv": b"run,state,model,width_factor,",
    "summary.csv": b"run,variant,split,algorithm,",
    "gaps.csv": b"variant,split,measure,width_factor,",
    "slopes.csv": b"variant,split,quantity,seeds,",
    "costs.csv": b"split,variant,width_factor,rate,seeds,",
    "centralized.csv": b"setting,seed,round,fedavg_train_loss,",
}
_FIGURES = ["gap", "scaling_laws", "fedavg_vs_centralized", "lazy_training", "linearization"]
_FIGURES += ["curves", "costs", "splits"]


def publish(root: Path, contents: Mapping[str, bytes]) -> dict[str, Path]:
    """Writes files into `root` in place of the last report's, and returns where each went.

    Where a name is taken by a file of the user's, or by one that they edited, ours gets another.
    """
    ours = _earlier_files(root, contents)
    places = {name: _place(root, name, contents[name], ours) for name in contents}
    hashes = {places[name].name: _hash(content) for name, content in contents.items()}
    with files.writing_to(root):
        # With both in the ledger, a report that is cut short still knows its files.
        _write_ledger(root, [*ours.items(), *hashes.items()])
        for name, content in contents.items():
            if ours.get(places[name].name) != hashes[places[name].name]:
                files.write_bytes(places[name], content)
        for name in ours.keys() - hashes.keys():
            (root / name).unlink(missing_ok=True)
        _write_ledger(root, hashes.items())
    return places


def published(root: Path) -> list[str]:
    """The names of the last report's files in `root`."""
    return sorted(_earlier_files(root, ()))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _place(root: Path, name: str, content: bytes, ours: Collection[str]) -> Path:
    wanted = root / name
    others = (wanted.with_stem(f"{wanted.stem}.tff-wide-{i}") for i in itertools.count(1))
    path = next(
        path
        for path in itertools.chain([wanted], others)
        if path.name in ours or not path.exists() or _read(path) == content
    )
    if path != wanted:
        _LOG.warning("%s is not as a report wrote it, so it is kept. See %s.", wanted, path.name)
    return path


def _write_ledger(root: Path, entries: Collection[tuple[str, str]]) -> None:
    files.write_json(root / _LEDGER, {"files": sorted(set(entries))})


def _earlier_files(root: Path, names: Collection[str]) -> dict[str, str]:
    """The hash of each file in `root` that a report wrote and that is unchanged since."""
    try:
        entries = [(name, digest) for name, digest in files.read_json(root / _LEDGER)["files"]]
    except (FileNotFoundError, DamagedError, KeyError, TypeError, ValueError):
        return {name: _hash(_read(root / name)) for name in _recognized(root, names)}
    present = {path.name for path in root.iterdir() if path.is_file()}
    return {n: digest for n, digest in entries if n in present and _hash(_read(root / n)) == digest}


def _recognized(root: Path, names: Collection[str]) -> list[str]:
    """The files of a report that has no ledger: its page, tables and figures."""
    page = _read(root / PAGE).decode(errors="replace")
    page = page if _TITLE in page else ""
    headings = (html.unescape(text) for text in re.findall("<h2>(.*?)</h2>", page))
    prefixes = {"", *(re.sub(r"[/\\]", "_", heading) + "_" for heading in headings)}
    prefixes |= {name.removesuffix("summary.csv") for name in names if name.endswith("summary.csv")}
    found = [PAGE] if page else []
    for prefix, (name, header) in itertools.product(prefixes, _HEADERS.items()):
        if _read(root / (prefix + name)).startswith(header):
            found.append(prefix + name)
    for prefix in prefixes:
        for stem in (prefix + figure for figure in _FIGURES):
            png, pdf = _read(root / f"{stem}.png"), _read(root / f"{stem}.pdf")
            # A report that crashed, or an older one, left figures that are not in the page.
            undated = bool(found) and b"Matplotlib" in pdf and b"/CreationDate" not in pdf
            in_page = bool(png) and base64.b64encode(png).decode() in page
            if in_page or (undated and _RESOLUTION in png[:200]):
                found.append(f"{stem}.png")
            if undated:
                found.append(f"{stem}.pdf")
    return found
