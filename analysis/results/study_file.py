"""study.json: what a study asked and decided. Its results are in its run folders."""

import dataclasses
import math
from pathlib import Path

from analysis import ways
from tff_wide.errors import DamagedError
from tff_wide.fields import stored
from tff_wide.storage import files
from tff_wide.storage.config import FORMAT_VERSION, require_known_format
from tff_wide.storage.files import Json

STUDY = "study.json"
SEARCH, RUNS = "rate_search", "trials"  # the study's two sweeps
REFERENCES = "references"  # models that are no run

_FORMAT_2_WAYS = {"width": "own", "pooled": "pooled", "alone": "alone"}
_FORMAT_2_WAYS |= {"SCAFFOLD": "scaffold", "FedProx": "fedprox"}


@dataclasses.dataclass(frozen=True)
class StoredArm:
    """A way of training at one width, with its chosen rate and its runs.

    Attributes:
        way: Its id.
        rounds: The length of its runs.
        tried: Each rate that was tried, with its last validation score; None if it diverged.
        cells: Its folders under `RUNS` or `REFERENCES`. The user's own way has controls too.
        base: For personal models, the id of the way whose model they go on from.
    """

    way: str
    width_factor: float
    rounds: int
    rate: float | None
    tried: list[tuple[float, float | None]]
    cells: list[str]
    base: str | None = None


@dataclasses.dataclass(frozen=True)
class StoredSetting:
    """The work on one non-IID setting.

    Attributes:
        first_look: The seeds at which gaps were first judged, or 0 if the user fixed the seeds.
        data: What reading the data said of it.
        warnings: What a reader must know about the data.
        differences: For labels, inputs and rule, how unlike the clients are, and the control's.
        skipped: By a way's id, the flag that ruled it out.
        no_limit: Why infinite width was left out, if it was.
        failures: By cell, why it crashed twice.
        notes: Sentences on what else it left out.
        settled: Whether the first widths have their rates, their length and their first seeds.
        complete: Whether nothing is left to run.
        minutes_left: If something is, roughly the least and the most that it takes.
    """

    name: str
    first_look: int
    data: list[str]
    warnings: list[str]
    differences: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    rounds: int = 0
    arms: list[StoredArm] = dataclasses.field(default_factory=list)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    no_limit: str = ""
    failures: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    settled: bool = False
    complete: bool = False
    minutes_left: list[float] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class StoredStudy:
    """The content of study.json.

    Attributes:
        task: classification or regression.
        minutes: The time that the last call was given.
        flags: The settings that the user gave, as flags.
        grid: The --grid, --seeds and --max_rounds that the user gave, as flags.
        output_dir: The folder, as the user spelt it.
        folds: How many the study chose where the user gave none.
        machines: The --workers or --scheduler of the last call, on which no answer depends.
    """

    max_gap: float
    metric: str
    gap_of: str
    task: str
    minutes: float
    flags: list[str]
    grid: list[str]
    output_dir: str
    settings: list[StoredSetting] = dataclasses.field(default_factory=list)
    folds: int = 1
    machines: list[str] = dataclasses.field(default_factory=list)

    @property
    def asked(self) -> tuple[object, ...]:
        """All that the user said and on which the answer depends."""
        return self.max_gap, self.metric, self.gap_of, self.flags, self.grid

    def write(self, folder: Path) -> None:
        """Writes study.json, unless it holds this already."""
        content = dataclasses.asdict(self)
        for arm in (arm for setting in content["settings"] for arm in setting["arms"]):
            arm["width_factor"] = stored(arm["width_factor"])
        if read_study(folder) != self:
            files.write_json(folder / STUDY, {"format_version": FORMAT_VERSION, **content})


def read_study(folder: Path) -> StoredStudy | None:
    """A folder's study.json, or None if it has none that is whole and ours."""
    try:
        content = files.read_json(folder / STUDY)
        if "inquiries" in content:
            content["settings"] = list(map(_from_format_2, content.pop("inquiries")))
        settings = [
            StoredSetting(**setting | {"arms": list(map(_arm, setting["arms"]))})
            for setting in content["settings"]
        ]
        require_known_format(folder / STUDY, content)
        del content["format_version"]
        return StoredStudy(**content | {"settings": settings})
    except (OSError, DamagedError, KeyError, TypeError, ValueError):
        return None


def _arm(content: Json) -> StoredArm:
    factor = math.inf if content["width_factor"] == "inf" else content["width_factor"]
    read = {"way": ways.WAYS[content["way"]].id, "width_factor": factor}
    return StoredArm(**content | read | {"tried": list(map(tuple, content["tried"]))})


def _from_format_2(old: Json) -> Json:
    """That format named a remedy by its title, and judged whatever runs it had."""

    def arm(entry: Json) -> Json:
        role, title = entry.pop("role"), entry.pop("title")
        return entry | {"way": _FORMAT_2_WAYS.get(title if role == "remedy" else role, "one_step")}

    kept = {name: old[name] for name in ("data", "warnings", "rounds", "notes", "complete")}
    return kept | {
        "name": old["setting"],
        "first_look": 3 if old["adaptive"] else 0,
        "arms": list(map(arm, old["entries"])),
        "settled": bool(old["entries"]),
    }
