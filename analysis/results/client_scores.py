"""How final models do on each client's own test rows."""

import csv
import io
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from analysis.results import arms
from analysis.results.group import Section
from analysis.results.load import Run
from analysis.results.variants import split_name
from tff_wide.metrics import Metric
from tff_wide.storage.run_folder import CLIENT_SCORES

_COUNTS = ("train_examples", "test_examples")


def client_scores(run: Run, metric: Metric) -> pd.DataFrame:
    """By client number: `name`, `train_examples`, `test_examples` and `score`.

    It is empty where the run has no whole client_scores.csv, as in format 1.
    """
    try:
        rows = csv.DictReader(io.StringIO((run.path / CLIENT_SCORES).read_text("utf-8")))
        table = [
            {"name": name, **{key: int(row[key]) for key in _COUNTS}}
            | {"score": float(row[metric.column()] or math.nan)}
            for name, row in zip(run.config.client_names, rows, strict=True)
        ]
    except (OSError, ValueError, KeyError, TypeError, csv.Error):
        table = []
    return pd.DataFrame(table)


def mean_client_scores(runs: Sequence[Run], metric: Metric) -> pd.DataFrame:
    """`client_scores`, averaged over runs. It is empty if any lacks them."""
    tables = [client_scores(run, metric) for run in runs]
    if not tables or any(table.empty for table in tables):
        return pd.DataFrame()
    means = pd.concat(tables).drop(columns="name").groupby(level=0).mean()
    return tables[0][["name"]].join(means)


def same_clients(runs: Sequence[Run]) -> bool:
    """Whether a client is the same in all these runs. A drawn split has new ones for each seed."""
    if all(run.settings["partition"] == "natural" for run in runs):
        return True
    return all(np.array_equal(run.class_counts, runs[0].class_counts) for run in runs)  # type: ignore[arg-type]


def client_table(section: Section) -> pd.DataFrame:
    """Each client's score under each setting: the mean over seeds, or else the first seed's."""
    groups = arms.grouped(
        section.finished, lambda run: (section.variant(run), split_name(run), run.width_factor)
    )
    tables = []
    for (variant, split, factor), runs in groups.items():
        if not same_clients(runs):
            runs = [min(runs, key=lambda run: run.replicate)]
        scores = mean_client_scores(runs, section.metric).rename(columns={"name": "client"})
        if not scores.empty:
            setting = {"variant": variant, "split": split, "width_factor": str(factor)}
            tables.append(
                pd.DataFrame(
                    setting | {"seeds": len({run.seed for run in runs})}, scores.index
                ).join(scores)
            )
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
