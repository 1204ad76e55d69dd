"""A grid of runs."""

from absl import flags

from analysis.sweeps import from_flags
from binaries.common import cli, sweeping


@cli.binary("sweep", sweeping.sweep_flags, cli.settings_flags)
def main(values: flags.FlagValues) -> None:
    """Runs a grid of train's settings times seeds, and reports on it.

    Started again, it skips the finished cells and resumes the others.
    """
    root, grid = cli.output_dir(values), sweeping.grid(values)
    sweep = from_flags.make_sweep(cli.given_settings(values), root, grid, values.seeds or 1)
    sweeping.run([sweep], root, values)


if __name__ == "__main__":
    main(None)
