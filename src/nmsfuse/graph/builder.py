"""Writes a small graph operator by operator, in forms that are valid in every opset from 11 on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from nmsfuse.arrays import Array
from nmsfuse.graph import edit, surgeon
from nmsfuse.graph.opset import lowest_ir_version
from nmsfuse.spec import TensorType

OPSET = 11

Operand = str | Array | float | Sequence[int]


class Builder:
    """Tensors are names. One that no node here makes is an input of the graph."""

    def __init__(self, prefix: str) -> None:
        self.graph = gs.Graph(name="nms", opset=OPSET, ir_version=lowest_ir_version(OPSET))
        self._prefix = prefix
        self._tensors: dict[str, gs.Tensor] = {}

    @property
    def only_casts(self) -> bool:
        """Then it is valid in older opsets too."""
        return all(node.op == "Cast" for node in self.graph.nodes)

    def op(self, op_type: str, *operands: Operand, name: str = "", **attributes: Any) -> str:
        """A float operand becomes a float32 constant, and an integer or a list an int64 one."""
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        label = f"{self._prefix}{op_type}_{len(self.graph.nodes)}"
        self.node(op_type, label, inputs, [name or label], attributes)
        return name or label

    def node(
        self,
        op_type: str,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: Mapping[str, Any],
        domain: str | None = None,
    ) -> None:
        ends = ([self.tensor(n) for n in names] for names in (inputs, outputs))
        self.graph.nodes.append(gs.Node(op_type, name, dict(attributes), *ends, domain=domain))

    def constant(self, value: Operand) -> str:
        if not isinstance(value, np.ndarray):
            value = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        name = f"{self._prefix}constant_{len(self._tensors)}"
        self._tensors[name] = gs.Constant(name, value)
        return name

    def cast(self, tensor: str, dtype: str, name: str = "") -> str:
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.op("Cast", tensor, to=element, name=name)

    def slice(self, tensor: str, axis: int, start: int, count: int) -> str:
        return self.op("Slice", tensor, [start], [start + count], [axis])

    def concat(self, tensors: Sequence[str], axis: int) -> str:
        return tensors[0] if len(tensors) == 1 else self.op("Concat", *tensors, axis=axis)

    def model(
        self, types: Mapping[str, TensorType], outputs: Sequence[str] = ()
    ) -> onnx.ModelProto:
        """The graph as a model of its own. `types` has the inputs, and may have outputs."""
        self.graph.outputs = [self.tensor(name) for name in outputs]
        typed = [edit.declare(self._tensors[n], types[n]) for n in types if n in self._tensors]
        self.graph.inputs = [tensor for tensor in typed if not tensor.inputs]
        return surgeon.to_proto(self.graph)

    def tensor(self, name: str) -> gs.Tensor:
        return self._tensors.setdefault(name, gs.Variable(name))
