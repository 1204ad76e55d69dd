"""A section's tables: as numbers for CSV files, and as people read them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from analysis.inference import sweep_frames
from analysis.reporting.text import phrases
from analysis.reporting.text.of_sweep import NAMES
from analysis.results import centralized, client_scores
from analysis.results.group import Section
from tff_wide.machine import format_bytes
from tff_wide.metrics import Metric
from tff_wide.storage.csv_files import as_text

_SETTING = ["variant", "split", "measure", "width_factor", "rate", "seeds", "seed"]


class Table(NamedTuple):
    """A table for a page, whose cells are text."""

    heading: str
    cells: pd.DataFrame


def shown(value: float, form: Callable[[float], str]) -> str:
    """A number as text, or a dash if it does not exist."""
    return form(value).replace("-", "−") if math.isfinite(value) else phrases.MISSING


def as_csv(table: pd.DataFrame) -> bytes:
    """A CSV file in which no text is run as a formula."""
    texts = {name: table[name].map(as_text) for name in table.select_dtypes(object)}
    kept = {name: column for name, column in texts.items() if column.dtype == object}
    return table.assign(**kept).to_csv(index=False).encode()


def numbers(section: Section, target: float | None) -> dict[str, pd.DataFrame]:
    """Each table by the name of its file. Those that do not apply are empty."""
    return {
        "gaps": sweep_frames.gap_table(section),
        "slopes": sweep_frames.slope_table(section),
        "centralized": centralized.centralized_table(section),
        "traffic": sweep_frames.traffic_table(section),
        "authors": sweep_frames.authors_table(section),
        "costs": sweep_frames.cost_table(section),
        "targets": sweep_frames.target_table(section, target),
        "clients": client_scores.client_table(section),
    }


def readable(name: str, table: pd.DataFrame, metric: Metric) -> Table:
    """One of `numbers` with its intervals as text, and without columns that say nothing."""
    heading, columns = _READERS[name]
    cells = table.filter(items=_SETTING).astype(str).assign(**columns(table, metric))
    cells = cells.loc[:, (cells != "").any()]
    return Table(heading, cells.rename(columns=lambda column: column.replace("_", " ")))


_Columns = dict[str, list[str]]


def _intervals(table: pd.DataFrame, column: str, form: str, scale: float = 1) -> list[str]:
    return [sweep_frames.interval_of(row, column).text(form, scale) for _, row in table.iterrows()]


def _gaps(table: pd.DataFrame, metric: Metric) -> _Columns:
    unit = ", ".join(filter(None, (metric.title, metric.unit)))
    columns = {
        f"{title} {unit}": [
            format(metric.scale * score, "z" + metric.form) for score in table[column]
        ]
        for title, column in (("IID", "iid"), ("non-IID", "non_iid"))
    }
    if metric.higher_is_better:
        columns[f"gap, {metric.gap_unit}"] = _intervals(table, "gap", ".2f", 100)
    return columns | {"relative gap, %": _intervals(table, "relative", ".2f", 100)}


def _slopes(table: pd.DataFrame, metric: Metric) -> _Columns:
    ends = {end: [f"{value:.3g}" for value in table[end]] for end in ("narrowest", "widest")}
    names = [NAMES[quantity] for quantity in table["quantity"]]
    return {"quantity": names, "slope": _intervals(table, "slope", ".2f"), **ends}


def _centralized(table: pd.DataFrame, metric: Metric) -> _Columns:
    return {
        name: [shown(v, "{:.5g}".format) if isinstance(v, float) else v for v in table[name]]
        for name in table
    }


def _costs(table: pd.DataFrame, metric: Metric) -> _Columns:
    budgets = [
        f"{row.rounds_budget:.0f} rounds; {format_bytes(row.bytes_budget)}; "
        f"{row.compute_budget:.2g} FLOPs"
        for row in table.itertuples()
    ]
    return {"budget": budgets} | {
        f"at equal {budget}": _intervals(table, f"equal_{budget}", metric.form, metric.scale)
        for budget in sweep_frames.BUDGETS
    }


def _traffic(table: pd.DataFrame, metric: Metric) -> _Columns:
    return {
        metric.title: _intervals(table, "score", metric.form, metric.scale),
        "traffic": list(map(format_bytes, table["bytes_communicated"])),
        "FLOPs": [f"{flops:.2g}" for flops in table["train_flops"]],
    }


def _authors(table: pd.DataFrame, metric: Metric) -> _Columns:
    return {
        "the paper's drop, %": [shown(drop, "{:.1f}".format) for drop in 100 * table["paper"]],
        "last client's drop, points": _intervals(table, "drop", ".1f", 100),
        "the same, relative, %": _intervals(table, "relative", ".1f", 100),
        "aggregate's gap, points": _intervals(table, "gap", ".2f", 100),
    }


def _targets(table: pd.DataFrame, metric: Metric) -> _Columns:
    return {
        "round": [f"{row.round:.0f}" if row.reached else "never" for row in table.itertuples()],
        "traffic": [shown(value, format_bytes) for value in table["bytes_communicated"]],
        f"best {metric.title}": [phrases.score(value, metric) for value in table["best"]],
    }


def _clients(table: pd.DataFrame, metric: Metric) -> _Columns:
    return {
        "client": list(table["client"]),
        "training rows": [f"{count:,.0f}" for count in table["train_examples"]],
        "test rows": [f"{count:,.0f}" for count in table["test_examples"]],
        metric.title: [phrases.score(value, metric) for value in table["score"]],
    }


_READERS = {
    "gaps": ("The gap in the final rounds, with the seeds' noise only", _gaps),
    "authors": ("Fig. 1's drop in accuracy, as its authors measure it", _authors),
    "traffic": ("The final score and its price, each with its best rate", _traffic),
    "slopes": ("Exponents of the width", _slopes),
    "centralized": ("FedAvg against centralized training", _centralized),
    "costs": ("Test score at equal cost, each with its best rate", _costs),
    "targets": ("The first evaluated round that reaches the target", _targets),
    "clients": ("The final model on each client's own test rows", _clients),
}
