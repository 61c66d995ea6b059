"""The standard operators after the NMS, shared by both targets: the outputs that consumers read."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from nmsfuse.choices import Format
from nmsfuse.errors import InputError
from nmsfuse.exporters.pre_nms import Frame, input_extent
from nmsfuse.exporters.signature import IS_EXACT, OUTPUTS
from nmsfuse.graph.builder import Builder
from nmsfuse.spec import BOX_WIDTH, Field, TensorType
from nmsfuse.spec.head import Head

Content = Literal[
    "count", "boxes", "scores", "classes", "indices", "is_exact", "packed",
    "keypoints", "mask_coefficients", "masks", "kept_masks",
    "flat_count", "classes_or_minus_one", "unit_boxes", "boxes_and_scores",  # of older plugins
]  # fmt: skip


@dataclass(frozen=True)
class Output:
    name: str
    content: Content
    dtype: str = "float32"


def choose_outputs(
    head: Head, format: Format, indices: bool, masks: bool, unrolled: bool
) -> tuple[Output, ...]:
    if masks and not head.masks:
        raise InputError("this head has no mask coefficients: leave masks out")
    if format == "packed" and head.geometry in ("box3d", "mask"):
        raise InputError(f"geometry {head.geometry!r} has no packed form: choose format tensors")
    packed, of_masks = format == "packed", head.geometry == "mask"
    wanted = [
        (Output("output0", "packed"), packed),
        (Output("num_dets", "count", "int32"), not packed),
        (
            Output("det_masks", "kept_masks") if of_masks else Output("det_boxes", "boxes"),
            not packed,
        ),
        (Output("det_scores", "scores"), not packed),
        (Output("det_classes", "classes", "int32"), not packed),
        (Output("det_indices", "indices", "int32"), indices),
        (Output("det_keypoints", "keypoints"), head.keypoints and not packed),
        (
            Output("det_mask_coefficients", "mask_coefficients"),
            head.masks and not (packed or masks),
        ),
        (Output("det_masks", "masks"), masks),
        (Output("is_exact", "is_exact", "bool"), unrolled),
    ]
    return tuple(output for output, is_wanted in wanted if is_wanted)


class Epilogue:
    """Reads the NMS's results under `prefix`. `seen` has the shapes of one real run."""

    def __init__(
        self,
        builder: Builder,
        prefix: str,
        head: Head,
        priors: str | None,
        frame: Frame,
        seen: Mapping[str, TensorType],
        max_det: int,
    ) -> None:
        self._builder, self._head, self._priors, self._frame = builder, head, priors, frame
        self._prefix, self._seen, self._rows = prefix, seen, max_det
        self._count, self._boxes, self._scores, self._classes, self._indices = (
            prefix + name for name in OUTPUTS
        )

    def add(self, output: Output) -> TensorType:
        """Write the nodes of one output."""
        tensor, shape = self._content(output.content)
        self._builder.cast(tensor, output.dtype, name=output.name)
        first = self._seen[self._head.tensors[0]].shape[0]
        return TensorType(output.dtype, ("batch" if self._frame.dynamic_batch else first, *shape))

    def _content(self, content: Content) -> tuple[str, tuple[int | str, ...]]:
        op, head, rows = self._builder.op, self._head, self._rows
        match content:
            case "count":
                return self._count, (1,)
            case "flat_count":
                return op("Reshape", self._count, [-1]), ()
            case "is_exact":
                return self._prefix + IS_EXACT, (1,)
            case "boxes":
                return self._boxes, (rows, BOX_WIDTH[head.geometry])
            case "unit_boxes":
                return op("Clip", self._boxes, 0.0, 1.0), (rows, 4)
            case "kept_masks":
                shape = self._seen[head.layout.levels[0].boxes.tensor].shape[2:]
                return op("Reshape", self._boxes, [0, rows, *map(int, shape)]), (rows, *shape)
            case "scores" | "classes" | "indices":
                return f"{self._prefix}nms_{content}", (rows,)
            case "classes_or_minus_one":
                spare = op("Less", self._indices, np.array(0, np.int32))
                return op("Where", spare, self._indices, self._classes), (rows,)
            case "boxes_and_scores":
                return op("Concat", self._boxes, self._column(self._scores), axis=2), (rows, 5)
            case "keypoints":
                assert head.keypoints
                return self._keypoints, (rows, head.keypoints.count, head.keypoints.values)
            case "mask_coefficients":
                assert head.masks
                return self._coefficients, (rows, head.masks.count)
            case "masks":
                return self._masks()
            case "packed":
                return self._packed()

    def _column(self, values: str) -> str:
        return self._builder.op("Reshape", values, [0, -1, 1])

    @cached_property
    def _is_spare(self) -> str:
        return self._column(self._builder.op("Less", self._indices, np.array(0, np.int32)))

    @cached_property
    def _anchors(self) -> str:
        """int64 [B,K,1], and 0 in a spare row."""
        anchors = self._builder.cast(self._column(self._indices), "int64")
        return self._builder.op("Where", self._is_spare, 0, anchors)

    def _gathered(self, fields: tuple[Field, ...], count: int) -> str:
        """float32 [B,K,count]. Gathering comes before slicing, which would copy every anchor."""
        builder, first = self._builder, fields[0].channels_first
        held = fields[0].channels([*map(int, self._seen[fields[0].tensor].shape)])
        shape = [0, held, -1] if first else [0, -1, held]
        levels = [builder.op("Reshape", field.tensor, shape) for field in fields]
        index = builder.op("Expand", self._anchors, [1, 1, held])
        if first:
            index = builder.op("Transpose", index, perm=[0, 2, 1])
        axis = 2 if first else 1
        rows = builder.op("GatherElements", builder.concat(levels, axis), index, axis=axis)
        if first:
            rows = builder.op("Transpose", rows, perm=[0, 2, 1])
        return builder.cast(builder.slice(rows, 2, fields[0].start, count), "float32")

    @cached_property
    def _coefficients(self) -> str:
        assert self._head.masks
        rows = self._gathered(self._head.masks.fields, self._head.masks.count)
        return self._builder.op("Where", self._is_spare, 0.0, rows)

    @cached_property
    def _keypoints(self) -> str:
        builder, points = self._builder, self._head.keypoints
        assert points
        op = builder.op
        rows = self._gathered(points.fields, points.count * points.values)
        values = op("Reshape", rows, [0, 0, points.count, points.values])
        if points.scale is not None and self._priors:
            priors = op("Gather", self._priors, self._anchors)
            offsets = op("Mul", builder.slice(values, 3, 0, 2), float(points.scale))
            steps = op(
                "Mul", op("Add", offsets, float(points.shift)), builder.slice(priors, 3, 2, 2)
            )
            parts = [op("Add", steps, builder.slice(priors, 3, 0, 2))]
            if points.values == 3:
                parts.append(op("Sigmoid", builder.slice(values, 3, 2, 1)))
            values = builder.concat(parts, axis=3)
        return op("Where", op("Reshape", self._is_spare, [0, 0, 1, 1]), 0.0, values)

    def _packed(self) -> tuple[str, tuple[int, int]]:
        builder, head = self._builder, self._head
        classes = self._column(builder.cast(self._classes, "float32"))
        parts = [builder.slice(self._boxes, 2, 0, 4), self._column(self._scores), classes]
        width = 6
        if head.geometry == "rotated":
            parts.append(builder.slice(self._boxes, 2, 4, 1))
            width += 1
        if head.keypoints:
            parts.append(builder.op("Reshape", self._keypoints, [0, 0, -1]))
            width += head.keypoints.count * head.keypoints.values
        if head.masks:
            parts.append(self._coefficients)
            width += head.masks.count
        return builder.concat(parts, axis=2), (self._rows, width)

    def _masks(self) -> tuple[str, tuple[int | str, ...]]:
        """Probabilities on the prototypes' grid, and 0 where a cell's centre is outside the box."""
        builder, masks = self._builder, self._head.masks
        assert masks
        op, prototypes = builder.op, builder.cast(masks.prototypes.tensor, "float32")
        grid = builder.slice(op("Shape", prototypes), 0, 2, 2)
        logits = op("MatMul", self._coefficients, op("Reshape", prototypes, [0, 0, -1]))
        values = op("Sigmoid", op("Reshape", logits, op("Concat", [0, 0], grid, axis=0)))
        cells = builder.cast(op("Gather", grid, [1, 0, 1, 0]), "float32")
        boxes = op("Mul", self._boxes, op("Div", cells, input_extent(builder, self._frame)))
        boxes = op("Reshape", boxes, [0, 0, 4, 1])
        for xy, shape in enumerate(([1, 1, 1, -1], [1, 1, -1, 1])):
            numbers = builder.cast(op("Range", 0, op("Gather", grid, 1 - xy), 1), "float32")
            centers = op("Reshape", op("Add", numbers, 0.5), shape)
            after = op("Less", builder.slice(boxes, 2, xy, 1), centers)
            inside = op("And", after, op("Less", centers, builder.slice(boxes, 2, xy + 2, 1)))
            values = op("Mul", values, builder.cast(inside, "float32"))
        static = self._seen[masks.prototypes.tensor].shape[2:]
        return values, (
            self._rows,
            *(("mask_height", "mask_width") if self._frame.dynamic_size else static),
        )
