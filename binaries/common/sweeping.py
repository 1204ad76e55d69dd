"""What `sweep` and the preset binaries share: their flags, and running or planning sweeps."""

import itertools
import math
import re
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

import analysis
from analysis.sweeps import from_flags
from analysis.sweeps.grid import DEFAULTS, expand, warn_of_idle_flags
from analysis.sweeps.presets import PRESETS
from binaries.common import answering, cli
from tff_wide import machine
from tff_wide.errors import UserError
from tff_wide.storage.run_folder import State

if TYPE_CHECKING:
    from analysis.sweeps.dry_run import Row


def sweep_flags(values: flags.FlagValues) -> None:
    text = "A setting and its values, as width_factor=1,2,4, or one of --model_args, as "
    text += "model.depth=1,3. Join the items of a list with +"
    flags.DEFINE_multi_string("grid", [], text, values)
    text = "Seeds, counted from --seed. Default: 1, or the preset's."
    flags.DEFINE_integer("seeds", None, text, lower_bound=1, flag_values=values)
    text = "Local processes, which share the cores. Default: 1, or up to 4 for a quick preset."
    flags.DEFINE_integer("workers", None, text, lower_bound=1, flag_values=values)
    text = "The address of a Dask scheduler to send the cells to."
    flags.DEFINE_string("scheduler", None, text, values)
    cli.dry_run_flag(values)


def grid(values: flags.FlagValues) -> dict[str, list[str]]:
    """Returns the axes of --grid, with each value as its own flag would have it."""
    axes: dict[str, list[str]] = {}
    given = cli.given_settings(values)
    for entry in values.grid:
        name, _, listed = (part.strip() for part in entry.partition("="))
        comma = r",(?![^\[(]*[\])])" if name.startswith(("model.", "model_args")) else ","
        items = [item.strip() for item in re.split(comma, listed)]  # outside any brackets
        if not all(items):
            raise UserError(f"--grid must look like width_factor=1,2,4, not {entry!r}.")
        if name in axes or name in given:
            raise UserError(f"--grid={entry} sets {name}, which another flag sets too.")
        if isinstance(DEFAULTS.get(name), tuple):
            items = [item.replace("+", ",") for item in items]
        axes[name] = (
            [re.sub(r"\+(?=\w+:)", ",", i) for i in items] if name == "model_args" else items
        )
    cli.refuse_both_lengths({*axes, *given})
    return axes


def preset_flag(name: str) -> cli.Define:
    text = "quick runs on the embedded digits, and any other has the paper's settings."
    text += " authors follows their code." * ("authors" in PRESETS[name])
    return lambda values: flags.DEFINE_enum("preset", "quick", list(PRESETS[name]), text, values)


def preset_sweeps(name: str, values: flags.FlagValues) -> tuple[list[from_flags.Sweep], Path]:
    """Returns a preset's sweeps as the flags change them, and the folder that holds them all."""
    root, changes = cli.output_dir(values), cli.given_settings(values)
    if values.preset != "quick" and not values["output_dir"].present:
        root = root.with_name(f"{root.name}_{values.preset}")
    if values.preset == "quick" and not (values.workers or values.scheduler):
        values.workers = min(machine.cores(), 4)
    options = changes, grid(values), values.seeds
    return from_flags.preset_sweeps(name, values.preset, root, *options), root


def preset_binary(name: str, description: str) -> cli.Main:
    """Returns a binary that runs one of `PRESETS`."""

    def work(values: flags.FlagValues) -> None:
        run(*preset_sweeps(name, values), values)

    work.__doc__ = f"{description} A flag replaces the preset's value; defaults shown are train's."
    return cli.binary(name, preset_flag(name), sweep_flags, cli.settings_flags)(work)


def run(sweeps: Sequence[from_flags.Sweep], root: Path, values: flags.FlagValues) -> None:
    """Runs the sweeps and reports on `root`. Exits with status 1 if a cell did not finish."""
    from analysis.sweeps import dry_run
    from analysis.sweeps.sweep import run_cells
    from analysis.workers.pool import open_pool

    workers, grids = values.workers or 1, [expand(s.settings, s.grid, s.seeds) for s in sweeps]
    given = {*cli.given_settings(values), *grid(values)}
    warn_of_idle_flags([cell for cells in grids for cell in cells.values()], given)
    rows, failed = [], 0
    if not values.dry_run:
        machine.leave_gpus_to_workers()
    with open_pool(workers, values.scheduler) as pool:
        for sweep, cells in zip(sweeps, grids, strict=True):
            if values.dry_run:
                share = machine.thread_share(workers)
                cells = {name: c.replace(threads=c.threads or share) for name, c in cells.items()}
                rows += dry_run.plan_runs(cells, sweep.folder, as_sweep=True)
                continue
            states = run_cells(cells, sweep.folder, pool, progress=True)
            expected = (State.FINISHED, *[State.DIVERGED] * sweep.may_diverge)
            failed += sum(state not in expected for state in states.values())
            if sweep.predict:
                from_flags.add_predictions(sweep.folder, states)
    if values.dry_run:
        return print_plan(rows, workers)
    answering.print_report(analysis.report(root))
    if failed:
        sys.exit(f"error: {failed} cell(s) did not finish. The report lists them.")


def print_plan(rows: Sequence["Row"], workers: int) -> None:
    """Prints a dry run. If no run with work left would start, that is an error."""
    size, width = machine.format_bytes, max(len(row.cell) for row in rows)
    line = f"{{:{width}}}  {{:>9}}  {{:>17}}  {{:>10}}  {{:>8}}".format
    print(line("cell", "state", "parameters", "memory", "time"))
    for cell, state, parameters, memory, seconds, _ in rows:
        print(line(cell, state, f"{parameters:,}", size(memory), _duration(seconds)))
    left = [row for row in rows if not math.isnan(row.seconds)]
    fitting = [row for row in left if not row.refusal]
    times = [row.seconds for row in fitting]
    time = _duration(max([sum(times) / min(workers, machine.cores()), *times]))
    print(f"{len(left)} of {len(rows)} to run, in roughly {time} on this machine.")
    if refusals := [row.refusal for row in left if row.refusal]:
        print(f"{len(refusals)} would be refused:")
        for refusal in dict.fromkeys(refusals):
            print(
                textwrap.fill(f"- {refusal}", 100, subsequent_indent="  ", break_on_hyphens=False)
            )
        if not fitting:
            raise UserError(refusals[0])
    largest = sorted((row.memory for row in fitting), reverse=True)[:workers]
    if sum(largest) > (limit := machine.memory_limit()):
        fit = sum(together <= limit for together in itertools.accumulate(largest))
        print(
            f"With --workers={workers} the largest cells need {size(sum(largest))} at once, and "
            f"the limit is {size(limit)}. Use --workers={fit}."
        )


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return "-" if math.isnan(seconds) else f"{seconds:.0f} s"
