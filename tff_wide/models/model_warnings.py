"""What a reader of a run's results must know about a user's model, in sentences."""

from tff_wide.models import keras_models, layer_kinds, size_counts
from tff_wide.models.adapters import Model
from tff_wide.settings import ModelSettings


def about_width(
    settings: ModelSettings,
    model: Model,
    narrowest: Model | None,
    input_shape: tuple[int, ...],
) -> tuple[str, ...]:
    """Says if the model, or its n, is no larger than in `narrowest`, its form at width factor 1."""
    if narrowest is None or settings.width_factor == 1:
        return ()
    if size_counts.count_parameters(model) == size_counts.count_parameters(narrowest):
        return (
            f"--model={settings.model} does not grow with --width_factor: it has "
            f"{size_counts.count_parameters(model):,} parameters, as it has at 1. Multiply the "
            "widths of its hidden layers by its first argument.",
        )
    outputs = keras_models.count_outputs(model, input_shape)
    if (width := layer_kinds.hidden_width(model, outputs)) == layer_kinds.hidden_width(
        narrowest, outputs
    ):
        return (
            f"The narrowest hidden layer of --model={settings.model} does not grow with "
            f"--width_factor, so n stays {width}, and --eta0 gives every width the same rate.",
        )
    return ()


def about_initialization(settings: ModelSettings, model: Model) -> tuple[str, ...]:
    """Names the custom layers that `--init` does not reach."""
    custom = {
        type(x).__name__ for x in layer_kinds.all_layers(model) if layer_kinds.unknown_matrices(x)
    }
    if not (settings.init and custom):
        return ()
    return (f"--init leaves the weights of {', '.join(sorted(custom))} as the model drew them.",)


def about_training(settings: ModelSettings, model: Model) -> tuple[str, ...]:
    """Says if the model brings its own way to train, which the round does not use."""
    own = [kind for kind in type(model).__mro__ if not layer_kinds.is_from_keras(kind)]
    unused = [n for n in ("train_step", "compute_loss") if any(n in vars(kind) for kind in own)]
    if getattr(model, "optimizer", None) is not None:
        unused.insert(0, "the loss and the optimizer of compile()")
    if not unused:
        return ()
    return (
        f"--model={settings.model} trains without {' or '.join(unused)}. The loss is set by --loss "
        "and --class_weight, and the optimizer by --client_optimizer and --learning_rate.",
    )


def about_layout(model: Model, input_shape: tuple[int, ...]) -> tuple[str, ...]:
    """Says if a Conv1D takes an image's rows for so many batches, where it is let do so."""
    convolutions = [x for x in layer_kinds.all_layers(model) if layer_kinds.is_a(x, "Conv1D")]
    shapes = [(x.get_build_config() or {}).get("input_shape", ()) for x in convolutions]
    if input_shape[2:] != (1,) or input_shape not in [tuple(shape)[1:] for shape in shapes]:
        return ()
    return (
        f"The examples are read as grey images of shape {input_shape}, so the model's Conv1D runs "
        "along the second axis. If they are steps × features, add --sequences.",
    )
