"""The last nodes of a detector: those between its last learned layers and its outputs."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx

from nmsfuse.graph import edit

LEARNED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MOVES_DATA = (
    "Concat",
    "Reshape",
    "Transpose",
    "Identity",
    "Cast",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
)
_QUANTISES = ("QuantizeLinear", "DequantizeLinear")


class Tail(NamedTuple):
    operators: frozenset[str]
    taps: tuple[str, ...]  # the outputs of the learned layers


def tail_of(model: onnx.ModelProto, outputs: Iterable[str]) -> Tail:
    made_by = edit.producers(model)
    operators: set[str] = set()
    taps: list[str] = []
    seen: set[str] = set()
    open_names = list(outputs)
    while open_names:
        name = open_names.pop()
        if name in seen or name not in made_by:
            continue
        seen.add(name)
        source = _source(name, made_by, _QUANTISES)
        if source and source.op_type in LEARNED and not _is_expectation(source, made_by):
            taps.append(name)
        elif made_by[name].op_type != "Shape":
            operators.add(made_by[name].op_type)
            open_names.extend(sorted(edit.reads(made_by[name])))
    return Tail(frozenset(operators), tuple(taps))


def unquantise_outputs(model: onnx.ModelProto) -> int:
    """Bypass the Q/DQ pairs around the Concat nodes that assemble the outputs, and count them.

    One 8-bit scale for pixels and probabilities together rounds every score to 0.
    """
    made_by = edit.producers(model)
    bypassed = 0

    def visit(name: str, under_concat: bool) -> None:
        nonlocal bypassed
        node = made_by.get(name)
        if node is None:
            return
        quantiser = made_by.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        if quantiser is not None and quantiser.op_type == "QuantizeLinear":
            real = quantiser.input[0]
            source = _source(real, made_by, set(_MOVES_DATA + _QUANTISES) - {"Concat"})
            if (
                source
                and (source.op_type == "Concat" or under_concat)
                and source.op_type not in LEARNED
            ):
                node.CopyFrom(onnx.helper.make_node("Identity", [real], [name], node.name))
                bypassed += 1
                visit(real, under_concat)
        elif node.op_type in _MOVES_DATA:
            for operand in node.input if node.op_type == "Concat" else node.input[:1]:
                visit(operand, under_concat or node.op_type == "Concat")

    for info in model.graph.output:
        visit(info.name, under_concat=False)
    return bypassed


def _source(
    name: str, made_by: dict[str, onnx.NodeProto], through: Iterable[str]
) -> onnx.NodeProto | None:
    node = made_by.get(name)
    while node is not None and node.op_type in through:
        node = made_by.get(node.input[0])
    return node


def _is_expectation(node: onnx.NodeProto, made_by: dict[str, onnx.NodeProto]) -> bool:
    """YOLOv8 takes the mean of its distance bins with a fixed convolution after a softmax."""
    source = _source(node.input[0], made_by, _MOVES_DATA + _QUANTISES)
    return source is not None and source.op_type == "Softmax"
