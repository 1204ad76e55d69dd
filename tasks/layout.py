"""Arranges a user's examples as Keras takes them: columns, sequences, or channels last."""

import dataclasses
import math

import numpy as np

from tasks.settings import TaskSettings
from tff_wide.errors import UserError


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shape of one example as the user gave it, and as the model gets it."""

    given: tuple[int, ...]
    shape: tuple[int, ...]
    channels_first: bool = False
    decoded: bool = False  # from image files
    resized: bool = False  # by `--image_size`

    @classmethod
    def of(cls, given: tuple[int, ...], settings: TaskSettings, decoded: bool = False) -> "Layout":
        """The layout that `--input_shape` and `--sequences` give examples of shape `given`."""
        wanted = tuple(map(int, settings.input_shape))
        origin = (decoded, decoded and settings.image_size is not None)
        usual = cls(given, *_for_keras(given, settings.sequences), *origin)
        if wanted in ((), usual.shape):
            return usual
        if math.prod(wanted) != math.prod(given):
            raise UserError(
                f"--input_shape={','.join(settings.input_shape)} holds {math.prod(wanted):,} "
                f"values, but an example of {settings.dataset} has {math.prod(given):,}."
            )
        return cls(given, *_for_keras(wanted, settings.sequences), *origin)

    def arrange(self, x: np.ndarray) -> np.ndarray:
        """[examples, *given] as [examples, *shape]."""
        if self.channels_first:
            height, width, channels = self.shape
            return np.moveaxis(x.reshape(len(x), channels, height, width), 1, 3)
        return x.reshape(len(x), *self.shape)


def _for_keras(shape: tuple[int, ...], sequences: bool) -> tuple[tuple[int, ...], bool]:
    if len(shape) == 3 and shape[0] in (1, 3) and shape[2] > 4:  # channels first, as in PyTorch
        return (*shape[1:], shape[0]), True
    if not shape or (len(shape) == 2 and not sequences):
        return (*shape, 1), False
    return shape, False
