"""What a reader of a run's results must know about a user's model."""

import dataclasses
from collections.abc import Iterator

from tff_wide.errors import UserError
from tff_wide.models.adapters import Model
from tff_wide.models.keras_models import Shape, count_outputs, sketch_model
from tff_wide.models.layer_kinds import (
    all_layers,
    hidden_width,
    is_a,
    is_from_keras,
    unknown_matrices,
)
from tff_wide.models.size_counts import count_parameters
from tff_wide.notices import Notice
from tff_wide.settings import ModelSettings


def about(settings: ModelSettings, model: Model, shape: Shape, outputs: int) -> Iterator[Notice]:
    """Yields the warnings for the model that `settings` built for examples of this shape."""
    if settings.width_factor > 1:
        yield from _about_width(settings, model, shape, outputs)
    custom = {type(layer).__name__ for layer in all_layers(model) if unknown_matrices(layer)}
    if settings.init and custom:
        text = f"--init leaves the weights of {', '.join(sorted(custom))} as the model drew them."
        yield Notice("not_redrawn", text)

    members = {
        name for kind in type(model).__mro__ if not is_from_keras(kind) for name in vars(kind)
    }
    unused = [name for name in ("train_step", "compute_loss") if name in members]
    if getattr(model, "optimizer", None) is not None:
        unused.insert(0, "the loss and the optimizer of compile()")
    if unused:
        yield Notice(
            "own_training",
            f"--model={settings.model} trains without {' or '.join(unused)}. The loss is set by "
            "--loss and --class_weight, and the optimizer by --client_optimizer and "
            "--learning_rate.",
        )

    built_for = [x.get_build_config() or {} for x in all_layers(model) if is_a(x, "Conv1D")]
    if shape[2:] == (1,) and shape in [tuple(b.get("input_shape", ()))[1:] for b in built_for]:
        yield Notice(
            "read_as_images",
            f"The examples are read as grey images of shape {shape}, so the model's Conv1D runs "
            "along the second axis. If they are steps × features, add --sequences.",
            "--sequences",
        )


def _about_width(
    settings: ModelSettings, model: Model, shape: Shape, outputs: int
) -> Iterator[Notice]:
    """Says if the model, or its n, is no larger than at width factor 1."""
    at_one = dataclasses.replace(settings.part(ModelSettings), width_factor=1)
    try:
        narrowest = sketch_model(at_one, shape, outputs)
    except UserError:
        return
    units = count_outputs(model, shape)
    if (parameters := count_parameters(model)) == count_parameters(narrowest):
        yield Notice(
            "fixed_size",
            f"--model={settings.model} does not grow with --width_factor: it has {parameters:,} "
            "parameters, as it has at 1. Multiply the widths of its hidden layers by its first "
            "argument.",
        )
    elif (width := hidden_width(model, units)) == hidden_width(narrowest, units):
        yield Notice(
            "fixed_width",
            f"The narrowest hidden layer of --model={settings.model} does not grow with "
            f"--width_factor, so n stays {width}, and --eta0 gives every width the same rate.",
        )
