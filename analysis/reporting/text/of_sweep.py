"""A section's results in plain sentences."""

import math
from collections.abc import Iterator, Mapping

import pandas as pd

from analysis.inference import gaps, intervals, sweep_frames
from analysis.inference.gaps import Gap
from analysis.inference.sweep_frames import interval_of
from analysis.results import arms
from analysis.results.group import QUANTITIES, Section
from analysis.results.question import MEASURES, measures_of
from tasks.wording import counted
from tff_wide.machine import format_bytes

_WHO = {"aggregate": "the aggregate", "local": "the local models"}
SIZE_NOTE = (
    "The control has clients of equal size, so any difference in size is part of the gap. "
    "--grid=shuffle_clients=false,true gives a control that keeps the sizes."
)
LIMIT_NOTE = (
    "It shows the gap that stays with no width error at all, from local steps and client sampling, "
    "at this rate and length. It is a reference, not a floor: a finite network learns features, "
    "and can beat it."
)
NAMES = QUANTITIES | {"residual_decay": "decay rate of the residual"}


def sentences(section: Section, tables: Mapping[str, pd.DataFrame], with_gaps: bool) -> list[str]:
    """What a sweep shows, from its tables by name. An answer gives the gaps in its own words."""
    found = [
        *_authors(tables["authors"]),
        *(_gaps(section) if with_gaps else ()),
        *(_limits(section) if with_gaps else ()),
        *_sizes(section),
        *_slopes(tables["slopes"]),
        *_centralized(tables["centralized"]),
    ]
    if not (
        section.has("linearization_gap") or section.has("ntk_drift") or tables["centralized"].size
    ):
        found += _costs(section, tables["costs"])
    if not tables["slopes"].size:
        found += _extremes(section, with_scores=with_gaps and not found)
    return found


def unfinished(section: Section) -> list[str]:
    if left := len(section.runs) - len(section.finished):
        return [f"{left} of {len(section.runs)} runs did not finish and are in no average."]
    return []


def targets(section: Section, table: pd.DataFrame) -> Iterator[str]:
    """For each setting of `comparisons.target_table`, when its runs reach the target."""
    if table.empty:
        return
    metric = section.metric
    goal = f"a test {metric.title} of {metric.text(table['target'].iloc[0])}"
    for (variant, split, factor), runs in table.groupby(["variant", "split", "width_factor"]):
        about, good = _about(split, variant, f"width factor {factor:g}"), runs[runs["reached"]]
        if good.empty:
            best = runs["best"].max() if metric.higher_is_better else runs["best"].min()
            yield (
                f"With {about}, training never reaches {goal} in {runs['last_round'].max()} "
                f"rounds. Its best is {metric.text(best)}."
            )
            continue
        text = f"With {about}, training reaches {goal} by round {good['round'].mean():.0f}"
        if pd.notna(traffic := good["bytes_communicated"].mean()):
            text += f", after {format_bytes(traffic)} of traffic"
        if len(good) > 1:
            text += f" (the mean of {len(good)} seeds)"
        if never := len(runs) - len(good):
            text += f"; {never} of {counted(len(runs), 'run')} never did"
        yield text + "."


def _about(split: str, *others: str) -> str:
    """Such as "the dirichlet α=0.1 split and algorithm=fedprox"."""
    return " and ".join(filter(None, (f"the {split} split", ", ".join(filter(None, others)))))


def _authors(table: pd.DataFrame) -> Iterator[str]:
    for row in table.itertuples():
        paper = f", where the paper has {100 * row.paper:.1f}%" * math.isfinite(row.paper)
        yield (
            f"With {_about(row.split, row.variant, f'width factor {row.width_factor}')}, by round "
            f"{row.rounds:,} the last client's model drops {100 * row.drop:.1f} points "
            f"({100 * row.relative:.1f}% of its IID accuracy){paper}. The aggregate loses "
            f"{100 * row.gap:.2f} points."
        )


def _gaps(section: Section) -> Iterator[str]:
    """The table of gaps has their intervals."""
    series: dict[str, list[arms.Arm]] = {}
    for (variant, split, factor), arm in arms.arms_of(section).items():
        if arm.pairs and math.isfinite(factor):
            series.setdefault(_about(split, variant), []).append(arm)
    metric = section.metric
    for about, own in series.items():
        for measure in (name for name in measures_of(metric) if name in _WHO):
            column = metric.column(MEASURES[measure])
            narrow, wide = (Gap.of(arm, metric, column) for arm in (own[0], own[-1]))
            if math.isnan(narrow.mean + wide.mean):
                continue
            text = (
                f"With {about}, the gap of {_WHO[measure]} is {_gap(narrow)} {metric.gap_unit} of "
                f"{metric.title} at width factor {narrow.width_factor}"
            )
            if len(own) > 1:
                text += f", and {_gap(wide)} at {wide.width_factor}. {_change(narrow, wide)}"
            yield text + "."


