"""What `sweep` and the preset binaries share: their flags, and running and printing sweeps."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

import analysis
from analysis.settings import Settings
from analysis.sweeps import from_flags
from analysis.sweeps.grid import expand, idle_flags
from analysis.sweeps.presets import PRESETS
from binaries.common import cli, printing
from tff_wide import machine
from tff_wide.errors import UserError
from tff_wide.storage.status import State


def sweep_flags(values: flags.FlagValues) -> None:
    text = "A setting and its values, as width_factor=1,2,4. Join the items of a list with +"
    flags.DEFINE_multi_string("grid", [], text, values)
    text = "Seeds, counted from --seed. Default: 1, or the preset's."
    flags.DEFINE_integer("seeds", None, text, lower_bound=1, flag_values=values)
    text = "Local processes, which share the cores. Default: 1, or up to 4 for a quick preset."
    flags.DEFINE_integer("workers", None, text, lower_bound=1, flag_values=values)
    text = "The address of a Dask scheduler to send the cells to."
    flags.DEFINE_string("scheduler", None, text, values)
    cli.dry_run_flag(values)


def grid(values: flags.FlagValues) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for entry in values.grid:
        name, _, listed = (part.strip() for part in entry.partition("="))
        items = [item.strip() for item in listed.split(",")]
        if not all(items):
            raise UserError(f"--grid must look like width_factor=1,2,4, not {entry!r}.")
        if name in axes or name in cli.given_settings(values):
            raise UserError(f"--grid={entry} sets {name}, which another flag sets too.")
        is_list = isinstance(getattr(Settings, name, None), tuple)
        axes[name] = [item.replace("+", ",") for item in items] if is_list else items
    cli.refuse_both_lengths({*axes, *cli.given_settings(values)})
    return axes


def preset_binary(name: str, description: str) -> cli.Main:
    """A binary that runs one of `PRESETS`. Any flag of `sweep` replaces the preset's value."""

    def preset_flag(values: flags.FlagValues) -> None:
        text = "quick runs on the embedded digits; paper holds the paper's settings"
        text += "; authors follows their code." if "authors" in PRESETS[name] else "."
        flags.DEFINE_enum("preset", "quick", list(PRESETS[name]), text, values)

    def work(values: flags.FlagValues) -> None:
        root, changes = cli.output_dir(values), cli.given_settings(values)
        if values.preset != "quick" and not values["output_dir"].present:
            root = root.with_name(f"{root.name}_{values.preset}")
        if values.preset == "quick" and not (values.workers or values.scheduler):
            values.workers = min(machine.cores(), 4)
        sweeps = from_flags.preset_sweeps(
            name, values.preset, root, changes, grid(values), values.seeds
        )
        run(sweeps, root, values)

    work.__doc__ = f"{description} A flag replaces the preset's value; defaults shown are train's."
    return cli.binary(name, preset_flag, sweep_flags, cli.settings_flags)(work)


def run(sweeps: Sequence[from_flags.Sweep], root: Path, values: flags.FlagValues) -> None:
    """Runs the sweeps and reports on `root`. Exits with status 1 if a cell did not finish."""
    workers = values.workers or 1
    cells = [c for s in sweeps for c in expand(s.settings, s.grid, s.seeds).values()]
    for sentence in idle_flags(cells, cli.given_settings(values)):
        logging.getLogger("analysis").warning(sentence)
    if values.dry_run:
        from analysis.sweeps.dry_run import plan_sweep

        options = {"workers": workers, "scheduler": values.scheduler}
        plans = [
            plan_sweep(s.settings, s.folder, grid=s.grid, seeds=s.seeds, **options) for s in sweeps
        ]
        printing.plans(plans, workers)
        return
    machine.leave_gpus_to_workers()
    failed = 0
    for sweep in sweeps:
        states = analysis.sweep(
            sweep.settings,
            sweep.folder,
            grid=sweep.grid,
            seeds=sweep.seeds,
            workers=workers,
            scheduler=values.scheduler,
            progress=True,
        )
        failed += sum(state != State.FINISHED for state in states.values())
        if sweep.predict:
            from_flags.add_predictions(sweep, states)
    printing.report(analysis.report(root))
    if failed:
        sys.exit(f"error: {failed} cell(s) did not finish. The report lists them.")
