"""A study of the embedded digits, and the paper's story in small."""

from pathlib import Path

from absl import flags

import analysis
from analysis.sweeps import from_flags
from analysis.sweeps.presets import PRESETS
from binaries.common import answering, cli, printing, sweeping
from tff_wide import machine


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

    A setting, --grid or --seeds replaces the preset's value, and leaves the study out unless
    --minutes is given too. Defaults shown are train's.
    """
    root, changes = cli.output_dir(values), cli.given_settings(values)
    if not (values.workers or values.scheduler):
        values.workers = min(machine.cores(), 4)
    sweeps = from_flags.preset_sweeps(
        "demo", values.preset, root, changes, sweeping.grid(values), values.seeds
    )
    asked = any(values[name].present for name in ("max_gap", "gap_of", "metric", "minutes"))
    if asked or not (changes or values.grid or values.seeds):
        _study(values, root / "study")
    sweeping.run(sweeps, root, values)


def _study(values: flags.FlagValues, folder: Path) -> None:
    if values.dry_run:
        print(f"First comes a study of {values.minutes:g} minutes, and then these sweeps.")
        return
    from analysis.studies import study

    machine.leave_gpus_to_workers()
    given, options = answering.study_arguments(values)
    study.conduct(given, folder, options)
    printing.report(analysis.report(folder))
    print("\nNext, the paper's experiments in small.", flush=True)


if __name__ == "__main__":
    main(None)