def _sizes(section: Section) -> Iterator[str]:
    controls = (pair.control for arm in arms.arms_of(section).values() for pair in arm.pairs)
    if not all(run.settings["shuffle_clients"] for run in controls):
        yield SIZE_NOTE


def _gap(gap: Gap) -> str:
    return format(100 * gap.mean, "z.2f")


def _change(narrow: Gap, wide: Gap) -> str:
    fall = gaps.rise(wide, narrow)
    if math.isnan(fall.low):
        return "One seed gives no interval"
    if fall.low > 0:
        return f"Width narrows the gap, by {fall.text(scale=100)}"
    return "Width widens the gap" if fall.high < 0 else "The change is within the noise"


def _limits(section: Section) -> Iterator[str]:
    metric = section.metric
    for (variant, split, factor), arm in arms.arms_of(section).items():
        if arm.pairs and math.isinf(factor):
            gap = _gap(Gap.of(arm, metric, metric.column()))
            yield (
                f"With {_about(split, variant)}, the gap at infinite width is {gap} "
                f"{metric.gap_unit} of {metric.title}."
            )
    clipped = any(run.settings["clip_norm"] for run in section.finished)
    unclipped = ", without the finite widths' clipping" if clipped else ""
    for kernel in sorted({run.config.limit_kernel or "" for run in section.finished} - {""}):
        yield f"Infinite width uses {kernel}{unclipped}. {LIMIT_NOTE}"


def slope_verdict(slope: intervals.Interval) -> str:
    """How an exponent's interval lies to the paper's −½."""
    if slope.high < -0.5:
        return "falling faster than n^−½"
    if slope.low > 0:
        return "growing with width"
    if slope.low > -0.5:
        return "slower than n^−½"
    return "consistent with n^−½" if slope.high < 0 else "too uncertain to tell, so add seeds"


def _slopes(table: pd.DataFrame) -> Iterator[str]:
    if table.empty:
        return
    bounded = table[table["quantity"] != "residual_decay"]
    for (variant, split), rows in bounded.groupby(["variant", "split"]):
        judged: dict[str, list[str]] = {}
        for _, row in rows.iterrows():
            slope = interval_of(row, "slope")
            verdict = slope_verdict(slope) if row["seeds"] > 1 else "exponents from one seed"
            judged.setdefault(verdict, []).append(f"{NAMES[row['quantity']]} ({slope.value:.2f})")
        for verdict, names in judged.items():
            yield f"With {_about(split, variant)}, {verdict}: {'; '.join(names)}."


def _centralized(table: pd.DataFrame) -> Iterator[str]:
    for _, row in table.iterrows():
        text = (
            f"With {row['setting']} (seed {row['seed']}), FedAvg's training loss at round "
            f"{row['round']} is {row['fedavg_train_loss']:.5g}"
        )
        if pd.notna(row.get("predicted_train_loss")):
            text += f"; the kernel predicts {row['predicted_train_loss']:.5g}"
        if pd.notna(row.get("parameter_distance")):
            text += (
                f"; centralized training has {row['centralized_train_loss']:.5g}. Their parameters "
                f"end {row['parameter_distance']:.2g} apart, after moving "
                f"{row['parameter_drift']:.2g}"
            )
        yield text + "."


def _costs(section: Section, table: pd.DataFrame) -> Iterator[str]:
    if table.empty:
        return
    for split, rows in table.groupby("split"):
        if split == "IID" and table["split"].nunique() > 1:
            continue
        winners = []
        for budget in sweep_frames.BUDGETS:
            scores = rows[f"equal_{budget}"].dropna()
            if scores.empty:  # the budget pays for no evaluated round
                continue
            best = rows.loc[scores.idxmax() if section.metric.higher_is_better else scores.idxmin()]
            who = ", ".join(filter(None, (f"width factor {best['width_factor']}", best["variant"])))
            winners.append(f"{best[f'equal_{budget}']:.3g} at equal {budget} ({who})")
        best_is = f"the best mean test {section.metric.title} is"
        yield f"With {_about(split)}, {best_is} {'; '.join(winners)}."


def _extremes(section: Section, with_scores: bool) -> Iterator[str]:
    """The narrowest against the widest, where there are too few widths or seeds for more."""
    if not section.finished:
        return
    names = {
        f"the largest {NAMES[q]}": q for q in ("ntk_drift", "linearization_gap") if section.has(q)
    }
    if with_scores:
        names[f"the final test {section.metric.title}"] = section.metric.column()
    for (variant, split), runs in section.summary.groupby(["variant", "split"]):
        for name, column in names.items():
            widths = runs["width"].astype(float).fillna(math.inf)
            means = runs[column].groupby(widths).mean().dropna()
            means = means.iloc[[0, -1]] if len(means) > 2 else means
            ends = [f"{mean:.3g} at n = {n:.0f}" for n, mean in means.items()]
            if ends:
                yield f"With {_about(split, variant)}, {name} is {' and '.join(ends)}."
