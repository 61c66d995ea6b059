"""The types of a model's inputs and outputs."""

import onnx

from nmsfuse.spec import TensorType


def type_of(info: onnx.ValueInfoProto) -> TensorType:
    """A dynamic axis with no name gets one. A missing element type reads as float32."""
    tensor = info.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
    shape = tuple(
        axis.dim_value if axis.dim_value > 0 else axis.dim_param or f"{info.name}_{position}"
        for position, axis in enumerate(tensor.shape.dim)
    )
    return TensorType(dtype.name, shape)


def inputs_of(model: onnx.ModelProto) -> dict[str, TensorType]:
    """What has to be fed. Old models also list their weights as inputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return {info.name: type_of(info) for info in model.graph.input if info.name not in weights}


def outputs_of(model: onnx.ModelProto) -> dict[str, TensorType]:
    return {info.name: type_of(info) for info in model.graph.output}
