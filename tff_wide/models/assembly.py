"""From settings to a checked `Network`: the one way in for training and for analysis."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_wide import backend
from tff_wide.data import FederatedData
from tff_wide.errors import DamagedError, UserError
from tff_wide.models import (
    convolutions,
    first_release,
    hashing,
    keras_models,
    layer_checks,
    model_warnings,
    stored_layers,
)
from tff_wide.models.adapters import Model
from tff_wide.models.fingerprint import differs, fingerprint
from tff_wide.models.layer_kinds import all_layers
from tff_wide.models.network import Network
from tff_wide.models.output_head import Head
from tff_wide.settings import FAMILIES, ModelSettings, TrainingSettings
from tff_wide.storage.config import RunConfig
from tff_wide.storage.files import Json

_LOG = logging.getLogger(__name__)
Arrays = Sequence[np.ndarray]


class Assembled(NamedTuple):
    """A network at θ⁰. The model's facts are those of `RunConfig`, and None for a built-in one.

    `warnings` are what a reader of the results must know about the model. They have been logged.
    """

    network: Network
    model_hash: str | None = None
    family_hash: str | None = None
    warnings: tuple[str, ...] = ()
    fingerprint: list[float] | None = None
    keras_model: Json | None = None


def assemble(
    settings: TrainingSettings,
    data: FederatedData,
    stored: RunConfig | None = None,
    initial: Arrays | None = None,
) -> Assembled:
    """The network of a new run or, given its config and its θ⁰, the one that a run began with.

    Args:
        settings: The run, with its loss decided. Its `input_scaling`, if it has one, is checked.
        data: The scaled data.
        stored: The config of the run to go on with. If it is of another model, the result is
            that of a new run, so its hash differs from the stored one.
        initial: That run's initial_weights.npz, or None if it was lost.

    Raises:
        UserError: If the model cannot be built, or a new run would train it wrongly.
    """
    shapes = data.input_shape, data.outputs
    model = keras_models.build_model(settings, *shapes)
    if settings.model in FAMILIES:
        if stored is None:
            return Assembled(_new_network(settings, data, model))
        _load(model, initial)
        return Assembled(_stored_network(settings, model, data.input_shape, stored))
    model_hash = todays_hash = _hash(settings, model, stored)
    if stored and stored.model_hash in {model_hash, first_release.digest(model)} - {None}:
        network = _as_begun(settings, data, model, stored, initial, model_hash)
        model_hash = stored.model_hash
        if differs(network.model, data.input_shape, stored.fingerprint):
            raise _another_model(settings)
    else:
        network = _checked_network(settings, data, model)
    narrowest = _narrowest(settings, *shapes)
    warnings = model_warnings.about_width(settings, model, narrowest, data.input_shape)
    warnings += model_warnings.about_initialization(settings, model)
    warnings += model_warnings.about_training(settings, model)
    warnings += model_warnings.about_layout(model, data.input_shape)
    for sentence in warnings:
        _LOG.warning(sentence)
    family_hash = None if narrowest is None else hashing.digest(narrowest)
    outputs = fingerprint(network.model, data.input_shape)
    layers = stored_layers.describe(network.model) if model_hash == todays_hash else None
    return Assembled(network, model_hash, family_hash, warnings, outputs, layers)


def model_hashes(
    settings: ModelSettings,
    input_shape: tuple[int, ...],
    outputs: int,
    stored: Sequence[float] | None = None,
) -> set[str]:
    """The hashes that a run of this model may hold: today's and the first release's.

    A built-in model has none, and neither has one whose fingerprint is not the `stored` one.
    """
    if settings.model in FAMILIES:
        return set()
    if stored and differs(
        keras_models.construct(settings, input_shape, outputs), input_shape, stored
    ):
        return set()
    sketch = keras_models.sketch_model(settings, input_shape, outputs)
    return set(filter(None, (hashing.digest(sketch), first_release.digest(sketch))))


def restore(
    settings: TrainingSettings,
    input_shape: tuple[int, ...],
    outputs: int,
    stored: RunConfig,
    arrays: Arrays,
) -> Network:
    """A stored run's network, whose `predict` gives the outputs that training saw.

    Args:
        settings: The run's settings, with the model to rebuild.
        input_shape: The shape of one example.
        outputs: The columns of the run's targets.
        stored: The run's config.
        arrays: A weight file of the run. `network.model` and `initial_weights()` hold them.

    Raises:
        UserError: If the model is not the run's, or the arrays do not fit it.
    """
    model = keras_models.construct(settings, input_shape, outputs)
    current = None if settings.model in FAMILIES else _hash(settings, model, stored)
    from_release = stored.model_hash != current
    if from_release and not (
        stored.model_hash and stored.model_hash == first_release.digest(model)
    ):
        raise _another_model(settings)
    if not _load(model, arrays):
        raise DamagedError(
            f"The stored weights do not have the shapes of --model={settings.model}."
        )
    if differs(model, input_shape, stored.fingerprint):
        raise _another_model(settings)
    return _stored_network(settings, model, input_shape, stored, from_release)


def _hash(settings: ModelSettings, model: Model, stored: RunConfig | None) -> str | None:
    """Keras words a rebuilt model's options otherwise, so only its fingerprint is compared."""
    rebuilt = isinstance(getattr(settings.model, "value", None), stored_layers.StoredLayers)
    return stored.model_hash if stored and rebuilt else hashing.digest(model)


