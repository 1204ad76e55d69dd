"""What `study`, `demo` and `report` share: the flags of a question, and printing its answer."""

from pathlib import Path
from typing import Any

from absl import flags

import analysis
from binaries.common import cli, printing, sweeping
from tff_wide import machine
from tff_wide.metrics import METRICS


def question_flags(values: flags.FlagValues, max_gap: float | None = None) -> None:
    """The flags that say what is asked. `max_gap` is that flag's default."""
    text = "Name the smallest width whose gap is under this; 0.01 is one point."
    flags.DEFINE_float("max_gap", max_gap, text, flag_values=values)
    text = "Whose gap --max_gap bounds: aggregate, local or last_client. A study keeps its own."
    flags.DEFINE_string("gap_of", "aggregate", text, values)
    text = f"The score: {', '.join(METRICS)}. Default: accuracy, or the loss for regression."
    flags.DEFINE_string("metric", None, text, values)


def study_flags(*, max_gap: float, minutes: float) -> cli.Define:
    """The flags of a study, with these defaults."""

    def define(values: flags.FlagValues) -> None:
        question_flags(values, max_gap)
        text = "The time for the study. Started again, it goes on from where it was."
        flags.DEFINE_float("minutes", minutes, text, flag_values=values)
        text = "The longest runs that a study may choose. Default: 400."
        flags.DEFINE_integer("max_rounds", None, text, lower_bound=1, flag_values=values)

    return define


def run_study(values: flags.FlagValues, folder: str | Path) -> None:
    """Studies what the flags ask, and prints the answer. `--dry_run` prints a forecast."""
    from analysis.studies.request import DECIDED, Given
    from analysis.sweeps import from_flags

    # A flag fixes its setting even at the default value, which only a grid can say in Python.
    changes, grid = cli.given_settings(values), sweeping.grid(values)
    grid |= {name: [changes.pop(name)] for name in sorted(DECIDED & changes.keys())}
    others = {name: axis for name, axis in grid.items() if name != "width_factor"}
    sweep = from_flags.make_sweep(changes, Path(folder), others, 1)
    grids = {**sweep.grid, **grid}
    asked: dict[str, Any] = {k: values[k].value for k in ("max_gap", "metric", "gap_of")}
    if values.dry_run:
        from analysis.reporting.text import of_study
        from analysis.studies import rehearsal, study

        given = Given(sweep.settings, grids, values.seeds, values.max_rounds)
        workers = study.worker_count(values.workers, values.scheduler)
        first_runs, forecasts = rehearsal.rehearse(given, cli.output_dir(values), workers, **asked)
        printing.plan(first_runs, workers)
        if forecasts:
            print(f"Those are the first gaps. {of_study.forecast(forecasts)}")
        return
    machine.leave_gpus_to_workers()
    asked |= {
        k: values[k].value for k in ("minutes", "seeds", "workers", "scheduler", "max_rounds")
    }
    printing.report(analysis.study(sweep.settings, folder, grid=grids, **asked))
