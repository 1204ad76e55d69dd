"""The uses of TensorFlow's and TFF's private interfaces that the runtimes cannot avoid.

They import a computation's block of TensorFlow, and set up TFF's own executor.
"""

import uuid
from typing import Any

from tff_wide.backend import stack, tf, tff

# isort: split
from tensorflow.python.saved_model import function_deserialization


def inline_block(node: Any, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Adds a block of TensorFlow to the graph being traced, and returns its flat results."""
    proto = stack.tensorflow_block(node)
    graph_def = tf.compat.v1.GraphDef()
    proto.graph_def.Unpack(graph_def)
    for body in (graph_def.node, *(f.node_def for f in graph_def.library.function)):
        for node_def in body:
            node_def.attr.pop("_gradient_op_type", None)  # gone by now, and TensorFlow would warn
            node_def.attr.pop("_class", None)  # it may name a placeholder
    _load_functions(graph_def)
    if proto.initialize_op:
        _initialize_first(graph_def, proto.initialize_op)

    given = dict(zip(_tensor_names(proto.parameter), inputs, strict=True))
    # The arguments take the placeholders' place. XLA refuses even one that nothing reads.
    nodes = [node_def for node_def in graph_def.node if f"{node_def.name}:0" not in given]
    read = {name.removesuffix(":0") + ":0" for node_def in nodes for name in node_def.input}
    if proto.session_token_tensor_name:
        nodes = [n for n in nodes if f"{n.name}:0" != proto.session_token_tensor_name]
    outputs = tf.graph_util.import_graph_def(
        tf.compat.v1.GraphDef(node=nodes, versions=graph_def.versions),
        input_map={name: tf.identity(x) for name, x in given.items() if name in read},
        return_elements=_tensor_names(proto.result),
    )
    return outputs or []


def _load_functions(graph_def: Any) -> None:
    """Loop bodies imported with a graph would vanish at garbage collection. Loaded as functions,
    they live as long as the outermost graph."""
    functions = function_deserialization.load_function_def_library(graph_def.library)
    graph = tf.compat.v1.get_default_graph()
    for function in functions.values():
        function.add_to_graph(graph)
    while getattr(getattr(graph, "outer_graph", None), "building_function", False):
        graph = graph.outer_graph
    graph.add_to_collection("tff_wide_functions", functions)
    for node_def in graph_def.node:
        function_deserialization.fix_node_def(node_def, functions, "")


def _initialize_first(graph_def: Any, initializer: str) -> None:
    """Gives a block variables of its own, and makes all else in it wait for their first values."""
    before = {
        n.name for n in tf.compat.v1.graph_util.extract_sub_graph(graph_def, [initializer]).node
    }
    for node_def in graph_def.node:
        if node_def.op == "VarHandleOp":
            node_def.attr["shared_name"].s = uuid.uuid4().hex.encode()
        if node_def.name not in before:
            node_def.input.append(f"^{initializer}")


def _tensor_names(binding: Any) -> list[str]:
    if binding.HasField("tensor"):
        return [binding.tensor.tensor_name]
    if binding.HasField("sequence"):
        return [binding.sequence.variant_tensor_name]
    return [name for element in binding.struct.element for name in _tensor_names(element)]


def native_context(executors: Any) -> Any:
    """TFF's native context, on executors of our choosing."""
    from tensorflow_federated.python.core.backends.native import compiler
    from tensorflow_federated.python.core.environments.tensorflow_frontend import (
        tensorflow_computation,
    )

    return tff.framework.SyncExecutionContext(
        executor_fn=executors,
        compiler_fn=compiler.desugar_and_transform_to_native,
        transform_args=tensorflow_computation.transform_args,
        transform_result=tensorflow_computation.transform_result,
    )
