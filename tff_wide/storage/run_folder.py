"""The run folder (docs/run-format.md): reading it, and writing it so that a kill loses nothing.

The checkpoint is the truth. It holds the state, the config and both metrics files, so resuming
rebuilds every other file from it. A finished run is extended in a folder of its own inside it,
whose files replace the run's when they are all there.
"""

import contextlib
import enum
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tff_wide.errors import BusyError, DamagedError, UserError
from tff_wide.settings import PERSONAL, TrainingSettings
from tff_wide.storage import checkpoints, csv_files, files
from tff_wide.storage.checkpoints import Checkpoint
from tff_wide.storage.config import RunConfig
from tff_wide.storage.csv_files import Row

CONFIG, STATUS, ENCODING, ERROR = "config.json", "status.json", "encoding.json", "error.txt"
METRICS, CLIENT_METRICS, CLIENT_SCORES = "metrics.csv", "client_metrics.csv", "client_scores.csv"
INITIAL_WEIGHTS, FINAL_WEIGHTS = "initial_weights.npz", "final_weights.npz"
TEST_OUTPUTS, VALIDATION_OUTPUTS = "test_outputs.npz", "validation_outputs.npz"
PARTITION, FEATURES, PERSONAL_WEIGHTS = "partition.npz", "features.npz", "personal_weights.npz"
OUTPUTS = {"test": TEST_OUTPUTS, "validation": VALIDATION_OUTPUTS}
SECRET = "secret.key"  # of a private run, until its last round
SHARED = "shared"  # in a run whose clients trained alone: the run whose model serves the others
EVENTS = "events.out.tfevents.*.tff-wide"

_FINAL = (FINAL_WEIGHTS, PERSONAL_WEIGHTS, CLIENT_SCORES, TEST_OUTPUTS, VALIDATION_OUTPUTS)
# A folder with one of these and no config belongs to someone else.
_OWN: tuple[str, ...] = (METRICS, CLIENT_METRICS, STATUS, ENCODING, PARTITION, FEATURES, *_FINAL)
_OWN += (checkpoints.CURRENT, checkpoints.PREVIOUS)
_CODE = "Code: "  # begins the last line of error.txt
_EXTENSION, _SET_ASIDE = ".extension", ".damaged"


class State(enum.StrEnum):
    """status.json holds running, finished or diverged. The others are read off the folder."""

    PENDING = "pending"
    RUNNING = "running"
    FINISHED = "finished"
    DIVERGED = "diverged"
    CRASHED = "crashed"
    DAMAGED = "damaged"


class Status(NamedTuple):
    """A state, the round reached, and what went wrong with the run or its personal models.

    `code` is that of the notice with which a crashed run was refused.
    """

    state: State
    round: int = 0
    message: str = ""
    code: str = ""


