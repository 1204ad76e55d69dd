"""What a reader of a run's results must know about a user's model, in sentences."""

from tff_wide.backend import tf
from tff_wide.models import keras_models, layer_kinds, size_counts
from tff_wide.settings import ModelSettings


def about_width(
    settings: ModelSettings,
    model: tf.keras.Model,
    narrowest: tf.keras.Model | None,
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


def about_initialization(settings: ModelSettings, model: tf.keras.Model) -> tuple[str, ...]:
    """Names the custom layers that `--init` does not reach."""
    custom = {
        type(x).__name__ for x in layer_kinds.all_layers(model) if layer_kinds.unknown_matrices(x)
    }
    if not (settings.init and custom):
        return ()
    return (f"--init leaves the weights of {', '.join(sorted(custom))} as the model drew them.",)
