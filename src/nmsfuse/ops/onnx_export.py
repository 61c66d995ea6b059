"""`nms` and `batched_nms` as a graph around ONNX's NonMaxSuppression, for PyTorch's two exporters.

The operator does not get the scores, since it specifies no order for ties. The boxes are sorted by
TopK, which puts the lower position first, and the operator gets their ranks, from N down to 1. Each
group is one of its classes. A rank of 0, which is under its score threshold, leaves a box out of
the other groups, and out of all groups if the box or its score is not finite.
"""

from typing import Any

import torch
from torch import Tensor

from nmsfuse.errors import InputError
from nmsfuse.ops.eager import check_threshold
from nmsfuse.spec.limits import MAX_SCORES

FIRST_OPSET = 11
_RANK_THRESHOLD = 0.5
_SHORT_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_ONNX_FLOAT, _ONNX_DOUBLE = 1, 11


def for_dynamo(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, iou: float, width: int
) -> Tensor:
    _check(boxes.dtype, width)
    check_threshold(iou)
    boxes = boxes.float()
    scores = scores.float() if scores.dtype in _SHORT_FLOATS else scores.double()
    valid = boxes.isfinite().all(dim=1) & scores.isfinite()
    order = torch.where(valid, scores, 0).argsort(descending=True)
    ranks = torch.arange(boxes.shape[0], 0, -1, device=boxes.device).float()
    ranks = torch.where(valid[order], ranks, 0)[None]
    if groups is not None:
        ranks = torch.where(groups[order] == groups.unique()[:, None], ranks, 0)
    limits = [torch.tensor([value]) for value in (MAX_SCORES, float(iou), _RANK_THRESHOLD)]
    # `nonzero` only supplies a data-dependent length. Nothing reads its values.
    length = valid.nonzero().shape[0]
    selected = torch.onnx.ops.symbolic(
        "NonMaxSuppression",
        [boxes[order][None], ranks[None], *limits],
        dtype=torch.int64,
        shape=[length, 3],
    )
    return order[selected[:, 2].sort().values]


def for_torchscript(graph: Any, boxes: Any, scores: Any, groups: Any, iou: Any, width: int) -> Any:
    """The same graph, for the exporter that takes ONNX nodes and not tensor operations."""
    # A scripted graph may not know a value's type.
    _check(boxes.type().dtype() or torch.float32, width)
    op = graph.op

    def constant(values: Any) -> Any:
        return op("Constant", value_t=torch.tensor(values))

    def with_batch(values: Any) -> Any:
        return op("Expand", values, constant([1, 1, 1]))

    def sort(values: Any, descending: bool) -> Any:
        return op("TopK", values, op("Shape", values), largest_i=int(descending), outputs=2)

    def is_not_finite(values: Any) -> Any:
        return op("IsNaN", op("Sub", values, values))

    boxes, zero = op("Cast", boxes, to_i=_ONNX_FLOAT), constant(0.0)
    score_type = _ONNX_FLOAT if scores.type().dtype() in _SHORT_FLOATS else _ONNX_DOUBLE
    scores = op("Cast", scores, to_i=score_type)
    # A product sums the rows, because ReduceSum's arguments differ between opsets.
    flags = op("Cast", is_not_finite(boxes), to_i=_ONNX_FLOAT)
    bad_boxes = op("Greater", op("MatMul", flags, constant([1.0] * 4)), zero)
    invalid = op("Or", bad_boxes, is_not_finite(scores))
    comparable = op("Where", invalid, op("Cast", zero, to_i=score_type), scores)
    order = sort(comparable, descending=True)[1]
    ranks = op("Range", op("Size", scores), constant(0), constant(-1))
    ranks = op("Where", op("Gather", invalid, order), zero, op("Cast", ranks, to_i=_ONNX_FLOAT))
    ranks = op("Flatten", ranks, axis_i=0)
    if groups is not None:
        ids = op("Flatten", op("Unique", groups), axis_i=1)
        ranks = op("Where", op("Equal", op("Gather", groups, order), ids), ranks, zero)
    selected = op(
        "NonMaxSuppression",
        with_batch(op("Gather", boxes, order)),
        with_batch(ranks),
        constant([MAX_SCORES]),
        op("Reshape", op("Cast", iou, to_i=_ONNX_FLOAT), constant([1])),
        constant([_RANK_THRESHOLD]),
    )
    kept = op("Gather", selected, constant(2), axis_i=1)
    return op("Gather", order, sort(kept, descending=False)[0])


def _check(box_type: torch.dtype, width: int) -> None:
    if width != 4:
        raise InputError(
            "ONNX has no operator for nms_rotated: export "
            'nmsfuse.NMSModule(NMS(geometry="rotated"), classes) with dynamo=True in its place'
        )
    if box_type not in _SHORT_FLOATS:
        raise InputError(
            f"ONNX's NonMaxSuppression is float32, and would round these {box_type} boxes: "
            "subtract any large offset, and pass boxes.float()"
        )
