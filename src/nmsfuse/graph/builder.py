"""Writes a small model operator by operator, in forms that are valid in every opset from 11 on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nmsfuse.arrays import Array
from nmsfuse.graph.tensors import value_info
from nmsfuse.spec import TensorType

OPSET = 11

Operand = str | Array | float | Sequence[int]


class Builder:
    """Tensors are names. One that no node here makes is an input of the model."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    @property
    def only_casts(self) -> bool:
        """Then it is valid in older opsets too."""
        return all(node.op_type == "Cast" for node in self._nodes)

    def op(self, op_type: str, *operands: Operand, name: str = "", **attributes: Any) -> str:
        """A float operand becomes a float32 constant, and an integer or a list an int64 one."""
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        label = f"{self._prefix}{op_type}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [name or label], label, **attributes))
        return name or label

    def constant(self, value: Operand) -> str:
        if not isinstance(value, np.ndarray):
            value = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        name = f"{self._prefix}constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(value, name))
        return name

    def cast(self, tensor: str, dtype: str, name: str = "") -> str:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.op("Cast", tensor, to=element, name=name)

    def slice(self, tensor: str, axis: int, start: int, count: int) -> str:
        return self.op("Slice", tensor, [start], [start + count], [axis])

    def concat(self, tensors: Sequence[str], axis: int) -> str:
        return tensors[0] if len(tensors) == 1 else self.op("Concat", *tensors, axis=axis)

    def model(
        self, types: Mapping[str, TensorType], outputs: Sequence[str] = ()
    ) -> onnx.ModelProto:
        """`types` needs the inputs only if the model is to run on its own."""
        made = {c.name for c in self._constants} | {node.output[0] for node in self._nodes}
        read = dict.fromkeys([*(name for node in self._nodes for name in node.input), *outputs])
        inputs = [value_info(n, types[n]) for n in read if n not in made and n in types]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        return new_model(helper.make_graph(self._nodes, "piece", inputs, results, self._constants))


def new_model(graph: onnx.GraphProto, opset: int = OPSET) -> onnx.ModelProto:
    """With the lowest IR version that serves, since engines refuse one newer than themselves."""
    opsets = [helper.make_opsetid("", opset)]
    ir_version = helper.find_min_ir_version_for(opsets)
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)
