"""Tells when two of a user's models are certainly the same function of their weights."""

from collections.abc import Collection

from tff_wide.backend import tf
from tff_wide.models import adapters
from tff_wide.models.adapters import Layer, Model
from tff_wide.models.layer_kinds import all_layers, is_a, is_made_of, regularizers


def architecture(model: Model, kinds: Collection[str]) -> str | None:
    """Every option and connection of a model, as text that leaves only its layers' names out.

    Args:
        model: A built model.
        kinds: The layers whose options say all that they compute.

    Returns:
        None if the model has another kind of layer, a constant, or code of the user's, as that
        may read anything.
    """
    if not is_made_of(model, kinds):
        return None
    adapter, layers = adapters.of(model), all_layers(model)
    calls = [call for layer in layers for call in adapter.calls(layer)]
    tensors = tf.nest.flatten([call.outputs for call in calls])
    numbers = {id(part): i for i, part in enumerate([*layers, *model.weights, *tensors])}
    wiring: list[tuple] = [(call.operation, call.arguments) for call in calls]
    wiring += [
        (x, list(x.layers), None if is_a(x, "Sequential") else list(x.outputs))
        for x in layers
        if is_a(x, "Model")
    ]
    wiring += [(layer, list(layer.weights), layer.trainable) for layer in layers]
    wiring += [(None, term.weights) for term in regularizers(model)]
    parts = tf.nest.flatten(wiring)
    if not all(id(part) in numbers or isinstance(part, bool | None) for part in parts):
        return None
    try:
        options = [_options(layer) for layer in layers]
    except (NotImplementedError, TypeError, ValueError):  # an initializer that has no config
        return None
    penalties = [(type(f), f.get_config()) for f, _ in regularizers(model)]
    numbered = tf.nest.map_structure(lambda part: numbers.get(id(part), part), wiring)
    return repr((options, penalties, numbered))


def _options(layer: Layer) -> object:
    config = {} if is_a(layer, "Model") else layer.get_config() | {"name": None}
    return type(layer), config, layer.dtype_policy.name, getattr(layer, "activation", None)
