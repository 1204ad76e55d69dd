"""Scores a file of rows."""

import functools

from absl import flags

from binaries.common import cli, handing_over
from tasks.wording import counted

_OF_THE_FILE = ("client_column", "sheet", "column_names", "decimal", "date_order", "encoding")


def _dataset_flag(values: flags.FlagValues) -> None:
    text = "The rows to score, in any form that a study reads. They need no labels."
    flags.DEFINE_string("dataset", None, text, values)


_file_flags = functools.partial(cli.settings_flags, names=_OF_THE_FILE)


@cli.binary("apply", handing_over.model_flags, _dataset_flag, _file_flags, has_folder=False)
def main(values: flags.FlagValues) -> None:
    """Writes the rows of --dataset to the .csv of --output, with their predictions after them.

    Each row is scored by its own client's model, and by the shared one if its client is new.
    """
    model, output = handing_over.load(values, "dataset")
    from analysis.handover.apply import apply

    given = {name: values[name].value for name in _OF_THE_FILE if values[name].present}
    print(f"Scored {counted(apply(model, values.dataset, output, **given), 'row')} into {output}.")


if __name__ == "__main__":
    main(None)
