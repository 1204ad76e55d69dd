"""One run."""

import textwrap
from pathlib import Path

from absl import flags

import analysis
from analysis.runs.scores import final_scores
from binaries.common import cli, sweeping
from tff_wide.storage.run_folder import RunFolder


@cli.binary("train", cli.dry_run_flag, cli.settings_flags)
def main(values: flags.FlagValues) -> None:
    """Trains one run into --output_dir. The same command resumes it; more --rounds extend it."""
    settings, folder = cli.run_settings(values), cli.output_dir(values)
    if values.dry_run:
        from analysis.sweeps.dry_run import plan_runs

        sweeping.print_plan(plan_runs({str(folder): settings}, Path()), workers=1)
        return
    analysis.train(settings, folder, progress=True)
    row = RunFolder(folder).rows()[-1]
    print(f"Finished round {row['round']:.0f} after {row['train_seconds']:.1f} s of training.")
    for name, value in final_scores(folder).items():
        form = ".4g" if abs(value) < 1e4 else ".0f"
        print(f"  {name:29} {value:{form}}")
    if (config := RunFolder(folder).config()) and config.statement:
        print(textwrap.fill(config.statement, 100))
    print(f"Run folder: {folder}")


if __name__ == "__main__":
    main(None)
