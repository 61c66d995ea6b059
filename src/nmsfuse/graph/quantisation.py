"""Where a quantised model's Q/DQ pairs get in the way."""

from collections.abc import Iterable

import onnx

from nmsfuse.graph import query
from nmsfuse.graph.tail import LEARNED, MOVES_DATA, QUANTISES

# ONNX Runtime drops the first two, and copies a Q/DQ pair forward past the others.
_PASS_ON = (
    "Identity", "Cast", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"
)  # fmt: skip


def shared_scales(model: onnx.ModelProto) -> dict[str, str]:
    """The Q/DQ pairs around the Concat nodes that assemble the outputs, as result and source.

    One 8-bit scale for pixels and probabilities together rounds every score to 0.
    """
    made_by = query.producers(model)
    pairs: dict[str, str] = {}

    def visit(name: str, under_concat: bool) -> None:
        node = made_by.get(name)
        if node is None:
            return
        quantiser = made_by.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        if quantiser is not None and quantiser.op_type == "QuantizeLinear":
            real = quantiser.input[0]
            source = query.source_of(real, made_by, set(MOVES_DATA + QUANTISES) - {"Concat"})
            is_joined = source and (source.op_type == "Concat" or under_concat)
            if source and is_joined and source.op_type not in LEARNED:
                pairs[name] = real
                visit(real, under_concat)
        elif node.op_type in MOVES_DATA:
            for operand in node.input if node.op_type == "Concat" else node.input[:1]:
                visit(operand, under_concat or node.op_type == "Concat")

    for info in model.graph.output:
        visit(info.name, under_concat=False)
    return pairs


def dequantised(model: onnx.ModelProto, names: Iterable[str]) -> list[str]:
    """Those of these tensors that hold a DequantizeLinear's values, at most rearranged."""
    made_by = query.producers(model)
    sources = {name: query.source_of(name, made_by, _PASS_ON) for name in names}
    return [name for name, node in sources.items() if node and node.op_type == "DequantizeLinear"]


def aborts_onnxruntime(model: onnx.ModelProto) -> bool:
    """Its Q/DQ propagation ends the process when it reaches a tensor that a subgraph reads."""
    if not any(node.op_type == "DequantizeLinear" for node in model.graph.node):
        return False
    made_by = query.producers(model)
    captured = set().union(*map(query.captured, model.graph.node))
    sources = (query.source_of(n, made_by, _PASS_ON[:2]) for n in dequantised(model, captured))
    return any(node and node.op_type != "DequantizeLinear" for node in sources)
