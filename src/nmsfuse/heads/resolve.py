"""From a description and a model's outputs to a head."""

import math
from dataclasses import replace

from nmsfuse.arrays import Arrays
from nmsfuse.heads.channels import Channels, find_channels
from nmsfuse.heads.description import Description
from nmsfuse.heads.evidence import Evidence, MisfitError, cell_count, class_names
from nmsfuse.spec import Field, Layout, Level, limits
from nmsfuse.spec.head import Cells, Head, Keypoints, Masks

# Rows that name their class do not say how many classes there are.
UNKNOWN_CLASSES = 2**14


def read_head(name: str, description: Description, evidence: Evidence, others: Arrays) -> Head:
    """Raises MisfitError if the shapes do not allow it. `others` has any inner tensors named."""
    found = find_channels(description, evidence, others)
    tensors = evidence.outputs | others
    layout = _layout(description, found, evidence)
    sizes = layout.level_sizes(tensors)
    if description.variances and not description.anchors:
        raise MisfitError("its deltas need anchors: give a .npy file or a tensor with --anchors")
    keypoints = masks = None
    if found.keypoints:
        keypoints = Keypoints(found.keypoints, *found.keypoint_shape, description.keypoint_scale)
    if found.prototypes:
        count = tensors[found.prototypes].shape[1]
        masks = Masks(found.coefficients, count, Field(found.prototypes, channels_first=True))
    head = Head(
        name,
        layout,
        geometry="rotated" if found.angles else "box",
        preprocess=description.preprocess.resolved(),
        cells=_cells(description, evidence, sizes),
        anchors=Field(description.anchors) if description.anchors else None,
        normalized=description.normalized,
        center_scale=description.variances[0] if description.variances else 1,
        softmax=description.activation == "softmax",
        level_angles=found.angles if len(found.angles) > 1 else (),
        keypoints=keypoints,
        masks=masks,
        iou=description.iou,
    )
    _check_shapes(head, tensors, sizes)
    if found.angles and description.ultralytics_tasks:
        head = replace(head, method="fast", overlap="probiou")
    return head


def _layout(description: Description, found: Channels, evidence: Evidence) -> Layout:
    classes = found.score_count - bool(description.background)
    scores, boxes, objectness = found.scores, found.boxes, found.objectness
    if description.background == "first":
        scores = tuple(replace(field, start=field.start + 1) for field in scores)
        if found.per_class_boxes:
            boxes = tuple(replace(field, start=field.start + 4) for field in boxes)
    if classes == 1 and description.one_class_is_objectness and objectness:
        scores, objectness = objectness, ()
    if found.labels:
        classes = description.classes or len(class_names(evidence.metadata)) or UNKNOWN_CLASSES
    if not 1 <= classes <= limits.MAX_CLASSES or classes != (description.classes or classes):
        raise MisfitError(f"it would have {classes} classes")
    if (
        len(boxes) != len(scores)
        or len(objectness) not in (0, len(scores))
        or len(found.labels) > 1
    ):
        raise MisfitError("boxes, scores and objectness must list the same levels")
    if len(scores) > limits.MAX_LEVELS or found.bins > limits.MAX_BINS:
        raise MisfitError(f"the limits are {limits.MAX_LEVELS} levels and {limits.MAX_BINS} bins")
    is_rotated_row = found.angles and description.coding == "corners"
    return Layout(
        levels=tuple(map(Level, scores, boxes, objectness or [None] * len(scores))),
        classes=classes,
        coding="center" if is_rotated_row else description.coding,
        bins=found.bins,
        y_first=description.y_first,
        size_scale=description.variances[1] if description.variances else 1.0,
        per_class_boxes=found.per_class_boxes,
        logits=description.activation == "sigmoid",
        root_score=description.root_score,
        angles=found.angles[0] if len(found.angles) == 1 else None,
        labels=found.labels[0] if found.labels else None,
    )


def _cells(description: Description, evidence: Evidence, sizes: list[int]) -> tuple[Cells, ...]:
    if description.cell_offset is None:
        return ()
    shapes = description.cell_anchors
    per_cell = len(shapes[0]) if shapes else 1
    if description.strides:
        strides = tuple(description.strides)
    elif len(sizes) > 1:
        strides = tuple(evidence.stride(size, per_cell) for size in sizes)
    else:
        strides = evidence.pyramid(sizes[0], per_cell) or ()
    if per_cell * cell_count(evidence.size, strides) != sum(sizes):
        raise MisfitError(f"{sum(sizes)} anchors fit no grid at input size {evidence.size}")
    if shapes and (len(shapes) != len(strides) or {len(level) for level in shapes} != {per_cell}):
        raise MisfitError(
            f"cell_anchors must list {per_cell} sizes for each of {len(strides)} levels"
        )
    # The anchors are listed from the finest level on, whatever the order of the outputs.
    return tuple(
        Cells(stride, description.cell_offset, size)
        for stride in strides
        for size in (shapes[sorted(strides).index(stride)] if shapes else [None])
    )


def _check_shapes(head: Head, tensors: Arrays, sizes: list[int]) -> None:
    def check(field: Field | None, anchors: int, channels: int) -> None:
        if field is None:
            return
        shape = tensors[field.tensor].shape
        held, rest = divmod(math.prod(shape[1:]), max(anchors, 1))
        if rest or held < field.start + channels or tensors[field.tensor].dtype.kind not in "fiu":
            raise MisfitError(
                f"{field.tensor} {list(shape)} does not hold {field.start + channels} channels "
                f"for each of {anchors} anchors"
            )

    layout = head.layout
    sets = layout.classes if layout.per_class_boxes else 1
    for level, size in zip(layout.levels, sizes, strict=True):
        check(level.scores, size, layout.score_channels)
        check(level.boxes, size, 4 * layout.bins * sets)
        check(level.objectness, size, 1)
    check(layout.angles, sum(sizes), 1)
    check(layout.labels, sum(sizes), 1)
    extras = [(head.level_angles, 1)]
    if head.keypoints:
        extras.append((head.keypoints.fields, head.keypoints.count * head.keypoints.values))
    if head.masks:
        extras.append((head.masks.fields, head.masks.count))
    for fields, channels in extras:
        if len(fields) not in (0, len(sizes)):
            raise MisfitError("angles, keypoints and mask coefficients must list every level")
        for field, size in zip(fields, sizes, strict=False):
            check(field, size, channels)
    if head.anchors and tensors[head.anchors.tensor].shape[-2:] != (sum(sizes), 4):
        raise MisfitError(f"the anchors must be [{sum(sizes)},4] centres and sizes")
