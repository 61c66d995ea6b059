"""A model's number types, and lowering its learned layers to float16."""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto

from nmsfuse.choices import Precision
from nmsfuse.errors import InputError
from nmsfuse.graph import edit
from nmsfuse.graph.model import Model
from nmsfuse.graph.tail import LEARNED

# These follow a float16 input into float16, so that a backbone has no casts inside it.
_FOLLOWERS = (
    "Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "GlobalAveragePool",
    "HardSigmoid", "HardSwish", "LeakyRelu", "MaxPool", "Mul", "Pad", "PRelu", "Relu", "Reshape",
    "Resize", "Sigmoid", "Slice", "Split", "Transpose",
)  # fmt: skip
# The inputs after the first are sizes or indices.
_ONLY_FIRST_INPUT = ("Reshape", "Resize", "Slice", "Split")


def precision_of(model: onnx.ModelProto) -> Precision:
    """The coarsest type that the model computes in."""
    if any(node.op_type.endswith("QuantizeLinear") for node in model.graph.node):
        return "int8"
    types = {tensor.data_type for tensor in model.graph.initializer}
    types |= {
        entry.i for node in model.graph.node for entry in node.attribute if entry.name == "to"
    }
    return "float16" if TensorProto.FLOAT16 in types else "float32"


def in_half(model: Model, skips: Callable[[gs.Node], bool]) -> Model:
    """For builders that no longer lower a model themselves. Inputs, outputs, the skipped nodes and
    all after the last learned layer stay float32."""
    if precision_of(model.proto) == "int8":
        raise InputError("the model is quantised, which settles its types: leave half out")
    if any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.proto.graph.initializer):
        return model
    graph = model.graph()
    feeds_learned: set[str] = set()
    for node in reversed(graph.nodes):
        if not skips(node) and (node.op in LEARNED or _any_in(node.outputs, feeds_learned)):
            feeds_learned |= {tensor.name for tensor in node.inputs}

    halves: dict[str, gs.Variable] = {}
    made_in_half: set[str] = set()
    nodes, graph.nodes = graph.nodes, []

    def half_of(tensor: gs.Tensor) -> gs.Variable:
        return halves.setdefault(tensor.name, gs.Variable(f"{tensor.name}/float16", np.float16))

    def cast(source: gs.Tensor, result: gs.Tensor, to: int) -> None:
        graph.nodes.append(gs.Node("Cast", attrs={"to": to}, inputs=[source], outputs=[result]))

    for node in nodes:
        follows = node.op in _FOLLOWERS and _any_in(node.inputs, made_in_half)
        is_lowered = node.op in LEARNED or (follows and _any_in(node.outputs, feeds_learned))
        if skips(node) or not is_lowered:
            graph.nodes.append(node)
            continue
        for position, tensor in enumerate(node.inputs):
            is_size = node.op in _ONLY_FIRST_INPUT or (node.op == "Pad" and position != 2)
            if tensor.name and not (position and is_size):
                if tensor.name not in halves:
                    cast(tensor, half_of(tensor), TensorProto.FLOAT16)
                node.inputs[position] = half_of(tensor)
        graph.nodes.append(node)
        for position, tensor in enumerate(node.outputs[: None if node.op == "Split" else 1]):
            node.outputs[position] = half_of(tensor)
            made_in_half.add(tensor.name)
            cast(half_of(tensor), tensor, TensorProto.FLOAT)
    edit.prune(graph)
    return model.with_graph(graph)


def _any_in(tensors: list[gs.Tensor], names: set[str]) -> bool:
    return any(tensor.name in names for tensor in tensors)
