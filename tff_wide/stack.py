"""All that differs between the two stacks. Import it through `backend`, which sets it up.

The reference stack is TensorFlow Federated 0.87 with TensorFlow 2.14. The portable one is
`federated-language`, into which TFF's makers moved its language, with current TensorFlow and
`tf-keras`. That language knows no TensorFlow, so the two missing functions are supplied here.
"""

import atexit
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tff_wide import machine
from tff_wide.errors import UserError

HAS_TFF = machine.has_tff()

if HAS_TFF:
    import tensorflow_federated as tff
    from tensorflow_federated.python.core.impl.context_stack import set_default_context

    PACKAGES: tuple[str, ...] = ("tensorflow", "tensorflow-federated", "keras")
    tensorflow_computation = tff.tensorflow.computation
    tensorflow_to_type = tff.types.tensorflow_to_type
    # The default context's finalizer fails, and says so, if it runs after its modules are gone.
    atexit.register(set_default_context.set_no_default_context)
else:
    import federated_language as tff
    import tf_keras
    from federated_language.proto import computation_pb2 as pb

    PACKAGES = ("tensorflow", "federated-language", "tf-keras", "keras")
    tf.keras = tf_keras  # TF_USE_LEGACY_KERAS comes too late for a script that has used tf.keras

    def tensorflow_to_type(specs: object) -> tff.Type:
        """The type of a structure of `tf.TensorSpec`s."""
        types = tf.nest.map_structure(
            lambda spec: tff.TensorType(spec.dtype.as_numpy_dtype, spec.shape.as_list()), specs
        )
        return tff.to_type(types)

    def _placeholders(type_: tff.Type) -> Any:
        if not isinstance(type_, tff.StructType):
            return tf.compat.v1.placeholder(type_.dtype, type_.shape)
        return getattr(type_.python_container, "_make", tuple)(map(_placeholders, type_))

    def _binding(value: Any) -> pb.TensorFlow.Binding:
        if isinstance(value, tuple):
            return pb.TensorFlow.Binding(struct={"element": list(map(_binding, value))})
        return pb.TensorFlow.Binding(tensor={"tensor_name": value.name})

    def _trace(
        function: Callable[..., object], parameter: tff.Type | None, **_: object
    ) -> tff.Computation:
        """Packs a function's graph as TFF does. Its values are tensors and tuples of them."""
        with tf.Graph().as_default() as graph:
            argument = () if parameter is None else _placeholders(parameter)
            whole = len(inspect.signature(function).parameters) == 1
            result = function(argument) if whole else function(*argument)
            result = tf.nest.map_structure(tf.identity, result)
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), result)
        type_ = tff.FunctionType(parameter, tensorflow_to_type(specs))
        block = pb.TensorFlow(
            parameter=None if parameter is None else _binding(argument), result=_binding(result)
        )
        block.graph_def.Pack(graph.as_graph_def())
        return tff.framework.ConcreteComputation(
            computation_proto=pb.Computation(type=type_.to_proto(), tensorflow=block),
            context_stack=tff.framework.get_context_stack(),
            annotated_type=type_,
        )

    tensorflow_computation = tff.framework.ComputationWrapper(_trace)


DEFAULT_CONTEXT = tff.framework.get_context_stack().current


def tensorflow_block(node: tff.framework.CompiledComputation) -> Any:
    """The `TensorFlow` message of a computation's block: its graph and its bindings."""
    return (node.proto if HAS_TFF else node.to_proto()).tensorflow


def field_names(type_: tff.StructType) -> list[str]:
    return tff.structure.name_list(type_) if HAS_TFF else list(type_.fields())


def require_tff(what: str) -> None:
    if not HAS_TFF:
        raise UserError(
            f"{what} needs TensorFlow Federated itself, which is the tff extra, for Python 3.11 "
            "on Linux x86-64. docs/install.md has the command."
        )