def _another_model(settings: ModelSettings) -> UserError:
    return UserError(
        f"--model={settings.model} is not the model that this run trained: its layers, their "
        "options, their code or a value that it reads differ. Give the function as it was then."
    )


def _takes_logits(settings: TrainingSettings) -> bool:
    """Whether the loss needs logits that the model may hide. A built-in one hides none."""
    return settings.criterion.logits and settings.model not in FAMILIES


def _new_network(settings: TrainingSettings, data: FederatedData, model: Model) -> Network:
    on_cpu = backend.device().startswith("CPU")  # cuDNN has such methods of its own
    fast = on_cpu and convolutions.suit(model, data.x_train, settings.batch_size)
    return Network(model, data.input_shape, logits=_takes_logits(settings), fast_convolutions=fast)


def _stored_network(
    settings: TrainingSettings,
    model: Model,
    input_shape: tuple[int, ...],
    stored: RunConfig,
    from_release: bool = False,
) -> Network:
    """The first release trained on a model's outputs, whatever their last activation."""
    return Network(
        model,
        input_shape,
        logits=_takes_logits(settings) and not from_release,
        width=stored.width,
        fast_convolutions=stored.fast_convolutions,
    )


def _checked_network(settings: TrainingSettings, data: FederatedData, model: Model) -> Network:
    try:
        network = _new_network(settings, data, model)
    except UserError:
        raise
    except Exception:  # its head could not be traced, and the check says at which layer
        layer_checks.check_network(Network(model, data.input_shape), data)
        raise
    layer_checks.check_network(network, data, getattr(settings, "input_scaling", "none"))
    return network


def _as_begun(
    settings: TrainingSettings,
    data: FederatedData,
    model: Model,
    stored: RunConfig,
    initial: Arrays | None,
    model_hash: str | None,
) -> Network:
    """Puts the run's θ⁰ into `model`, and warns of all in which a new run would differ."""
    from_release, differences = stored.model_hash != model_hash, []
    try:
        new = _checked_network(settings, data, model)
    except UserError as error:
        differences.append(f"be refused ({str(error).rstrip('.')})")
    else:
        if from_release and new.head not in (None, Head.LOGITS):
            differences.append("train on the logits before the model's last activation")
        if stored.width not in (None, new.width):
            differences.append(f"have n = {new.width} in place of {stored.width}")
    drawn = model.get_weights()
    lost = not _load(model, initial)
    if lost and settings.initialization and from_release:
        model = keras_models.construct(settings, data.input_shape, data.outputs)
        keras_models.initialize(first_release.linear_maps(model), settings, stored.width or 1)
    elif lost and settings.init == "width":
        model = keras_models.build_model(settings, data.input_shape, data.outputs, stored.width)
    pairs = zip(drawn, model.get_weights(), strict=True)
    if not all(np.allclose(a, b, rtol=1e-4, atol=1e-5) for a, b in pairs):
        differences.append("start from other weights")
    if differences:
        _LOG.warning(
            "This run goes on as it began. A new run would %s.", ", and ".join(differences)
        )
    return _stored_network(settings, model, data.input_shape, stored, from_release)


def _load(model: Model, arrays: Arrays | None) -> bool:
    """Puts the arrays into the model if they fit it, and says whether they did."""
    if arrays is None or [a.shape for a in arrays] != [tuple(w.shape) for w in model.weights]:
        return False
    model.set_weights(arrays)
    for layer in all_layers(model):
        if hasattr(layer, "finalize_state"):  # a Normalization keeps a copy of its weights
            layer.finalize_state()
    return True


def _narrowest(settings: ModelSettings, input_shape: tuple[int, ...], outputs: int) -> Model | None:
    """A sketch at width factor 1. Its seed is fixed, as a model may hold random constants."""
    narrowest = ModelSettings(model=settings.model, width_factor=1, dtype=settings.dtype, seed=0)
    try:
        return keras_models.sketch_model(narrowest, input_shape, outputs)
    except UserError:
        return None
