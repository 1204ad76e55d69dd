"""study.json: what a study asked and decided. Its results are in its run folders."""

import dataclasses
import math
from pathlib import Path

from analysis import ways
from tff_wide.errors import DamagedError, UserError
from tff_wide.fields import stored
from tff_wide.notices import Notice
from tff_wide.storage import files, migrate
from tff_wide.storage.config import FORMAT_VERSION, require_known_format

STUDY = "study.json"
SEARCH, RUNS = "rate_search", "trials"  # the study's two sweeps
FINAL = "final"  # its fits on all rows
REFERENCES = "references"  # models that are no run


@dataclasses.dataclass(frozen=True)
class StoredArm:
    """A way of training at one width, with its chosen rate and its runs."""

    way: str  # its id
    width_factor: float
    rounds: int
    rate: float | None
    tried: list[tuple[float, float | None]]  # each rate's validation score; None if it diverged
    cells: list[str]  # its folders under `RUNS` or `REFERENCES`, controls included
    base: str | None = None  # for personal models, the way whose model they go on from
    final: str | None = None  # of the recommended arm, its folder under `FINAL`


@dataclasses.dataclass(frozen=True)
class StoredProblem:
    """The work on one non-IID problem, which study.json calls a setting.

    Attributes:
        first_look: The seeds at which gaps were first judged, or 0 if the user fixed the seeds.
        data: What reading the data said of it.
        differences: For labels, inputs and rule, how unlike the clients are, and the control's.
        newcomers: The runs under `RUNS` that score clients which took no part.
        without_privacy: Those that repeat the recommendation with no budget.
        skipped: By a way's id, the flag that ruled it out.
        no_limit: Why infinite width was left out, if it was.
        failures: By cell, why it crashed twice.
        notes: Sentences on what else it left out.
        settled: Whether the first widths have their rates, their length and their first seeds.
        minutes_left: Unless it is complete, roughly the least and the most that the rest takes.
    """

    name: str
    first_look: int
    data: list[str]
    warnings: list[Notice]
    differences: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    rounds: int = 0
    arms: list[StoredArm] = dataclasses.field(default_factory=list)
    newcomers: list[str] = dataclasses.field(default_factory=list)
    without_privacy: list[str] = dataclasses.field(default_factory=list)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    no_limit: str = ""
    failures: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    settled: bool = False
    complete: bool = False
    minutes_left: list[float] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class StoredStudy:
    """The content of study.json. No answer depends on `minutes`, `output_dir` or `machines`."""

    max_gap: float
    metric: str
    gap_of: str
    task: str  # classification or regression
    minutes: float  # that the last call was given
    flags: list[str]  # the settings that the user gave
    grid: list[str]  # their --grid, --seeds and --max_rounds
    output_dir: str  # as the user spelt it
    settings: list[StoredProblem] = dataclasses.field(default_factory=list)
    folds: int = 1  # that the study chose, where the user gave none
    machines: list[str] = dataclasses.field(default_factory=list)  # --workers or --scheduler

    @property
    def asked(self) -> tuple[object, ...]:
        """All that the user said and on which the answer depends."""
        return self.max_gap, self.metric, self.gap_of, sorted(self.flags), sorted(self.grid)

    def write(self, folder: Path) -> None:
        """Writes study.json, unless it holds this already."""
        content = dataclasses.asdict(self)
        for arm in (arm for setting in content["settings"] for arm in setting["arms"]):
            arm["width_factor"] = stored(arm["width_factor"])
        if read_study(folder) != self:
            files.write_json(folder / STUDY, {"format_version": FORMAT_VERSION, **content})


def read_study(folder: Path) -> StoredStudy | None:
    """Returns a folder's study.json, or None if it has none that is whole and ours."""
    try:
        content = migrate.study(files.read_json(folder / STUDY))
        require_known_format(folder / STUDY, content)
        del content["format_version"]
        return StoredStudy(**content | {"settings": list(map(_problem, content["settings"]))})
    except (OSError, DamagedError, KeyError, TypeError, ValueError):
        return None


def delivered_run(folder: Path) -> Path:
    """The folder of a study's recommended model, as fitted on all rows."""
    if not (study := read_study(folder)):
        raise UserError(f"{folder / STUDY} is damaged. Run the same study again to restore it.")
    finals = {p.name: folder / FINAL / a.final for p in study.settings for a in p.arms if a.final}
    if not all(problem.complete for problem in study.settings):
        raise UserError(
            f"The study in {folder} is unfinished, so it has no model yet. Run its command again, "
            "with more --minutes.",
            "unfinished",
        )
    if not finals:
        raise UserError(
            f"The study in {folder} has fitted no model on all rows. If its report recommends one, "
            f"run its command again. Or give one of its runs, under {folder / RUNS}."
        )
    if len(study.settings) > 1:
        choices = "; ".join(f"{path} for {name}" for name, path in finals.items())
        raise UserError(f"The study in {folder} has a model for each setting. Give one: {choices}.")
    return next(iter(finals.values()))


def _problem(content: files.Json) -> StoredProblem:
    arms = []
    for arm in content["arms"]:
        factor = math.inf if arm["width_factor"] == "inf" else arm["width_factor"]
        read = {"way": ways.WAYS[arm["way"]].id, "width_factor": factor}
        arms.append(StoredArm(**arm | read | {"tried": list(map(tuple, arm["tried"]))}))
    warnings = [Notice(**warning) for warning in content["warnings"]]
    return StoredProblem(**content | {"arms": arms, "warnings": warnings})
