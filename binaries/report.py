"""A report on stored runs."""

from absl import flags

import analysis
from binaries.common import answering, cli


def _target_flag(values: flags.FlagValues) -> None:
    text = "Give the rounds and bytes that each run needs to reach this test score, such as 0.97."
    flags.DEFINE_float("target", None, text, flag_values=values)


@cli.binary("report", answering.question_flags, _target_flag)
def main(values: flags.FlagValues) -> None:
    """Rebuilds figures, tables and report.html from the runs in --output_dir, finished or not."""
    asked = (name for name in ("max_gap", "gap_of", "metric", "target") if values[name].present)
    options = {name: values[name].value for name in asked}
    answering.print_report(analysis.report(cli.output_dir(values), **options))


if __name__ == "__main__":
    main(None)
