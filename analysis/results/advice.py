"""How wide is wide enough: the smallest width whose gap is under a bound."""

import dataclasses
import math
from pathlib import Path

import pandas as pd

from analysis.results import comparisons, loading, sections, stats
from tff_wide.errors import UserError
from tff_wide.machine import format_bytes

_FEWEST_WIDTHS = 3
_FARTHEST = 32  # times the widest width tried; a power law is not to be trusted beyond


@dataclasses.dataclass(frozen=True)
class Advice:
    """The answer for one non-IID split and one choice of the other settings.

    Attributes:
        setting: The split and settings to which it applies.
        kind: measured, extrapolated or unsupported.
        width_factor: The width to use, or None if the data support none.
        interval: The 95% interval of an extrapolated width factor.
        text: The answer in a sentence or two.
    """

    setting: str
    kind: str
    width_factor: int | None
    interval: tuple[float, float] | None
    text: str


def recommend_width(
    output_dir: str | Path, max_gap: float, *, gap_of: str = "aggregate"
) -> list[Advice]:
    """Advice from a stored sweep over widths and splits. `max_gap=0.01` is one point.

    `gap_of` is aggregate, local (the clients' mean) or last_client.
    """
    check_question(max_gap, gap_of)
    groups = sections.group(loading.load_runs(output_dir))
    return [advice for section in groups for advice in advise(section, max_gap, gap_of)]


def check_question(max_gap: float | None, gap_of: str) -> None:
    if max_gap is not None and not 0 < max_gap < math.inf:
        raise UserError(f"--max_gap must be a finite number above 0, not {max_gap}.")
    if gap_of not in comparisons.MEASURES:
        raise UserError(
            f"--gap_of must be one of {', '.join(comparisons.MEASURES)}, not {gap_of!r}."
        )


def advise(section: sections.Section, max_gap: float, gap_of: str) -> list[Advice]:
    paired = comparisons.paired_gaps(section)
    if paired.empty:
        text = "The data support no width: a gap needs finished IID and non-IID runs of one seed."
        return [Advice(section.name, "unsupported", None, None, text)]
    points = "point" if max_gap == 0.01 else "points"
    unit = points if section.score == "test_accuracy" else "percent of test loss"
    goal = f"the {gap_of.replace('_', ' ')} gap under {100 * max_gap:g} {unit}"
    return [
        _advise(", ".join(filter(None, (section.name, *key))), runs, max_gap, goal)
        for key, runs in paired[paired["measure"] == gap_of].groupby(["variant", "split"])
    ]


def _advise(setting: str, runs: pd.DataFrame, max_gap: float, goal: str) -> Advice:
    for factor, seeds in runs.groupby("width_factor"):
        if (gap := stats.mean_interval(seeds["gap"])).high < max_gap:
            cost = seeds[["width", "parameters", *sections.COSTS]].mean()
            text = (
                f"Width factor {factor} (n = {cost['width']:.0f}) is the smallest tried that keeps "
                f"{goal} with 95% confidence: {gap.text(scale=100)} over {len(seeds)} seeds. "
                f"It has {cost['parameters']:,.0f} parameters, and a run costs "
                f"{format_bytes(cost['bytes_communicated'])} of traffic, "
                f"{cost['train_flops']:.2g} FLOPs and {cost['train_seconds']:.3g} s of training."
            )
            return Advice(setting, "measured", int(factor), None, text)

    none_tried = f"No tried width keeps {goal} with 95% confidence."

    def unsupported(reason: str) -> Advice:
        text = f"{none_tried} The data do not support an extrapolation: {reason}."
        return Advice(setting, "unsupported", None, None, text)

    gaps = runs.pivot_table("gap", index="seed", columns="width_factor").dropna()
    widest = gaps.columns.max()
    if len(gaps) < 2 or gaps.shape[1] < _FEWEST_WIDTHS:
        return unsupported(f"that takes {_FEWEST_WIDTHS} widths and 2 seeds that finished at each")
    if gaps[widest].mean() < max_gap:
        return unsupported(f"the mean at width factor {widest} is under it already, so add seeds")
    width = stats.crossing(gaps.columns.to_numpy(), gaps.to_numpy(), max_gap)
    if width is None:
        return unsupported("the gap does not clearly fall as a power of the width")
    if not widest < width.value <= _FARTHEST * widest:
        return unsupported(
            f"the fit points to width factor {width.value:.3g}, and is trusted only between "
            f"{widest} and {_FARTHEST * widest}"
        )
    text = (
        f"{none_tried} Extrapolated, not measured: a power law through the tried widths gets "
        f"there at width factor {math.ceil(width.value)} (95% interval "
        f"{width.low:.3g} to {width.high:.3g}). Run that width to check it."
    )
    return Advice(setting, "extrapolated", math.ceil(width.value), (width.low, width.high), text)
