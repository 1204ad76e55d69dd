"""The two versions of Keras behind one interface, which `Keras2` documents.

Nothing outside this folder tells them apart, or uses their private interfaces.
"""

import sys
from typing import TYPE_CHECKING

from tff_wide.models.adapters.common import Layer, Model, Variable
from tff_wide.models.adapters.keras_2 import KERAS_2, Keras2

if TYPE_CHECKING:
    from tff_wide.models.adapters.keras_3 import Keras3

__all__ = ["Layer", "Model", "Variable", "imported", "of"]


def imported() -> "list[Keras2 | Keras3]":
    """Returns the versions in use. Keras 3 is slow to import, so that is left to the user."""
    if not getattr(sys.modules.get("keras"), "__version__", "").startswith("3"):
        return [KERAS_2]
    from tff_wide.models.adapters.keras_3 import KERAS_3

    return [KERAS_2, KERAS_3]


def of(layer: Layer) -> "Keras2 | Keras3":
    """Returns the version to which a layer or a model belongs."""
    return next(adapter for adapter in imported() if isinstance(layer, adapter.keras.layers.Layer))
