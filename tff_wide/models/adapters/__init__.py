"""The two versions of Keras behind one interface. Nothing outside this folder tells them apart."""

import sys

from tff_wide.models.adapters.interface import Adapter, Layer, Model, Variable
from tff_wide.models.adapters.keras_2 import Keras2

__all__ = ["Adapter", "Layer", "Model", "Variable", "imported", "of"]

_KERAS_2 = Keras2()


def imported() -> list[Adapter]:
    """The versions in use. Keras 3 is slow to import, so that is left to the user's code."""
    if not getattr(sys.modules.get("keras"), "__version__", "").startswith("3"):
        return [_KERAS_2]
    from tff_wide.models.adapters.keras_3 import KERAS_3

    return [_KERAS_2, KERAS_3]


def of(layer: Layer) -> Adapter:
    """The version to which a layer or a model belongs."""
    return next(adapter for adapter in imported() if isinstance(layer, adapter.keras.layers.Layer))
