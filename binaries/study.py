"""From data and a model to an answer."""

from absl import flags

from binaries.common import answering, cli, sweeping


def _own_defaults(values: flags.FlagValues) -> None:
    values["seeds"].help = "Seeds, counted from --seed. Default: as many as the answer needs."
    values["workers"].help = "Local processes. Default: one for each core, up to 8."
    values["threads"].help = "CPU threads of each run. Default: 1, on any machine."
    values["dry_run"].help = "Time a few rounds, and forecast the study's runs and minutes."


@cli.binary(
    "study",
    answering.study_flags(max_gap=0.01, minutes=10),
    sweeping.sweep_flags,
    cli.settings_flags,
    _own_defaults,
)
def main(values: flags.FlagValues) -> None:
    """Finds which model each client should use, and how much of the non-IID gap width removes.

    What a flag gives is fixed. Otherwise it tries width factors 1, 4, 16 and inf, searches the
    rates and the rounds, takes 5 folds of a small table, and splits by the data's client ids or
    else by dirichlet; the defaults
    shown for those flags are train's.
    """
    answering.run_study(values, values.output_dir)


if __name__ == "__main__":
    main(None)
