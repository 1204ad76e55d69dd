"""FNN-k, CNN-k and ResNet-k (Tables 1 to 3) and a linear model, in Keras. Outputs are logits.

Weights start at zero here; `keras_models.build_model` draws θ⁰.
"""

import functools
import math

from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.settings import ModelSettings

layers = tf.keras.layers
_dense = functools.partial(layers.Dense, kernel_initializer="zeros")
_conv = functools.partial(layers.Conv2D, kernel_initializer="zeros")
_ACTIVATIONS = {"relu": "relu", "tanh": "tanh", "erf": tf.math.erf}
_SMALLEST_UNPADDED_IMAGE = 16


def build_family(
    settings: ModelSettings, input_shape: tuple[int, ...], outputs: int
) -> tf.keras.Model:
    if settings.model in ("cnn", "resnet") and len(input_shape) != 3:
        raise UserError(
            f"--model={settings.model} needs images (height, width, channels), but an example "
            f"has shape {input_shape}. Use --model=fnn."
        )
    inputs = tf.keras.Input(input_shape)
    bodies = {"fnn": _fnn, "cnn": _cnn, "resnet": _resnet, "linear": _linear}
    features = bodies[settings.model](inputs, settings)
    name = f"{settings.model}{settings.width_factor}"
    return tf.keras.Model(inputs, _dense(outputs)(features), name=name)


def _linear(x: tf.Tensor, settings: ModelSettings) -> tf.Tensor:
    return layers.Flatten()(x)


def _fnn(x: tf.Tensor, settings: ModelSettings) -> tf.Tensor:
    x = layers.Flatten()(x)
    for _ in range(2):
        x = _dense(8 * settings.width_factor, _ACTIVATIONS[settings.activation])(x)
    return x


def _cnn(x: tf.Tensor, settings: ModelSettings) -> tf.Tensor:
    k, activation = settings.width_factor, _ACTIVATIONS[settings.activation]
    # Table 2 has no padding, which would leave nothing of a smaller image.
    padding = "valid" if min(x.shape[1:3]) >= _SMALLEST_UNPADDED_IMAGE else "same"
    for channels in (6 * k, 16 * k):
        x = _conv(channels, 5, padding=padding)(x)
        # A monotone activation commutes with the maximum, and costs a quarter after it.
        x = layers.Activation(activation)(layers.MaxPool2D(padding=padding)(x))
    x = layers.Flatten()(x)
    for units in (120 * k, 84 * k):
        x = _dense(units, activation)(x)
    return x


def _resnet(x: tf.Tensor, settings: ModelSettings) -> tf.Tensor:
    channels = 16 * settings.width_factor
    # A normalization follows every convolution and would cancel its bias.
    conv = functools.partial(
        _conv, channels, padding="same", use_bias=settings.normalization == "none"
    )

    def activate(x: tf.Tensor) -> tf.Tensor:
        if settings.normalization == "batch":
            x = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)
        elif settings.normalization == "group":
            x = layers.GroupNormalization(math.gcd(channels, 8), epsilon=1e-5)(x)
        return layers.Activation(_ACTIVATIONS[settings.activation])(x)

    x = conv(3)(x)
    for group_stride in (1, 2, 2):
        for stride in [group_stride] + [1] * (settings.blocks - 1):
            activated = activate(x)
            branch = conv(3)(activate(conv(3, stride)(activated)))
            x = layers.Add()([x if stride == 1 else conv(1, stride)(activated), branch])
    return layers.GlobalAveragePooling2D()(activate(x))
