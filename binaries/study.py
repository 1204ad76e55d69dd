"""From data and a model to an answer."""

from pathlib import Path
from typing import Any

from absl import flags

import analysis
from analysis.sweeps import from_flags
from analysis.sweeps.grid import Grid
from binaries.common import answering, cli, sweeping
from tff_wide import machine


def study_flags(*, max_gap: float, minutes: float) -> cli.Define:
    """Returns the flags of a study, with these defaults."""

    def define(values: flags.FlagValues) -> None:
        answering.question_flags(values, max_gap)
        text = "The time for the study. Started again, it goes on from where it was."
        flags.DEFINE_float("minutes", minutes, text, flag_values=values)
        text = "The longest runs that a study may choose. Default: 400."
        flags.DEFINE_integer("max_rounds", None, text, lower_bound=1, flag_values=values)
        sweeping.sweep_flags(values)
        cli.settings_flags(values)

    return define


def run_study(values: flags.FlagValues, folder: str | Path, grid: Grid) -> None:
    """Studies what the flags and the grid ask, and prints the answer or a forecast."""
    from analysis.studies import request, study

    # A flag fixes its setting even at the default value, which only a grid can say in Python.
    changes = cli.given_settings(values)
    grid = {**grid, **{k: [changes.pop(k)] for k in sorted(request.DECIDED & changes.keys())}}
    others = {name: axis for name, axis in grid.items() if name != "width_factor"}
    sweep = from_flags.make_sweep(changes, Path(folder), others, 1)
    grid = {**sweep.grid, **grid}
    asked: dict[str, Any] = {name: values[name].value for name in ("max_gap", "metric", "gap_of")}
    if values.dry_run:
        given = request.Given(sweep.settings, grid, values.seeds, values.max_rounds)
        workers = study.worker_count(values.workers, values.scheduler)
        rows, forecast = study.rehearse(given, cli.output_dir(values), workers, **asked)
        sweeping.print_plan(rows, workers)
        print(f"Those are the first gaps. {forecast}")
        return
    machine.leave_gpus_to_workers()
    for name in ("minutes", "seeds", "workers", "scheduler", "max_rounds"):
        asked[name] = values[name].value
    answering.print_report(analysis.study(sweep.settings, folder, grid=grid, **asked))


def _own_defaults(values: flags.FlagValues) -> None:
    values["seeds"].help = "Seeds, counted from --seed. Default: as many as the answer needs."
    values["workers"].help = "Local processes. Default: one for each core, up to 8."
    values["threads"].help = "CPU threads of each run. Default: 1, on any machine."
    values["dry_run"].help = "Time a few rounds, and forecast the study's runs and minutes."


@cli.binary("study", study_flags(max_gap=0.01, minutes=10), _own_defaults)
def main(values: flags.FlagValues) -> None:
    """Finds which model each client should use, and how much of the non-IID gap width removes.

    What a flag gives is fixed. Otherwise it tries solved models and width factors 1, 4, 16 and
    inf, searches the rates and the rounds, takes 5 folds of a small table, and splits by the data's
    client ids or else by dirichlet; the defaults shown for those flags are train's.
    """
    run_study(values, values.output_dir, sweeping.grid(values))


if __name__ == "__main__":
    main(None)
