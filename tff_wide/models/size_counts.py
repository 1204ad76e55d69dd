"""How large a model is: its parameters, activations and arithmetic."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tff_wide.backend import tf
from tff_wide.models import adapters
from tff_wide.models.adapters import Layer, Model
from tff_wide.models.layer_hooks import observed, trace
from tff_wide.models.layer_kinds import TRANSPOSED, all_layers, is_a, linear_maps


class ModelSize(NamedTuple):
    parameters: int  # trainable
    activations: int  # numbers that a forward pass produces for one example
    forward_flops: int  # for one example: two for each multiply-add of a matrix product
    unfactored: int = 0  # parameters outside Dense layers, for which a kernel needs rows of J


def model_size(model: Model, input_shape: tuple[int, ...]) -> ModelSize:
    """Sizes a model, or a sketch of one, from a symbolic pass over one example of this shape."""
    everything = all_layers(model)
    recurrent = [layer for layer in everything if is_a(layer, "RNN")]
    cells = [cell for layer in recurrent for cell in all_layers(layer)[1:]]
    outer = [layer for layer in everything if layer not in cells]
    known = [layer for layer in outer if layer in recurrent or linear_maps(layer)]
    leaves = [layer for layer in outer if layer in known or len(all_layers(layer)) == 1]
    activations = products = 0

    def count(layer: Layer, inputs: Any, call: Callable[[], Any]) -> Any:
        nonlocal activations, products
        outputs = call()
        x, y = (tf.nest.flatten(tensors)[0] for tensors in (inputs, outputs))
        activations += _elements(y.shape) if tf.is_tensor(y) else 0
        if layer in known:
            products += _layer_products(layer, x.shape, y.shape)
        return outputs

    seeds = itertools.repeat((0, 0))
    with adapters.of(model).holding(model, {}, seeds, ()), observed(leaves, count):
        spec = tf.TensorSpec([1, *input_shape], model.dtype)
        traced = trace(lambda x: model(x, training=False), known, spec)
    others = [op for op in traced.function.graph.get_operations() if op not in traced.makers]
    products += sum(map(_operation_products, others))
    parameters = count_parameters(model)
    dense = sum(count_parameters(layer) for layer in everything if is_a(layer, "Dense"))
    return ModelSize(parameters, max(activations, 1), 2 * products, parameters - dense)


def count_parameters(model: Model) -> int:
    """The length of θ."""
    return sum(math.prod(variable.shape) for variable in model.trainable_weights)


def _layer_products(layer: Layer, x: tf.TensorShape, y: tf.TensorShape) -> int:
    """The multiply-adds of a known kind of layer, from the shapes of its input and output."""
    if is_a(layer, "Embedding"):
        return 0
    if is_a(layer, "RNN"):
        return _recurrent_products(layer, x, y)
    maps = linear_maps(layer)
    if is_a(layer, *TRANSPOSED):
        return _elements(x) * maps[0].fan_out
    positions = _elements(y) // maps[-1].units
    return positions * sum(part.fan_in * part.units for part in maps)


def _recurrent_products(layer: Layer, x: tf.TensorShape, y: tf.TensorShape) -> int:
    weights = [w for w in layer.weights if w.shape.rank > 1 and "bias" not in w.name]
    positions = _elements(x[:2])  # sequences × steps
    if filters := getattr(layer, "filters", None):  # a convolutional LSTM
        positions = _elements(y) // filters * (1 if layer.return_sequences else x[1] or 1)
    return positions * sum(_elements(weight.shape) for weight in weights)


def _operation_products(operation: tf.Operation) -> int:
    """The multiply-adds of an operation in a custom layer, or in attention's scores."""
    if operation.type in ("MatMul", "BatchMatMulV2", "BatchMatMulV3"):
        flipped = operation.get_attr("transpose_a" if operation.type == "MatMul" else "adj_x")
        left = operation.inputs[0].shape
        summed = [left[-2 if flipped else -1]] if left.rank else []
    elif operation.type == "Einsum":
        summed = _summed_axes(operation)
    elif operation.type in ("Conv2D", "Conv3D"):
        summed = operation.inputs[1].shape[:-1]
    elif operation.type == "DepthwiseConv2dNative":
        summed = operation.inputs[1].shape[:2]
    else:
        return 0
    return _elements(operation.outputs[0].shape) * _elements(tf.TensorShape(summed))


def _summed_axes(einsum: tf.Operation) -> list[int | None]:
    operands, result = einsum.get_attr("equation").decode().split("->")
    before, _, after = operands.split(",")[0].partition("...")
    shape = einsum.inputs[0].shape
    sizes = {axis: shape[i] for i, axis in enumerate(before)}
    sizes |= {axis: shape[i - len(after)] for i, axis in enumerate(after)}
    return [size for axis, size in sizes.items() if axis not in result]


def _elements(shape: tf.TensorShape) -> int:
    """The product of the sizes that are known."""
    return math.prod(size or 1 for size in shape) if shape.rank else 1
