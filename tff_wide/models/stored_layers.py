"""A user's model as data, where it is made of Keras's own plain layers.

Keras's loader imports any module that a description names. So a description is checked first, and
may name only the classes below, none of which takes code or a path.
"""

import importlib
import json
from typing import Any

from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.models import adapters
from tff_wide.models.adapters import Model
from tff_wide.models.layer_kinds import all_layers, has_own_code
from tff_wide.storage.files import Json

# Keras's folders of layers that are all plain, and the plain ones of its other folders.
_FOLDERS = {"activation", "activations", "attention", "convolutional", "merging", "normalization"}
_FOLDERS |= {"pooling", "regularization", "reshaping", "rnn"}
_LAYERS = {"Activation", "Dense", "EinsumDense", "Embedding", "Identity", "InputLayer", "Masking"}
_LAYERS |= {"CenterCrop", "Normalization", "Rescaling", "Resizing", "RandomBrightness"}
_LAYERS |= {"RandomContrast", "RandomCrop", "RandomFlip", "RandomRotation", "RandomTranslation"}
_LAYERS |= {"RandomZoom"}
_STRUCTURE = {"Sequential", "Functional", "DTypePolicy"}
_STRUCTURE |= {"__keras_tensor__", "__numpy__", "__tuple__"}
_MODULES = [None, "keras", "keras.layers", "keras.initializers", "keras.regularizers"]
_MODULES += ["keras.src.models.functional", "keras.src.engine.functional"]
_MODULES += ["tf_keras.src.engine.functional"]


def describe(model: Model) -> Json | None:
    """What config.json holds of the model, or None if it takes code to build it."""
    if any(map(has_own_code, all_layers(model))):
        return None
    keras = adapters.of(model).keras
    try:
        text = _checked(model.to_json(), keras)
    except Exception:  # Keras raises many kinds for what it cannot describe
        return None
    return {"keras": 2 if keras is tf.keras else 3, "json": text}


class StoredLayers:
    """A model function that builds what `describe` gave, whoever may have edited that."""

    def __init__(self, description: Json) -> None:
        self._description = description

    def __call__(self, /, *sizes: object, **model_arguments: object) -> Model:
        keras = tf.keras if self._description["keras"] == 2 else importlib.import_module("keras")
        return keras.models.model_from_json(_checked(self._description["json"], keras))


def _checked(text: str, keras: Any) -> str:
    """Keras's JSON of a model, without its optimizer and loss. Refuses all that is not plain."""
    allowed = _STRUCTURE | _LAYERS | _classes(keras.initializers) | _classes(keras.regularizers)
    allowed |= {
        name
        for name in _classes(keras.layers)
        if _FOLDERS.intersection(getattr(keras.layers, name).__module__.split(".")[3:4])
    }

    def check(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(check, node))
        if not isinstance(node, dict):
            return node
        if node.keys() & {"class_name", "module"}:
            name, module = node.get("class_name"), node.get("module")
            own_name = node.get("registered_name") in (None, name)
            if not (name in allowed and module in _MODULES and own_name):
                raise UserError(f"{module}.{name} is none of Keras's plain layers.")
        return {key: check(value) for key, value in node.items() if key != "compile_config"}

    return json.dumps(check(json.loads(text)))


def _classes(module: Any) -> set[str]:
    return {name for name, value in vars(module).items() if isinstance(value, type)}
