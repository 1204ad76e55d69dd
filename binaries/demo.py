"""A study of the embedded digits, and the paper's story in small."""

from absl import flags

from binaries import study
from binaries.common import cli, sweeping

# A question that is small enough for a slow machine, where no flag asks another.
_QUESTION = {"width_factor": ["1", "8"], "rounds": ["50"], "algorithm": ["fedavg"]}
_QUESTION |= {"local_steps": ["5"], "message": ["weights"]}


@cli.binary("demo", sweeping.preset_flag("demo"), study.study_flags(max_gap=0.03, minutes=2))
def main(values: flags.FlagValues) -> None:
    """Studies the embedded digits, then runs the paper's Fig. 1 and its theory in small.

    A setting, --grid or --seeds replaces the preset's value, and leaves the study out unless
    --minutes is given too. Defaults shown are train's.
    """
    (sweeps, root), grid = sweeping.preset_sweeps("demo", values), sweeping.grid(values)
    given = {*cli.given_settings(values), *grid}
    asked = any(values[name].present for name in ("max_gap", "gap_of", "metric", "minutes"))
    with_study = asked or not (given or values.seeds)
    if with_study and values.dry_run:
        print(f"First comes a study of up to {values.minutes:g} minutes, and then these sweeps.")
    elif with_study:
        given |= {"rounds"} if values.max_rounds else set()
        given |= {"local_steps"} if "local_epochs" in given else set()
        grid |= {name: axis for name, axis in _QUESTION.items() if name not in given}
        study.run_study(values, root / "study", grid)
        print("\nNext, the paper's experiments in small.", flush=True)
    sweeping.run(sweeps, root, values)


if __name__ == "__main__":
    main(None)
