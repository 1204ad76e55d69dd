"""What a study says while it runs."""  # MOVED

from collections.abc import Sequence
from pathlib import Path

from analysis import ways
from analysis.reporting.text import phrases
from tasks.wording import counted

RARE_LABEL = "One class has nearly all the rows, so the study judges by --metric=auc, not accuracy."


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
