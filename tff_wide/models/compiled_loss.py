"""The loss that a user's model was compiled with, as `--loss` takes it."""

import re
from typing import Any

from tff_wide import losses
from tff_wide.data import FederatedData
from tff_wide.errors import UserError
from tff_wide.models import adapters, keras_models
from tff_wide.models.layer_kinds import is_from_keras
from tff_wide.settings import ModelSettings

_BUILT_IN = {
    losses.MSE: "mean_?squared_?error",
    losses.CROSS_ENTROPY: "(binary|(sparse_?)?categorical)_?crossentropy",
}


def of(settings: ModelSettings, data: FederatedData) -> Any:
    """The model's Keras loss, or None if it has none or that is the task's built-in one.

    Raises:
        UserError: With the code `own_training`, if a client's step cannot train as the model would.
    """
    model = keras_models.sketch_model(settings, data.input_shape, data.outputs)
    usual = losses.default_for("classification" if data.classification else "regression")

    def refusal(cause: str) -> UserError:
        return UserError(
            f"--model={settings.model} {cause}. Say what to train on: --loss={usual.name}, or "
            "--loss=file.py:name for a function of the targets and the outputs, which for classes "
            "are one-hot and logits.",
            "own_training",
            f"--loss={usual.name}",
        )

    own = {name for kind in type(model).__mro__ if not is_from_keras(kind) for name in vars(kind)}
    if methods := sorted(own & {"train_step", "compute_loss"}):
        raise refusal(f"has its own {' and '.join(methods)}, which no client's step calls")
    if not (given := getattr(model, "loss", None)):
        return None
    given = [*given.values()] if isinstance(given, dict) else given
    loss = adapters.of(model).keras.losses.get(
        given[0] if isinstance(given, list | tuple) else given
    )
    name = getattr(loss, "__name__", type(loss).__name__)
    options = loss.get_config() if hasattr(loss, "get_config") else {}
    is_plain = is_from_keras(loss) and not options.get("label_smoothing")
    if is_plain and re.fullmatch(_BUILT_IN[usual], name, re.IGNORECASE):
        return None
    if data.classification and not (options.get("from_logits") and name.startswith("Categorical")):
        raise refusal(f"was compiled with the loss {name}, which may not take logits")
    return loss
