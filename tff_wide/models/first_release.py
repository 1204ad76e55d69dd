"""How the first release hashed and initialized a user's model. Its run folders need both."""

import hashlib
import warnings

import numpy as np

from tff_wide.models.adapters import Layer, Model
from tff_wide.models.layer_kinds import AFFINE, LinearMap, affine_map, all_layers, is_a, kind_of

# Options that tf-keras's layers have gained since Keras 2.14, with their defaults.
_LATER_OPTIONS = [("optional", False), ("softmax_robust_masking", False), ("rng_type", "stateful")]


def digest(model: Model) -> str | None:
    """A SHA-256 of the layers' kinds, scalar options and weight shapes, where it had one."""
    try:
        with warnings.catch_warnings(action="ignore"):  # that a lambda is unsafe to store
            outlines = [_outline(x) for x in all_layers(model) if not is_a(x, "Model")]
    except Exception:  # from a layer's get_config, on which that release stopped too
        return None
    return hashlib.sha256(repr(outlines).encode()).hexdigest()


def linear_maps(model: Model) -> list[LinearMap]:
    """What `--init` drew. A transposed convolution was taken for a plain one."""
    layers = [layer for layer in all_layers(model) if is_a(layer, *AFFINE) and layer.built]
    return [affine_map(layer.kernel, layer.bias) for layer in layers]


def _outline(layer: Layer) -> object:
    later = _LATER_OPTIONS if kind_of(layer) else []
    try:
        config = layer.get_config()
    except NotImplementedError:
        config = {}
    options = {
        key: value.item() if isinstance(value, np.generic) else value  # as NumPy 1 prints it
        for key, value in config.items()
        if np.isscalar(value) and (key, value) not in later
    }
    shapes = [tuple(weight.shape) for weight in layer.weights]
    return type(layer).__name__, options | {"name": None}, shapes
