"""Refuses to compare widths of a user's model that does not grow with the width factor."""

import dataclasses

from tff_wide.errors import UserError
from tff_wide.models.keras_models import Shape, count_outputs, sketch_model
from tff_wide.models.layer_kinds import hidden_width
from tff_wide.models.size_counts import count_parameters
from tff_wide.settings import ModelSettings, TrainingSettings

CODES = ("fixed_size", "fixed_width")


def require_growth(settings: TrainingSettings, widest: int, shape: Shape, outputs: int) -> None:
    """Refuses a model that is no larger at the width factor `widest`; under `--eta0`, in its n."""
    narrow, narrowest = settings.part(ModelSettings), settings.width_factor
    both = narrow, dataclasses.replace(narrow, width_factor=widest)
    models = [sketch_model(one, shape, outputs) for one in both]
    if len(sizes := set(map(count_parameters, models))) == 1:
        raise UserError(
            f"--model={settings.model} has {sizes.pop():,} parameters at width factors {narrowest} "
            f"and {widest}, so width would seem to do nothing. Multiply the widths of its hidden "
            "layers by its first argument; or, if it has one size, give --grid=width_factor=1.",
            "fixed_size",
            "--grid=width_factor=1",
        )
    widths = {hidden_width(model, count_outputs(model, shape)) for model in models}
    if settings.eta0 and len(widths) == 1:
        raise UserError(
            f"The narrowest hidden layer of --model={settings.model} has n = {widths.pop()} at "
            f"width factors {narrowest} and {widest}, so --eta0 would give both one rate. Multiply "
            "its width by the function's first argument, or give --learning_rate.",
            "fixed_width",
        )
