"""What a study left out, and why."""

import math

from analysis.reporting.text.phrases import listed
from analysis.results.study_file import Inquiry, Role
from analysis.studies import recipes
from analysis.studies.request import Request

_RULED_OUT = {
    "local_steps": "Fewer local steps",
    "local_epochs": "Fewer local steps",
    "algorithm": "Other algorithms",
}
CUT_SHORT = "There was no time to train until the curves were flat."


def untried_remedies(request: Request) -> list[str]:
    """A sentence for the remedies that a flag rules out."""
    return [
        f"{what} were not tried, since --{name} was given. --grid={name}=... compares several."
        for name, what in _RULED_OUT.items()
        if name in request.fixed
    ]


def unfinished(request: Request, inquiry: Inquiry, *, has_limit: bool) -> str:
    """A sentence on what a study had not reached when it ended."""
    have = {entry.width_factor for entry in inquiry.entries if entry.role is Role.WIDTH}
    roles = {entry.role for entry in inquiry.entries}
    missing = []
    if widths := [str(k) for k in request.widths if math.isfinite(k) and k not in have]:
        missing.append(f"width factor {', '.join(widths)}")
    if Role.POOLED not in roles:
        missing.append("the baselines")
    if has_limit and math.inf not in have:
        missing.append("infinite width")
    remedies = {recipe.title for recipe in recipes.remedies(request, request.widths[0])}
    if untried := remedies - {entry.title for entry in inquiry.entries}:
        missing.append(("" if untried == remedies else f"{len(untried)} of ") + "the remedies")
    what = f"it reached {listed(missing)}" if missing else "it had all the runs that it could use"
    return f"The study ended before {what}. The same command goes on from here."
