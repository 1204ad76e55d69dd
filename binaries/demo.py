"""A study of the embedded digits, and the paper's story in small."""

import logging

from absl import flags

import analysis
from analysis.runs import reproduction
from analysis.runs.presets import PRESETS
from binaries.common import answering, cli, sweeping
from tff_wide import machine
from tff_wide.errors import UserError


def _preset_flag(values: flags.FlagValues) -> None:
    text = "quick runs on the embedded digits."
    flags.DEFINE_enum("preset", "quick", list(PRESETS["demo"]), text, values)


@cli.binary(
    "demo",
    _preset_flag,
    answering.study_flags(max_gap=0.03, minutes=2),
    sweeping.sweep_flags,
    cli.settings_flags,
)
def main(values: flags.FlagValues) -> None:
    """Studies the embedded digits, then runs the paper's Fig. 1 and its theory in small.

    A flag applies to all three; defaults shown are train's.
    """
    root, changes = cli.output_dir(values), cli.given_settings(values)
    if not (values.workers or values.scheduler):
        values.workers = min(machine.cores(), 4)
    sweeps = reproduction.preset_sweeps(
        "demo", values.preset, root, changes, sweeping.grid(values), values.seeds
    )
    if values.dry_run:
        print(f"First comes a study of {values.minutes:g} minutes, and then these sweeps.")
    else:
        _study(values)
    sweeping.run(sweeps, root, values)


def _study(values: flags.FlagValues) -> None:
    """The sweeps take some flags that a study does not, such as --partition=iid."""
    from analysis.studies import study

    machine.leave_gpus_to_workers()
    folder = cli.output_dir(values) / "study"
    try:
        given, options = answering.study_arguments(values)
        study.conduct(given, folder, options)
    except UserError as error:
        if any(values[name].present for name in ("max_gap", "gap_of", "metric", "minutes")):
            raise
        logging.getLogger("analysis").info("The study is left out. %s", error)
        return
    answering.show(analysis.report(folder))
    print("\nNext, the paper's experiments in small.", flush=True)


if __name__ == "__main__":
    main(None)
