"""Lowers a model's learned layers to float16, for builders that no longer do so themselves."""

from collections.abc import Callable

import onnx
from onnx import TensorProto, helper

from nmsfuse.errors import InputError
from nmsfuse.graph import edit
from nmsfuse.graph.tail import LEARNED

# These follow a float16 input into float16, so that a backbone has no casts inside it.
_FOLLOWERS = (
    "Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "GlobalAveragePool",
    "HardSigmoid", "HardSwish", "LeakyRelu", "MaxPool", "Mul", "Pad", "PRelu", "Relu", "Reshape",
    "Resize", "Sigmoid", "Slice", "Split", "Transpose",
)  # fmt: skip
# The inputs after the first are sizes or indices.
_ONLY_FIRST_INPUT = ("Reshape", "Resize", "Slice", "Split")


def lower_to_half(model: onnx.ModelProto, spares: Callable[[onnx.NodeProto], bool]) -> None:
    """Inputs, outputs, the spared nodes and all after the last learned layer stay float32."""
    graph = model.graph
    if any(node.op_type == "QuantizeLinear" for node in graph.node):
        raise InputError("the model is quantised, which settles its types: leave half out")
    if any(tensor.data_type == TensorProto.FLOAT16 for tensor in graph.initializer):
        return
    feeds_learned: set[str] = set()
    for node in reversed(graph.node):
        if not spares(node) and (node.op_type in LEARNED or feeds_learned & set(node.output)):
            feeds_learned |= set(node.input)

    halves: dict[str, str] = {}
    made_in_half: set[str] = set()
    casts = []
    for node in graph.node:
        follows = node.op_type in _FOLLOWERS and not made_in_half.isdisjoint(node.input)
        if spares(node) or not (
            node.op_type in LEARNED or (follows and feeds_learned & set(node.output))
        ):
            continue
        for position, name in enumerate(node.input):
            is_size = position and (
                node.op_type in _ONLY_FIRST_INPUT or (node.op_type == "Pad" and position != 2)
            )
            if name and not is_size:
                if name not in halves:
                    halves[name] = f"{name}/float16"
                    casts.append(
                        helper.make_node("Cast", [name], [halves[name]], to=TensorProto.FLOAT16)
                    )
                node.input[position] = halves[name]
        for position, name in enumerate(
            node.output if node.op_type == "Split" else node.output[:1]
        ):
            node.output[position] = halves[name] = f"{name}/float16"
            made_in_half.add(name)
            casts.append(helper.make_node("Cast", [halves[name]], [name], to=TensorProto.FLOAT))
    graph.node.extend(casts)
    edit.prune(model)
    edit.sort_nodes(model)
