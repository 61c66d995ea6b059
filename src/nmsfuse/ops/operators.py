"""`nms`, `batched_nms` and `nms_rotated` as PyTorch operators. Importing this registers them.

Each is a composite of one opaque operator, `nmsfuse::keep`. The ONNX exporter has no public way
to register a translation, but it expands composites, so there they expand to standard operators.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.onnx
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from nmsfuse.ops import onnx_export
from nmsfuse.ops.conversion import real_tensor
from nmsfuse.ops.eager import keep_tensors


# TorchScript compiles these three in place of the public functions.
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return torch.ops.nmsfuse.nms(boxes, scores, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return torch.ops.nmsfuse.batched_nms(boxes, scores, idxs, iou_threshold)


def nms_rotated(
    boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None
) -> Tensor:
    return torch.ops.nmsfuse.nms_rotated(boxes, scores, iou_threshold, idxs)


def call_operator(boxes: Any, scores: Any, groups: Any, iou: float, width: int) -> Tensor:
    """At least one input is a tensor. The others become constants on its device."""
    given = (boxes, scores, groups)
    device = next(values.device for values in given if isinstance(values, Tensor))
    boxes, scores = (v if isinstance(v, Tensor) else real_tensor(v, device) for v in given[:2])
    if groups is not None and not isinstance(groups, Tensor):
        groups = torch.as_tensor(groups, device=device)
    if width == 5:
        return nms_rotated(boxes, scores, iou, groups)
    return nms(boxes, scores, iou) if groups is None else batched_nms(boxes, scores, groups, iou)


def _fake(boxes: Tensor, scores: Tensor, groups: Tensor | None, iou: float, width: int) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _expand(boxes: Tensor, scores: Tensor, groups: Tensor | None, iou: float, width: int) -> Tensor:
    # Only the pass that expands composites uses functional tensors. The others just want a shape.
    if isinstance(boxes, FunctionalTensor) and torch.onnx.is_in_onnx_export():
        return onnx_export.for_dynamo(boxes, scores, groups, iou, width)
    return torch.ops.nmsfuse.keep(boxes, scores, groups, iou, width)


def _register(function: Callable[..., Tensor], arguments: Callable[..., tuple[Any, ...]]) -> None:
    """`arguments` turns the operator's arguments into those of `nmsfuse::keep`."""
    name = function.__name__
    _library.define(torch.library.infer_schema(function, mutates_args=(), op_name=name))
    _library.impl(name, lambda *given: _expand(*arguments(*given)), "CompositeImplicitAutograd")
    torch.onnx.register_custom_op_symbolic(  # type: ignore[attr-defined]
        f"nmsfuse::{name}",
        lambda graph, *given: onnx_export.for_torchscript(graph, *arguments(*given)),
        onnx_export.FIRST_OPSET,
    )


_library = torch.library.Library("nmsfuse", "DEF")
_library.define("keep(Tensor boxes, Tensor scores, Tensor? groups, float iou, int width) -> Tensor")
_library.impl("keep", keep_tensors, "CompositeExplicitAutograd")
torch.library.register_fake("nmsfuse::keep", _fake, lib=_library)
_register(nms, lambda boxes, scores, iou: (boxes, scores, None, iou, 4))
_register(batched_nms, lambda boxes, scores, idxs, iou: (boxes, scores, idxs, iou, 4))
_register(nms_rotated, lambda boxes, scores, iou, idxs=None: (boxes, scores, idxs, iou, 5))
