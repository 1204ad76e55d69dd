"""A report on stored runs."""

from absl import flags

import analysis
from binaries.common import cli, printing


def _flags(values: flags.FlagValues) -> None:
    text = "Name the smallest width whose gap is under this; 0.01 is one point."
    flags.DEFINE_float("max_gap", None, text, flag_values=values)
    text = "Whose gap --max_gap bounds: aggregate, local or last_client."
    flags.DEFINE_string("gap_of", "aggregate", text, values)


@cli.binary("report", _flags)
def main(values: flags.FlagValues) -> None:
    """Rebuilds figures, tables and report.html from the runs in --output_dir, finished or not."""
    folder = cli.output_dir(values)
    printing.report(analysis.report(folder, max_gap=values.max_gap, gap_of=values.gap_of))


if __name__ == "__main__":
    main(None)
