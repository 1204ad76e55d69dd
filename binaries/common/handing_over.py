"""What `apply` and `export` share: the flags that choose a model, and loading it."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

import analysis
from tff_wide.errors import UserError

if TYPE_CHECKING:
    from analysis.handover.model import TrainedModel


def model_flags(values: flags.FlagValues) -> None:
    texts = {
        "run": "The folder of a complete study, or of a finished run.",
        "output": "The file to write, which must be new.",
        "client": "The id of the client whose model to take.",
        "adapt": "A new client's labelled rows, from which its own model is made and taken.",
        "model": "Your model's function, if it has layers that are not Keras's own.",
    }
    for name, text in texts.items():
        flags.DEFINE_string(name, None, text, values)
    flags.DEFINE_bool("shared", False, "Takes the one model for all clients.", values)


def load(values: flags.FlagValues, *required: str) -> tuple["TrainedModel", Path]:
    """The model that the flags choose, and the file to write."""
    if lacking := [f"--{name}" for name in ("run", *required, "output") if not values[name].value]:
        raise UserError(f"Give {' and '.join(lacking)}.")
    if len(given := [f"--{n}" for n in ("client", "adapt", "shared") if values[n].value]) > 1:
        raise UserError(f"{' and '.join(given)} each choose a model. Give one of them.")
    model = analysis.load_model(values.run, values.model, client=values.client)
    model = model.adapt(values.adapt) if values.adapt else model.shared if values.shared else model
    if model.privacy:
        print(textwrap.fill(model.privacy, 100))
    return model, Path(values.output).expanduser()
