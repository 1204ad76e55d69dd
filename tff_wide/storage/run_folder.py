"""The run folder (docs/run-format.md): reading it, and writing it so that a kill loses nothing.

The checkpoint is the truth. It holds the state and the text of both metrics files, so resuming
rebuilds every other file from it.
"""

import csv
import io
import logging
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tff_wide.errors import NewerFormatError, UserError
from tff_wide.storage import files

FORMAT_VERSION = 1
METRICS, CLIENT_METRICS = "metrics.csv", "client_metrics.csv"
MANIFEST = "sweep.json"  # of a sweep, beside its run folders
_CHECKPOINTS = ("checkpoint.npz", "checkpoint.previous.npz")
_RESULTS = (METRICS, "final_weights.npz", *_CHECKPOINTS)
_LOG = logging.getLogger(__name__)

Row = Mapping[str, float | None]


class Checkpoint(NamedTuple):
    """`progress` holds the round and the running costs; `arrays` the state, by name."""

    progress: dict[str, Any]
    arrays: dict[str, np.ndarray]


def require_known_format(path: Path, content: Mapping[str, Any]) -> None:
    version = content.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so it is not from tff-wide.")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format_version {version}, and this tff-wide reads up to "
            f"{FORMAT_VERSION}. Upgrade tff-wide."
        )


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def config(self) -> dict[str, Any] | None:
        """config.json, or None where no run has begun."""
        path = self.path / "config.json"
        if not path.exists():
            if found := [name for name in _RESULTS if (self.path / name).exists()]:
                raise UserError(
                    f"{self.path} holds {found[0]} but no config.json, so it is not a run to "
                    "resume. Choose another --output_dir."
                )
            return None
        config = files.read_json(path)
        require_known_format(path, config)
        return config

    def write_config(self, config: Mapping[str, Any]) -> None:
        files.write_json(self.path / "config.json", {"format_version": FORMAT_VERSION, **config})

    def status(self) -> dict[str, Any]:
        try:
            return files.read_json(self.path / "status.json")
        except (FileNotFoundError, UserError):
            return {"state": "running", "round": 0}

    def write_status(self, state: str, round_: int, **details: str) -> None:
        files.write_json(self.path / "status.json", {"state": state, "round": round_, **details})

    def rows(self, name: str = METRICS) -> list[dict[str, float | None]]:
        """The whole rows of a metrics file. A line that was cut short ends them."""
        path = self.path / name
        text = path.read_text(errors="replace") if path.exists() else ""
        rows = []
        try:
            for row in csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1])):
                rows.append({key: None if v == "" else float(v) for key, v in row.items()})
        except (TypeError, ValueError, csv.Error):
            pass
        return rows

    def reached(self) -> int:
        """The last round of which the folder has any record."""
        return int(max([self.status()["round"], *(row["round"] for row in self.rows())]))

    def is_whole(self) -> bool:
        """Whether the run finished, and its results are all there."""
        status, rows = self.status(), self.rows()
        return (
            status["state"] == "finished"
            and status["round"] == (self.config() or {}).get("rounds")
            and [row.get("round") for row in rows[-1:]] == [status["round"]]
            and zipfile.is_zipfile(self.path / "final_weights.npz")
        )

    def append(self, name: str, rows: Sequence[Row]) -> None:
        """Adds rows at full precision. The first row of a file sets its header."""
        with (self.path / name).open("a", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            if rows and file.tell() == 0:
                writer.writerow(rows[0])
            writer.writerows(row.values() for row in rows)

    def save(self, checkpoint: Checkpoint) -> None:
        current, previous = (self.path / name for name in _CHECKPOINTS)
        tables = {
            name: np.fromfile(self.path / name, np.uint8) for name in (METRICS, CLIENT_METRICS)
        }
        progress = {f"progress/{key}": value for key, value in checkpoint.progress.items()}
        with files.replacing(current) as file:
            files.zip_arrays(file, {**progress, **tables, **checkpoint.arrays})
            if current.exists():
                current.replace(previous)
        self.write_status("running", checkpoint.progress["round"])

    def load(self) -> Checkpoint | None:
        """The newest checkpoint that can be read. None means that training starts at round 0."""
        for path in (self.path / name for name in _CHECKPOINTS):
            try:
                with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                    arrays = dict(archive)
            except FileNotFoundError:
                continue
            except (zipfile.BadZipFile, ValueError, EOFError):
                _LOG.warning(
                    "%s is damaged. Its rounds are trained again, to the same result.", path
                )
                path.unlink()
                continue
            keys = [key for key in arrays if key.startswith("progress/")]
            return Checkpoint(
                {k.removeprefix("progress/"): arrays.pop(k).item() for k in keys}, arrays
            )
        return None

    def rewind(self, checkpoint: Checkpoint | None, keeps_row: Callable[[int], bool]) -> None:
        """Returns the metrics files to a checkpoint, with the rounds that `keeps_row` accepts."""
        self.write_status("running", checkpoint.progress["round"] if checkpoint else 0)
        (self.path / "final_weights.npz").unlink(missing_ok=True)
        for name in (METRICS, CLIENT_METRICS):
            lines = checkpoint.arrays[name].tobytes().splitlines(True) if checkpoint else []
            kept = [line for line in lines[1:] if keeps_row(int(line.partition(b",")[0]))]
            files.write_bytes(self.path / name, b"".join(lines[:1] + kept))

    def finish(self, round_: int, weights: Sequence[np.ndarray]) -> None:
        files.write_arrays(self.path / "final_weights.npz", *weights)
        self.write_status("finished", round_)
        (self.path / _CHECKPOINTS[1]).unlink(missing_ok=True)