def find_runs(root: Path) -> list[Path]:
    """The folders in or under `root` that have a config.json."""
    folders = (path.parent for path in root.rglob(CONFIG))
    return sorted(f for f in folders if not f.name.startswith((_EXTENSION, _SET_ASIDE)))


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    def config(self) -> RunConfig | None:
        """config.json or the checkpoint's copy of it, or None where no run has begun.

        Raises:
            DamagedError: If neither can be read.
        """
        path = self.path / CONFIG
        try:
            return RunConfig.from_json(path, files.read_json(path))
        except (FileNotFoundError, NotADirectoryError, DamagedError) as error:
            if copy := checkpoints.copy_of(self.path, CONFIG):
                return RunConfig.from_json(path, json.loads(copy))
            if isinstance(error, DamagedError):
                raise
        if found := [name for name in _OWN if (self.path / name).exists()]:
            raise UserError(
                f"{self.path} holds {found[0]} but no config.json, so it is not a run to "
                "resume. Choose another --output_dir."
            )
        return None

    def write_config(self, config: RunConfig) -> None:
        files.write_json(self.path / CONFIG, config.to_json())

    def status(self) -> Status:
        """status.json. `outcome` also checks it against the other files."""
        try:
            stored = files.read_json(self.path / STATUS)
            return Status(State(stored["state"]), stored["round"], stored.get("message", ""))
        except (FileNotFoundError, DamagedError, KeyError, ValueError):
            return Status(State.RUNNING)

    def write_status(self, status: Status) -> None:
        content = {key: value for key, value in status._asdict().items() if value != ""}
        files.write_json(self.path / STATUS, content, durable=False)

    def outcome(self, rounds: int | None = None) -> Status:
        """The run's state. With `rounds`, an extension that diverged by then counts too."""
        status, extended, error = self.status(), self.extension.status(), self.path / ERROR
        if status.state is State.DIVERGED:
            return status
        if extended.state is State.DIVERGED and extended.round <= (rounds or 0):
            return extended
        if self.is_whole():
            return status
        if error.exists():
            reason = error.read_text("utf-8", "replace").partition("\n\n")[0].strip()
            return Status(State.CRASHED, status.round, reason, self._error_code())
        if status.state is State.FINISHED:
            reason = "Its results are incomplete. Run the same command again to restore them."
            return Status(State.DAMAGED, status.round, reason)
        if (self.path / CONFIG).exists():
            return Status(State.RUNNING, self.reached(), f"It has reached round {self.reached()}.")
        return Status(State.PENDING, 0, "It has not started.")

    def record_error(self, message: str, code: str = "") -> None:
        """Marks the run as crashed. Its first paragraph is the reason that reports show."""
        with contextlib.suppress(OSError):  # on a full disk, the run just stays unfinished
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / ERROR).write_text(f"{message}\n\n{_CODE}{code}\n", "utf-8")

    def _error_code(self) -> str:
        last_line = (self.path / ERROR).read_text("utf-8", "replace").rstrip().rpartition("\n")[2]
        return last_line.removeprefix(_CODE) if last_line.startswith(_CODE) else ""

    def rows(self, name: str = METRICS) -> list[Row]:
        return csv_files.read_rows(self.path / name)

    def append(self, name: str, rows: Sequence[Row]) -> None:
        csv_files.append_rows(self.path / name, rows)

    def reached(self) -> int:
        """The last round of which the folder has any record."""
        return int(max([self.status().round, *(row.get("round") or 0 for row in self.rows())]))

    def is_whole(self) -> bool:
        """Whether the run finished, and its results are all there."""
        status = self.status()
        if status.state is not State.FINISHED:
            return False
        try:
            config = RunConfig.from_json(self.path / CONFIG, files.read_json(self.path / CONFIG))
            archives = {FINAL_WEIGHTS, PARTITION}
            archives |= {path.name for path in self.path.glob("*_weights.npz")}
            if config.limit_kernel:
                archives.add(FEATURES)
            if config.validation_examples:
                archives.add(VALIDATION_OUTPUTS)
            if config.test_hash:
                archives.add(TEST_OUTPUTS)
                files.read_json(self.path / ENCODING)
                if csv_files.count_rows(self.path / CLIENT_SCORES) != len(config.client_names):
                    return False
            return (
                status.round == config.rounds
                and all(zipfile.is_zipfile(self.path / name) for name in archives)
                and all(self._ends_at(name, status.round) for name in (METRICS, CLIENT_METRICS))
            )
        except (FileNotFoundError, DamagedError):
            return False

    def is_done(self, settings: TrainingSettings) -> bool:
        """Whether the run is finished and whole, at these rounds and any `--personalize` flags."""
        if not (self.is_whole() and (config := self.config())):
            return False
        asked = vars(settings) | ({} if settings.personalizes else {"personalize": None})
        names = {"rounds", *(PERSONAL if settings.personalize else ())}
        return all(
            config.settings.get(name, getattr(TrainingSettings, name)) == asked[name]
            for name in names.difference(settings.unused())
        )

    def _ends_at(self, name: str, round_: int) -> bool:
        text = (self.path / name).read_bytes()
        if (copy := checkpoints.copy_of(self.path, name)) is not None:
            return text == copy
        if not text:
            return name == CLIENT_METRICS  # as under centralized training
        return text.endswith(b"\n") and [r.get("round") for r in self.rows(name)[-1:]] == [round_]

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoints.save(self.path, checkpoint, (CONFIG, METRICS, CLIENT_METRICS))
        self.write_status(Status(State.RUNNING, checkpoint.round))

    def load(self) -> Checkpoint | None:
        config = self.config()
        return checkpoints.load(self.path, config) if config else None

    def keeps_rounds(self) -> bool:
        """Whether training would go on from stored rounds, and not start from θ⁰."""
        kept = checkpoints.CURRENT, checkpoints.PREVIOUS, FINAL_WEIGHTS
        return any((self.path / name).exists() for name in kept)

    def rewind(self, checkpoint: Checkpoint | None, keeps_row: Callable[[int], bool]) -> None:
        """Returns the metrics files to a checkpoint, with the rounds that `keeps_row` accepts."""
        self.write_status(Status(State.RUNNING, checkpoint.round if checkpoint else 0))
        for name in _FINAL:
            (self.path / name).unlink(missing_ok=True)
        for name in (METRICS, CLIENT_METRICS):
            lines = checkpoint.arrays[name].tobytes().splitlines(True) if checkpoint else []
            kept = [line for line in lines[1:] if keeps_row(int(line.partition(b",")[0]))]
            files.write_bytes(self.path / name, b"".join(lines[:1] + kept))

    def secret(self) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return key if len(key := (self.path / SECRET).read_bytes()) == 32 else None
        return None

    def keep_secret(self, secret: bytes) -> None:
        if self.secret() not in (None, secret):
            raise BusyError(f"Another process has begun {self.path}. Run the same command again.")
        with files.replacing(self.path / SECRET, durable=True) as file:
            Path(file.name).chmod(0o600)
            file.write(secret)

    def forget_secret(self) -> None:
        (self.path / SECRET).unlink(missing_ok=True)

    def finish(self, round_: int, message: str = "") -> None:
        self.write_status(Status(State.FINISHED, round_, message))
        for name in (checkpoints.PREVIOUS, ERROR):
            (self.path / name).unlink(missing_ok=True)

    @property
    def extension(self) -> "RunFolder":
        """Where the further rounds of a finished run are trained."""
        return RunFolder(self.path / _EXTENSION)

    def begin_extension(self, rounds: int) -> "RunFolder":
        """The extension, started from this run's checkpoint unless it can go on from its own."""
        extension = self.extension
        if extension.reached() >= rounds or not (extension.path / checkpoints.CURRENT).exists():
            shutil.rmtree(extension.path, ignore_errors=True)
            extension.path.mkdir()
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(self.path / checkpoints.CURRENT, extension.path)
        return extension

    def adopt_extension(self) -> None:
        """Takes over a finished extension's files. Cut short, it leaves a run that resumes."""
        self.write_status(Status(State.RUNNING, self.status().round))
        for old in (*self.path.glob(EVENTS), self.path / PERSONAL_WEIGHTS):
            old.unlink(missing_ok=True)
        order = {CONFIG: -1, STATUS: 1}  # no checkpoint may be ahead of its config's rounds
        for path in sorted(self.extension.path.iterdir(), key=lambda path: order.get(path.name, 0)):
            path.replace(self.path / path.name)
        self.extension.path.rmdir()

    def clear(self) -> None:
        """Removes a run that has no result, so that another can begin."""
        events = (path.name for path in self.path.glob(EVENTS))
        for name in (*events, *_OWN, INITIAL_WEIGHTS, CONFIG):
            (self.path / name).unlink(missing_ok=True)

    def set_aside(self) -> Path:
        """Moves a run whose settings are lost into a folder inside this one, and returns that."""
        kept = Path(tempfile.mkdtemp(prefix=f"{_SET_ASIDE}-", dir=self.path))
        shutil.rmtree(self.extension.path, ignore_errors=True)
        self.forget_secret()
        for name in (*_OWN, INITIAL_WEIGHTS, CONFIG):
            with contextlib.suppress(FileNotFoundError):
                (self.path / name).replace(kept / name)
        return kept
