"""What a fused model's outputs must hold, given its NMS's results: the epilogue's reference."""

import numpy as np

from nmsfuse.arrays import Array, Arrays
from nmsfuse.exporters.post_nms import Content
from nmsfuse.exporters.signature import IS_EXACT, OUTPUTS
from nmsfuse.graph.tensors import describe, type_like
from nmsfuse.reference import extras
from nmsfuse.runtime.record import Record
from nmsfuse.spec import Detections, TensorType

# Keypoints and masks are computed, and the rest is only moved.
_COMPUTED: tuple[Content, ...] = ("keypoints", "masks", "packed")


def result_names(record: Record) -> list[str]:
    return [record.prefix + name for name in (*OUTPUTS, *[IS_EXACT] * (record.unroll is not None))]


def extra_names(record: Record) -> list[str]:
    """The tensors that keypoints and masks come from."""
    head = record.head
    fields = [*(head.keypoints.fields if head.keypoints else ())]
    fields += [*head.masks.fields, head.masks.prototypes] if head.masks else []
    priors = [record.layout.priors] if head.keypoints and record.layout.priors else []
    return [field.tensor for field in fields] + priors


def detections_in(record: Record, run: Arrays) -> Detections[Array]:
    return Detections(*(run[record.prefix + name] for name in OUTPUTS))


def output_fault(record: Record, run: Arrays, image: int) -> str | None:
    for output in record.outputs:
        got, expected = run[output.name][image], content_of(output.content, record, run, image)
        if got.dtype != output.dtype or got.shape != expected.shape:
            found, wanted = type_like(got), TensorType(output.dtype, expected.shape)
            return f"{output.name} is {describe(found)} for an image, not {describe(wanted)}"
        expected = expected.astype(output.dtype)
        allowed = np.zeros(expected.shape)
        if output.content in _COMPUTED:
            allowed += 1e-4 + 1e-5 * np.abs(expected)
            allowed[int(run[record.prefix + OUTPUTS[0]][image, 0]) :] = 0
        if output.content == "packed":
            allowed[:, :6] = 0
        wrong = ~np.isclose(got, expected, 0, allowed, equal_nan=True)
        if wrong.any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            cause = f"{output.name} holds {got[at]!s}, and should hold {expected[at]!s}"
            return f"row {at[0]}: {cause}" if at else cause
    return None


def content_of(content: Content, record: Record, run: Arrays, image: int) -> Array:
    """One image's share of an output."""
    head = record.head
    count, boxes, scores, classes, indices = (
        v[image] for v in vars(detections_in(record, run)).values()
    )
    anchors = indices[: count[0]]

    def padded(rows: Array) -> Array:
        return np.concatenate(
            [rows, np.zeros((len(indices) - len(rows), *rows.shape[1:]), rows.dtype)]
        )

    def part(other: Content) -> Array:
        return content_of(other, record, run, image)

    match content:
        case "keypoints":
            assert head.keypoints
            priors = run.get(record.layout.priors or "")
            return padded(extras.keypoints_at(head.keypoints, run, priors, image, anchors))
        case "mask_coefficients":
            assert head.masks
            return padded(extras.coefficients_at(head.masks, run, image, anchors))
        case "masks":
            assert head.masks
            assert record.frame.size
            prototypes = run[head.masks.prototypes.tensor][image]
            return extras.cropped_masks(
                part("mask_coefficients"), prototypes, boxes, record.frame.size
            )
        case "packed":
            columns = [boxes[:, :4], scores[:, None], classes[:, None], boxes[:, 4:]]
            columns += [part("keypoints").reshape(len(boxes), -1)] if head.keypoints else []
            return np.hstack(columns + ([part("mask_coefficients")] if head.masks else []))
        case "kept_masks":
            return boxes.reshape(len(boxes), *run[head.layout.levels[0].boxes.tensor].shape[2:])
        case "is_exact":
            return run[record.prefix + IS_EXACT][image]
    return {
        "count": count,
        "flat_count": count[0],
        "boxes": boxes,
        "unit_boxes": boxes.clip(0, 1),
        "boxes_and_scores": np.hstack([boxes, scores[:, None]]),
        "scores": scores,
        "classes": classes,
        "classes_or_minus_one": np.where(indices < 0, -1, classes),
        "indices": indices,
    }[content]
