"""study.json: what a study asked and decided. Its results are in its run folders."""

import dataclasses
import enum
import math
from pathlib import Path
from typing import Self

from tff_wide.errors import DamagedError
from tff_wide.fields import stored
from tff_wide.storage import files
from tff_wide.storage.config import FORMAT_VERSION, require_known_format
from tff_wide.storage.files import Json

RECORD = "study.json"
SEARCH, RUNS = "rate_search", "trials"  # the study's two sweeps


class Role(enum.StrEnum):
    WIDTH = "width"
    POOLED = "pooled"
    ALONE = "alone"
    REMEDY = "remedy"


@dataclasses.dataclass
class Entry:
    """One way of training at one width, with its chosen rate and its runs.

    Attributes:
        title: Its name in a report.
        rounds: The length of its runs.
        tried: Each rate that was tried, with its validation score; None if it diverged.
        cells: The folders of its runs under `RUNS`. Those of a width include its controls.
    """

    role: Role
    title: str
    width_factor: float
    rounds: int
    rate: float
    tried: list[tuple[float, float | None]]
    cells: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def from_json(cls, content: Json) -> Self:
        entry = cls(**content)
        width = math.inf if content["width_factor"] == "inf" else entry.width_factor
        tried = [(rate, score) for rate, score in entry.tried]
        return dataclasses.replace(entry, role=Role(entry.role), width_factor=width, tried=tried)


@dataclasses.dataclass
class Inquiry:
    """The work on one non-IID setting.

    Attributes:
        setting: Its name.
        adaptive: Whether the results decide how many seeds there are.
        data: Sentences on the data and on how unlike its clients are.
        warnings: What a reader must know about the data.
        rounds: The length of its runs, or 0 before that is settled.
        search_seeds: How many seeds score each rate.
        notes: What was left out or changed, and why.
        complete: Whether more minutes would add nothing.
    """

    setting: str
    adaptive: bool
    data: list[str]
    warnings: list[str]
    rounds: int = 0
    search_seeds: int = 1
    entries: list[Entry] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    complete: bool = False


@dataclasses.dataclass
class StudyRecord:
    """The content of study.json.

    Attributes:
        task: classification or regression.
        minutes: The time that the last call was given.
        flags: The settings that the user gave, as flags.
        grid: The --grid and --seeds that the user gave, as flags.
        output_dir: The folder, as the user spelt it.
    """

    max_gap: float
    metric: str
    gap_of: str
    task: str
    minutes: float
    flags: list[str]
    grid: list[str]
    output_dir: str
    inquiries: list[Inquiry]

    def write(self, folder: Path) -> None:
        """Writes study.json, unless it holds this already."""
        content = dataclasses.asdict(self)
        for inquiry in content["inquiries"]:
            for entry in inquiry["entries"]:
                entry["width_factor"] = stored(entry["width_factor"])
        if not (folder / RECORD).exists() or read_record(folder) != self:
            files.write_json(folder / RECORD, {"format_version": FORMAT_VERSION, **content})


def read_record(folder: Path) -> StudyRecord | None:
    """A folder's study.json, or None if it has none that is whole and ours."""
    try:
        content = files.read_json(folder / RECORD)
        inquiries = [
            Inquiry(**inquiry | {"entries": list(map(Entry.from_json, inquiry["entries"]))})
            for inquiry in content["inquiries"]
        ]
        require_known_format(folder / RECORD, content)
        del content["format_version"]
        return StudyRecord(**content | {"inquiries": inquiries})
    except (OSError, DamagedError, KeyError, TypeError, ValueError):
        return None
