"""How the bounded quantities fall with the width: at equal rounds, and at equal loss.

At the rate η₀/n a wider network has learnt less by a given round, so it may have moved less for
that reason alone. At equal training loss it has not.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from analysis.inference import intervals
from analysis.inference.intervals import with_ends
from analysis.results.group import Section, grouped
from analysis.results.load import Run

# The quantities that Theorems 1 and 2 bound, and their companions.
QUANTITIES = {
    "model_divergence": "model divergence",
    "parameter_drift": "parameter drift",
    "client_disagreement": "client disagreement in outputs",
    "ntk_drift_absolute": "global NTK drift, absolute",
    "ntk_drift": "global NTK drift, relative",
    "local_ntk_drift_absolute": "local NTK drift, absolute",
    "local_ntk_drift": "local NTK drift, relative",
    "linearization_gap": "linearization gap",
    "local_linearization_gap": "local linearization gap",
    "width_error": "width error",
    "local_step_error": "local-step error",
    "residual_decay": "decay rate of the residual",
}


def power_laws(summary: pd.DataFrame) -> Iterator[tuple[dict[str, str], pd.DataFrame]]:
    """For each variant, split and quantity with three widths: those, and values[seed, n]."""
    for (variant, split), runs in summary.dropna(subset="width").groupby(["variant", "split"]):
        for quantity in runs.filter(QUANTITIES):
            values = runs[runs[quantity] > 0].pivot_table(quantity, "seed", "width").dropna()
            if len(values) and values.shape[1] >= 3:
                yield {"variant": variant, "split": split, "quantity": quantity}, values


def at_equal_loss(section: Section) -> pd.DataFrame:
    """As the summary, but only up to the lowest loss that all of a seed's widths reach."""
    finite, rows = [run for run in section.finished if run.config.width], []
    for (variant, split, _), runs in grouped(
        finite, lambda r: (*section.key(r)[:2], r.replicate)
    ).items():
        loss = max(run.curve("train_loss").min() for run in runs)
        names = {"variant": variant, "split": split, "seed": runs[0].seed}
        rows += [names | {"width": run.config.width} | _largest_by(run, loss) for run in runs]
    return pd.DataFrame(rows, columns=None if rows else ["variant", "split", "width"])


def _largest_by(run: Run, loss: float) -> dict[str, float]:
    """Between two measurements, each quantity is taken to move in line with the loss."""
    losses, largest = (
        run.metrics["train_loss"].cummin(),
        run.metrics.filter(QUANTITIES).fillna(0).cummax(),
    )
    first = int(np.argmax(losses <= loss))
    if not first:  # it began there
        return {}
    share = (losses[first - 1] - loss) / (losses[first - 1] - losses[first])
    return ((1 - share) * largest.iloc[first - 1] + share * largest.iloc[first]).to_dict()


def slope_table(section: Section, summary: pd.DataFrame) -> pd.DataFrame:
    """For probed runs, the log-log slope against n of each quantity's largest value."""
    if not (summary.size and (section.has("ntk_drift") or section.has("linearization_gap"))):
        return pd.DataFrame()

    def slope(name: str, values: pd.DataFrame) -> dict[str, float]:
        fitted = intervals.log_log_slope(values.columns.to_numpy(), values.to_numpy())
        return dict(zip(with_ends(name), fitted, strict=True))

    rows, by_loss = [], {tuple(n.values()): v for n, v in power_laws(at_equal_loss(section))}
    for names, values in power_laws(summary):
        narrowest, widest = np.exp(np.log(values).mean()).iloc[[0, -1]]
        row = names | {"seeds": len(values)} | slope("slope", values)
        equal = by_loss.get(tuple(names.values()))
        if equal is not None and equal.columns.equals(values.columns):  # of the same widths
            row |= slope("equal_loss_slope", equal)
        rows.append(row | {"narrowest": narrowest, "widest": widest})
    return pd.DataFrame(rows)
