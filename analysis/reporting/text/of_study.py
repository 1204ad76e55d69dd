"""What a study says of itself: its stages, what it left out, and that it is unfinished."""

import math
from collections.abc import Sequence
from pathlib import Path

from analysis import ways
from analysis.reporting.text import phrases
from analysis.results.study_file import StoredSetting
from tasks.wording import counted

RARE_LABEL = "One class has nearly all the rows, so the study judges by --metric=auc, not accuracy."
_RULED_OUT = {"algorithm": "Other algorithms", "message": "Other messages"}
_RULED_OUT["personalize"] = "Personal models"


def searching(width_factor: float, rounds: int, free: bool) -> str:
    doing = "Searching the rate" if free else "Trying the given rate"
    return f"{doing} at {phrases.factors([width_factor])}, over {rounds} rounds."


def measuring(width_factor: float, rounds: int, seeds: int) -> str:
    at = phrases.factors([width_factor])
    return f"Measuring the gap at {at} on {counted(seeds, 'seed')}, over {rounds} rounds."


def trying(way: ways.Way, algorithm: str) -> str:
    return f"Trying {phrases.inside(way.title or algorithm)}."


def refused(way: ways.Way, reason: str) -> str:
    return f"{way.title} was not tried. {reason}"


def kept(folder: Path) -> str:
    return f"This folder's study had other flags. Its answer and report are kept in {folder}."


def forecast(totals: Sequence[tuple[int, float]]) -> str:
    """From the runs and minutes of the least, the most, and the most with wider widths."""
    least, most, wider = (
        f"{runs:,} runs in {phrases.duration(minutes)}" for runs, minutes in totals
    )
    text = f"The whole study takes at least {least} here, and at most {most}."
    if wider != most:
        text += f" If the gap is still falling it adds wider widths, up to {wider}."
    return text


def unfinished(stored: StoredSetting | None) -> str:
    """The headline of a study that has runs left, or nothing."""
    if stored is None or stored.complete:
        return ""
    text = "This study is unfinished, so its answer may change."
    if stored.failures:
        cell, why = next(iter(stored.failures.items()))
        count = counted(len(stored.failures), "run")
        return f"{text} {count} crashed twice, and nothing is decided from a crash. {cell}: {why}"
    if not stored.minutes_left:
        return text
    least, most = map(phrases.duration, stored.minutes_left)
    rest = f"about {least}" if least == most else f"at least {least} and at most about {most}"
    return f"{text} On this machine the rest takes {rest}."


def minutes_to_finish(stored: StoredSetting, last: float) -> int:
    """For the next command. A study stops when it is complete, so too many cost nothing."""
    least, most = stored.minutes_left or (last, last)
    return math.ceil(max(min(most, 10 * least), 2 * last)) + 1


def notes(stored: StoredSetting) -> list[str]:
    """What was left out, and why."""
    by_flag: dict[str, list[str]] = {}
    for way, flag in stored.skipped.items():
        by_flag.setdefault(flag, []).append(way)
    found = [
        "The test rows are of clients that no training row has, so no model of a client's own was "
        "tried."
        if flag == "group_column"
        else f"{_RULED_OUT.get(flag, 'Fewer local steps')} were not tried, since --{flag} was "
        f"given. --grid={flag}=... compares several."
        for flag in by_flag
    ]
    if stored.no_limit:
        found.append(f"Infinite width was skipped: {stored.no_limit.rstrip('.')}.")
    return [*stored.notes, *found]
