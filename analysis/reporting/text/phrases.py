"""Numbers, lists and names as every sentence and table writes them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from analysis import ways
from analysis.inference.intervals import Interval
from analysis.results.arms import Arm
from analysis.results.load import Run
from analysis.results.question import Question
from tff_wide.metrics import Metric

MISSING = "–"
_FAMILIES = {"fnn": "FNN", "cnn": "CNN", "resnet": "ResNet"}


def shown(value: float, form: Callable[[float], str]) -> str:
    """A number as text, or a dash if it does not exist."""
    text = form(value) if math.isfinite(value) else MISSING
    return "−" + text[1:] if text.startswith("-") else text


def bracketed(estimate: Interval, form: Callable[[float], str], unit: str = "") -> str:
    """Such as "0.8 points (0.1 to 1.5)", without the brackets where there is no interval."""
    value, low, high = (shown(number, form) for number in estimate)
    return value + unit + ("" if math.isnan(estimate.low) else f" ({low} to {high})")


class Units(NamedTuple):
    """Writes a metric's scores, and its gaps with so many decimals."""

    metric: Metric
    decimals: int = 2

    @classmethod
    def of(cls, question: Question) -> "Units":
        return cls(question.metric, 1 if question.max_gap >= 0.01 else 2)

    def score(self, value: float) -> str:
        metric = self.metric
        return shown(metric.scale * value, lambda score: f"{score:z{metric.form}}{metric.unit}")

    def number(self, gap: float) -> str:
        return shown(100 * gap, f"{{:z.{self.decimals}f}}".format)

    def amount(self, gap: float) -> str:
        return f"{self.number(gap)} {self.metric.gap_unit}"

    def gain(self, gap: Interval) -> Interval:
        """A gain as people say it. For a loss, it is the fall from the rival's."""
        if self.metric.higher_is_better:
            return gap
        return Interval(*(1 - 1 / (1 + rise) if rise != -1 else -math.inf for rise in gap))

    def interval(self, gap: Interval) -> str:
        return bracketed(gap, self.number, f" {self.metric.gap_unit}")


def quantity(value: float) -> str:
    """A number in the data's own units, to three digits or as a whole number."""
    return shown(value, ("{:,.0f}" if 100 <= value < 1e12 else "{:.3g}").format)


def joined(words: Sequence[str]) -> str:
    """Such as "1, 4 and 16"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def factors(width_factors: Iterable[float]) -> str:
    """Such as "width factors 1 and 4"."""
    names = [str(factor).replace("inf", "∞") for factor in width_factors]
    return f"width factor{'s' * (len(names) > 1)} {joined(names)}"


def network(runs: Sequence[Run]) -> str:
    """The model of some runs of one width: by the paper's name, such as FNN16, if it has one."""
    run, models = runs[0], {run.settings["model"] for run in runs}
    if models == {"linear"}:
        return "linear model"
    if math.isinf(run.width_factor):
        return "infinite width"
    family = _FAMILIES.get(run.settings["model"]) if len(models) == 1 else None
    size = f", n = {run.config.width}" * (len({run.config.width for run in runs}) == 1)
    return f"{family or 'width factor '}{run.width_factor}{size}"


def part(reference: str) -> str:
    """A part's name, such as "median" for `median`, `mine.py:median` or the object `<median>`."""
    return reference.rpartition(":")[2].strip("<>")


def title(run: Run) -> str:
    """A run's algorithm, with any other aggregator than the mean."""
    aggregator = part(run.settings["aggregator"])
    return run.config.title + (f" with {aggregator}" if aggregator != "mean" else "")


def shared_name(arm: Arm) -> str:
    """The name of the shared model that an arm trains, or that its personal models go on from."""
    way, run = arm.base if arm.way is ways.PERSONAL else arm.way, arm.splits[0]
    text = f"{title(run)} {inside(way.title)}" if way in ways.MESSAGES else way.title or title(run)
    if "prox_mu" in way.values:
        text += f" (μ = {run.settings['prox_mu']:g})"
    has_width = way is not ways.TREES and not way.solves and run.settings["model"] != "linear"
    return f"{text} at {factors([arm.width_factor])}" if has_width else text


def name(arm: Arm) -> str:
    """Such as "SCAFFOLD at width factor 4"."""
    is_personal = arm.way is ways.PERSONAL
    return f"{arm.way.title} from {inside(shared_name(arm))}" if is_personal else shared_name(arm)


def inside(name: str) -> str:
    """A name as it stands inside a sentence. Only a way's title is no proper name."""
    if name in (way.title for way in (ways.LINEAR, *ways.SOLVED_LINEAR)):
        return f"the {name.lower()}"
    is_a_way = name.startswith(tuple(way.title for way in ways.WAYS.values() if way.title))
    return name[0].lower() + name[1:] if is_a_way else name


def duration(minutes: float) -> str:
    """Such as "3 hours"."""
    for unit, size in (("days", 1440), ("hours", 60), ("minutes", 1)):
        if minutes >= 1.5 * size:
            return f"{minutes / size:,.0f} {unit}"
    return "1 minute"
