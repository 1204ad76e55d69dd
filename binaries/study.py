"""From data and a model to an answer."""

from absl import flags

import analysis
from binaries.common import answering, cli, printing, sweeping
from tff_wide import machine


def _own_defaults(values: flags.FlagValues) -> None:
    values["seeds"].help = "Seeds, counted from --seed. Default: as many as the answer needs."
    values["workers"].help = "Local processes. Default: one for each core, up to 8."
    values["dry_run"].help = "List the first runs' parameters, memory and time; run nothing."


@cli.binary(
    "study",
    answering.study_flags(max_gap=0.01, minutes=10),
    sweeping.sweep_flags,
    _own_defaults,
    cli.settings_flags,
)
def main(values: flags.FlagValues) -> None:
    """Finds how much of the non-IID gap width removes on your data and model, and what remains.

    What a flag gives is fixed. Otherwise it tries width factors 1, 4, 16 and inf, searches the
    rates and the rounds, and splits by the data's client ids or else by dirichlet; the defaults
    shown for those flags are train's.
    """
    from analysis.studies import study

    (given, options), root = answering.study_arguments(values), cli.output_dir(values)
    machine.leave_gpus_to_workers()
    if values.dry_run:
        workers = study.worker_count(values.workers, values.scheduler)
        printing.plan(study.plan(given, root, workers), workers)
        print("That is one seed at one rate. The study repeats it as far as --minutes allows.")
        return
    study.conduct(given, values.output_dir, options)
    printing.report(analysis.report(root))


if __name__ == "__main__":
    main(None)
