"""A study of the embedded digits, and the paper's story in small."""

from pathlib import Path

from absl import flags

from analysis.sweeps import from_flags
from analysis.sweeps.presets import PRESETS
from binaries.common import answering, cli, sweeping
from tff_wide import machine

_QUESTION = (
    "width_factor=1,8",
    "rounds=50",
    "algorithm=fedavg",
    "local_steps=5",
    "message=weights",
)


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
        print(f"First comes a study of up to {values.minutes:g} minutes, and then these sweeps.")
        return
    # A question that is small enough for a slow machine, where no flag asks another.
    given = {*cli.given_settings(values), *sweeping.grid(values)}
    given |= {"rounds"} if values.max_rounds else set()
    given |= {"local_steps"} if "local_epochs" in given else set()
    own = [axis for axis in _QUESTION if axis.partition("=")[0] not in given]
    before, values.grid = values.grid, [*values.grid, *own]
    answering.run_study(values, folder)
    values.grid = before
    print("\nNext, the paper's experiments in small.", flush=True)


if __name__ == "__main__":
    main(None)
