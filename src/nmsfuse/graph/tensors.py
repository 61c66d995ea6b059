"""Tensor types, to and from ONNX's."""

import numpy as np
import onnx

from nmsfuse.arrays import Array
from nmsfuse.spec import TensorType


def value_info(name: str, tensor: TensorType) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    return onnx.helper.make_tensor_value_info(name, element, tensor.shape)


def type_of(info: onnx.ValueInfoProto) -> TensorType:
    """A dynamic axis with no name gets one. A missing element type reads as float32."""
    tensor = info.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
    shape = tuple(
        axis.dim_value if axis.dim_value > 0 else axis.dim_param or f"{info.name}_{position}"
        for position, axis in enumerate(tensor.shape.dim)
    )
    return TensorType(dtype.name, shape)


def type_like(array: Array) -> TensorType:
    return TensorType(array.dtype.name, array.shape)


def inputs_of(model: onnx.ModelProto) -> dict[str, TensorType]:
    """What has to be fed. Old models also list their weights as inputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return {info.name: type_of(info) for info in model.graph.input if info.name not in weights}


def outputs_of(model: onnx.ModelProto) -> dict[str, TensorType]:
    return {info.name: type_of(info) for info in model.graph.output}


def describe(tensor: TensorType) -> str:
    return f"{tensor.dtype} [{','.join(map(str, tensor.shape))}]"
