"""Operator sets. ONNX's version converter works on protobuf, and graphsurgeon has none."""

import onnx
import onnx.inliner
import onnx.version_converter

from nmsfuse.errors import InputError


def opset_of(model: onnx.ModelProto) -> int:
    return max((e.version for e in model.opset_import if e.domain in ("", "ai.onnx")), default=1)


def lowest_ir_version(opset: int) -> int:
    """Engines refuse an IR version that is newer than themselves."""
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def with_opset(model: onnx.ModelProto, version: int) -> onnx.ModelProto:
    """The model itself if its opset is at least that, and otherwise a converted copy."""
    if opset_of(model) >= version:
        return model
    try:
        # The converter does not look into local functions.
        flat = onnx.inliner.inline_local_functions(model) if model.functions else model
        raised = onnx.version_converter.convert_version(flat, version)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise InputError(
            f"cannot raise the model from opset {opset_of(model)} to {version} ({error}): "
            f"export it with opset {version}, or use the plugin target"
        ) from error
    # What the converter inferred would go stale, and it names unknown axes in the outputs.
    for listed in ("value_info", "output"):
        raised.graph.ClearField(listed)
        getattr(raised.graph, listed).extend(getattr(flat.graph, listed))
    raised.ir_version = max(model.ir_version, lowest_ir_version(version))
    return raised
