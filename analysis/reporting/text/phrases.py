"""Numbers, lists and names as every sentence and table writes them."""

import math
from collections.abc import Iterable, Sequence

from analysis import ways
from analysis.inference.intervals import Interval
from analysis.results.arms import Arm
from analysis.results.question import Question
from tff_wide.metrics import Metric

MISSING = "–"


def joined(words: Sequence[str], last: str = "and") -> str:
    """Such as "1, 4 and 16"."""
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def factor(width_factor: float) -> str:
    return str(width_factor).replace("inf", "∞")


def factors(width_factors: Iterable[float]) -> str:
    """Such as "width factors 1 and 4"."""
    names = list(map(factor, width_factors))
    return f"width factor{'s' * (len(names) > 1)} {joined(names)}"


def score(value: float, metric: Metric) -> str:
    if not math.isfinite(value):
        return MISSING
    text = format(metric.scale * value, "z" + metric.form) + metric.unit
    return text.replace("-", "−", text.startswith("-"))


def number(gap: float, question: Question) -> str:
    """A gap in points or percent, with more digits for a bound under one point."""
    return format(100 * gap, "z.1f" if question.max_gap >= 0.01 else "z.2f").replace("-", "−")


def amount(gap: float, question: Question) -> str:
    """Such as "0.8 points"."""
    return f"{number(gap, question)} {question.metric.gap_unit}"


def span(gap: Interval, question: Question) -> str:
    """Such as " (0.1 to 1.5)", or nothing where there is no interval."""
    if math.isnan(gap.low):
        return ""
    return f" ({number(gap.low, question)} to {number(gap.high, question)})"


def interval(gap: Interval, question: Question) -> str:
    """Such as "0.8 points (0.1 to 1.5)"."""
    return amount(gap.value, question) + span(gap, question)


def cell(gap: Interval, question: Question) -> str:
    """`interval` without its unit, for a table."""
    return (
        number(gap.value, question) + span(gap, question) if math.isfinite(gap.value) else MISSING
    )


def shared_name(arm: Arm) -> str:
    """The name of the shared model that an arm trains, or that its personal models go on from."""
    way, run = arm.base if arm.way is ways.PERSONAL else arm.way, arm.splits[0]
    title = way.title or run.method.title
    if way in ways.MESSAGES:
        title = f"{run.method.title} {inside(title)}"
    if "prox_mu" in way.values:
        title += f" (μ = {run.settings['prox_mu']:g})"
    has_width = way is not ways.TREES and run.settings["model"] != "linear"
    return f"{title} at {factors([arm.width_factor])}" if has_width else title


def name(arm: Arm) -> str:
    """Such as "SCAFFOLD at width factor 4"."""
    if arm.way is ways.PERSONAL:
        return f"{arm.way.title} from {inside(shared_name(arm))}"
    return shared_name(arm)


def inside(name: str) -> str:
    """A name as it stands inside a sentence. One with two capitals is a proper name."""
    first = name.partition(" ")[0]
    if first == "Linear":
        return f"the {name.lower()}"
    return name[0].lower() + name[1:] if first[1:].islower() else name


def duration(minutes: float) -> str:
    """Roughly."""
    for unit, size in (("days", 1440), ("hours", 60), ("minutes", 1)):
        if minutes >= 1.5 * size:
            return f"{minutes / size:,.0f} {unit}"
    return "1 minute"
