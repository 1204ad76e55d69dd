"""One run."""

from pathlib import Path

from absl import flags

import analysis
from binaries.common import cli, sweeping
from tff_wide import metrics
from tff_wide.storage import files
from tff_wide.storage.run_folder import TEST_OUTPUTS, RunFolder

_PRINTED = ("train_loss", "test_", "validation_", "local_test_", "model_divergence")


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
    for name, value in row.items():
        if value is not None and (name.startswith(_PRINTED) or metrics.own_columns([name])):
            print(f"  {name:30}{value:.4g}")
    if (config := RunFolder(folder).config()) and settings.keeping_personal(config).personalizes:
        test = files.read_arrays(folder / TEST_OUTPUTS)
        for metric in metrics.for_task(str(config.settings["task"])):
            score = metric.score(test["personal_outputs"], test["targets"], config.criterion)
            print(f"  {metric.column('personal'):30}{score:.4g}")
    print(f"Run folder: {folder}")


if __name__ == "__main__":
    main(None)
