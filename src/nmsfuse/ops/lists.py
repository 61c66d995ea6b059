"""torchvision's NMS functions, on NumPy arrays and on CPU or CUDA tensors."""

import sys
from typing import Any, TypeVar

import numpy as np

from nmsfuse._native import keep
from nmsfuse.errors import InputError
from nmsfuse.ops.conversion import is_tensor, real_array, real_tensor
from nmsfuse.spec.limits import MAX_SCORES

Values = TypeVar("Values")


def nms(boxes: Values, scores: Values, iou_threshold: float) -> Values:
    """The int64 positions of the boxes that greedy NMS keeps, best first.

    `boxes` are [N,4] corners and `scores` are [N]. A box is removed if its IoU with a kept, better
    one is above `iou_threshold`. There is no score threshold and no limit. Of equal scores the
    lower position is better, on every device. Swapped corners are put in order, and a box or score
    that is not finite is dropped. float64 is computed as float64, and float16 as float32.
    """
    return _keep(boxes, scores, None, iou_threshold, 4)


def batched_nms(boxes: Values, scores: Values, idxs: Values, iou_threshold: float) -> Values:
    """As `nms`, but only boxes with equal `idxs` [N] suppress each other."""
    return _keep(boxes, scores, idxs, iou_threshold, 4)


def nms_rotated(
    boxes: Values, scores: Values, iou_threshold: float, idxs: Values | None = None
) -> Values:
    """As `nms`, by exact IoU of [N,5] boxes: centre, size, and radians clockwise with y down."""
    return _keep(boxes, scores, idxs, iou_threshold, 5)


def _keep(boxes: Any, scores: Any, groups: Any, iou: float, width: int) -> Any:
    # What the kernel takes as it is goes straight there; it refuses anything else.
    try:
        if not is_tensor(boxes):
            return keep(boxes, scores, groups, iou, width)
        listed = groups if groups is None else groups.numpy()
        return sys.modules["torch"].from_numpy(
            keep(boxes.numpy(), scores.numpy(), listed, iou, width)
        )
    except (TypeError, ValueError, RuntimeError, AttributeError):
        pass
    convert = _keep_tensors if is_tensor(boxes) else _keep_arrays
    return convert(boxes, scores, groups, iou, width)


def _keep_arrays(boxes: Any, scores: Any, groups: Any, iou: float, width: int) -> Any:
    given = (real_array(values) for values in (boxes, scores))
    boxes, scores = (a.astype(np.float32) if a.itemsize == 2 else a for a in given)
    groups = groups if groups is None else np.asarray(groups)
    _check(boxes, scores, groups, iou, width)
    if groups is not None:
        groups = (
            np.unique(groups, return_inverse=True)[1] if groups.dtype.kind not in "iu" else groups
        )
        groups = groups.astype(np.int64)
    return keep(boxes.reshape(-1, width), scores, groups, float(iou), width)


def _keep_tensors(boxes: Any, scores: Any, groups: Any, iou: float, width: int) -> Any:
    torch = sys.modules["torch"]
    given = (real_tensor(values, boxes.device) for values in (boxes, scores))
    corners, scores = (t.float() if t.itemsize == 2 else t for t in given)
    groups = groups if groups is None else torch.as_tensor(groups, device=boxes.device).detach()
    _check(corners, scores, groups, iou, width)
    if groups is not None:
        groups = (
            groups.unique(return_inverse=True)[1] if groups.is_floating_point() else groups.long()
        )
    corners = corners.reshape(-1, width)
    if boxes.is_cuda:
        from nmsfuse.ops.cuda import kernels

        return kernels().keep(corners, scores, groups, float(iou))
    listed = None if groups is None else groups.cpu().numpy()
    kept = keep(corners.cpu().numpy(), scores.cpu().numpy(), listed, float(iou), width)
    return torch.from_numpy(kept).to(boxes.device)


def _check(boxes: Any, scores: Any, groups: Any, iou: float, width: int) -> None:
    shape = tuple(boxes.shape)
    if shape[1:] != (width,) and shape != (0,):
        raise InputError(f"boxes must be [N,{width}], not {list(shape)}")
    for name, values in (("scores", scores), ("idxs", groups)):
        if values is not None and tuple(values.shape) != shape[:1]:
            raise InputError(
                f"{name} must be [{shape[0]}], one for each box, not {list(values.shape)}"
            )
    if shape[0] > MAX_SCORES:
        raise InputError(f"there may be up to {MAX_SCORES:,} boxes, not {shape[0]:,}")
    if not 0 <= iou <= 1:
        raise InputError(f"iou_threshold must be between 0 and 1, not {iou!r}")
