"""From settings to a checked `Network`: the one way in for training and for analysis."""

import hashlib
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_wide import backend, user_code
from tff_wide.data import FederatedData
from tff_wide.errors import DamagedError, UserError
from tff_wide.models import checks, convolutions, keras_models, stored_layers
from tff_wide.models.adapters import Model
from tff_wide.models.fingerprint import agree, fingerprint
from tff_wide.models.keras_models import Shape
from tff_wide.models.layer_kinds import all_layers, unknown_matrices
from tff_wide.models.network import Network
from tff_wide.models.output_head import Head
from tff_wide.models.size_counts import count_parameters
from tff_wide.settings import FAMILIES, ModelSettings, TrainingSettings
from tff_wide.storage.config import RunConfig
from tff_wide.storage.files import Json

_LOG = logging.getLogger(__name__)
Arrays = Sequence[np.ndarray]


class Assembled(NamedTuple):
    """A network at θ⁰. The model's facts are those of `RunConfig`, and None for a built-in one."""

    network: Network
    model_hash: str | None = None
    family_hash: str | None = None
    fingerprint: list[float] | None = None
    keras_model: Json | None = None


def assemble(
    settings: TrainingSettings,
    data: FederatedData,
    stored: RunConfig | None = None,
    initial: Arrays | None = None,
) -> Assembled:
    """Returns the network of a new run, or that of a stored run with its θ⁰, n and hashes.

    Args:
        settings: The run, with its loss decided. Its `input_scaling`, if it has one, is checked.
        data: The scaled data.
        stored: The config of the run to go on with.
        initial: That run's initial_weights.npz. If it was lost, θ⁰ is drawn again.

    Raises:
        UserError: If the model cannot be built, would train wrongly, or is not the stored run's.
    """
    shape, is_users = data.input_shape, settings.model not in FAMILIES
    family_hash = family_hash_of(settings) if is_users else None
    model = keras_models.build_model(settings, shape, data.outputs)
    fits = initial is None or load_weights(model, initial)
    if stored:
        width, fast = stored.width, stored.fast_convolutions
    else:
        on_cpu = backend.device().startswith("CPU")  # cuDNN has fast convolutions of its own
        width, fast = None, on_cpu and convolutions.suit(model, data.x_train, settings.batch_size)
    if not is_users:
        return Assembled(Network(model, shape, width=width, fast_convolutions=fast))

    logits = settings.criterion.logits
    scaling = getattr(settings, "input_scaling", "none")
    checks.check_network(as_written := Network(model, shape), data, scaling, logits)
    if not stored and not vars(settings).get("input_shape"):
        checks.refuse_steps_as_images(as_written)
    if getattr(settings, "standardize_targets", False) and not stored:
        checks.refuse_bounded_outputs(as_written)
    numbers = _fingerprint(settings, model, shape)
    model_hash: str | None = _sha256(family_hash, settings.width_factor, shape, data.outputs)
    if stored:
        _require_same(settings, model, numbers, stored, fits)
        model_hash, family_hash = stored.model_hash, stored.family_hash
    network = Network(model, shape, logits=logits, width=width, fast_convolutions=fast)
    if stored and not stored.finds_logits and network.head not in (None, Head.LOGITS):
        _LOG.warning(
            "The run was trained on the outputs of the model's last activation. It goes on with "
            "the logits before it, so its losses from here on are not comparable with the earlier."
        )
    custom = sorted({type(layer).__name__ for layer in network.layers if unknown_matrices(layer)})
    if settings.init and custom:
        _LOG.info("--init leaves the weights of %s as the model drew them.", ", ".join(custom))
    return Assembled(network, model_hash, family_hash, numbers, stored_layers.describe(model))


def family_hash_of(settings: ModelSettings) -> str:
    """Returns the hash of a user's function and its arguments, which all its widths share."""
    return _sha256(user_code.source_hash(settings.model, "model"), settings.model_args)


def stored_model(
    settings: ModelSettings,
    input_shape: Shape,
    outputs: int,
    stored: RunConfig,
    arrays: Arrays | None = None,
) -> Model:
    """Builds the model that `settings` name, with these weights, if it is the stored run's.

    Raises:
        UserError: With the code `model_changed` if it is another; or why it cannot be built.
    """
    model = keras_models.construct(settings, input_shape, outputs)
    fits = arrays is None or load_weights(model, arrays)
    if settings.model not in FAMILIES or stored.model_hash:
        _require_same(settings, model, _fingerprint(settings, model, input_shape), stored, fits)
    if not fits:
        raise DamagedError(
            f"The stored weights do not have the shapes of --model={settings.model}."
        )
    return model


def restore(
    settings: TrainingSettings, input_shape: Shape, outputs: int, stored: RunConfig, arrays: Arrays
) -> Network:
    """Returns `stored_model` as a network, whose `predict` gives the outputs that training saw."""
    model = stored_model(settings, input_shape, outputs, stored, arrays)
    logits = settings.criterion.logits and settings.model not in FAMILIES and stored.finds_logits
    fast = stored.fast_convolutions
    return Network(model, input_shape, logits=logits, width=stored.width, fast_convolutions=fast)


def _fingerprint(settings: ModelSettings, model: Model, input_shape: Shape) -> list[float]:
    with user_code.calling(settings.model, "model"):
        return fingerprint(model, input_shape)


def _require_same(
    settings: ModelSettings,
    model: Model,
    numbers: Sequence[float],
    stored: RunConfig,
    has_its_shapes: bool,
) -> None:
    """Refuses a user's model, whose fingerprint is `numbers`, unless it is the stored run's."""
    if stored.fingerprint:
        same = agree(model, numbers, stored.fingerprint)
    else:
        same = has_its_shapes and stored.parameters in (None, count_parameters(model))
    if not (same and stored.model_hash and settings.model not in FAMILIES):
        raise UserError(
            f"--model={settings.model} has changed, and is not the model that this run trained: "
            "it computes something else. Give the function as it was then. To train this one, "
            "choose another --output_dir.",
            "model_changed",
        )
    if not stored.fingerprint:
        _LOG.warning(
            "--model=%s has the size of the run's model. The run stored nothing more by which to "
            "check that it is the same.",
            settings.model,
        )


def load_weights(model: Model, arrays: Arrays) -> bool:
    """Puts the arrays into the model if they fit it, and returns whether they did."""
    if [array.shape for array in arrays] != [tuple(weight.shape) for weight in model.weights]:
        return False
    model.set_weights(arrays)
    for layer in all_layers(model):
        if hasattr(layer, "finalize_state"):  # a Normalization keeps a copy of its weights
            layer.finalize_state()
    return True


def _sha256(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()
