"""Tests a head by what it makes of one run. Each function returns an objection, or None."""

from typing import NamedTuple

import numpy as np

from nmsfuse.arrays import Array
from nmsfuse.heads.decoded import decode_all
from nmsfuse.heads.description import Signs
from nmsfuse.heads.evidence import Evidence, class_names
from nmsfuse.spec.head import Head


class Statistics(NamedTuple):
    """One row for each anchor."""

    raw_boxes: Array
    class_values: Array
    objectness: Array
    labels: Array
    centers: Array
    sizes: Array

    @classmethod
    def of(cls, head: Head, evidence: Evidence) -> "Statistics":
        reader, boxes, _, _ = decode_all(head, evidence.tensors, evidence.size)
        centers, sizes = boxes[:, :2], boxes[:, 2:4]
        if head.geometry == "box":
            with np.errstate(all="ignore"):
                centers, sizes = (centers + sizes) / 2, sizes - centers
        return cls(
            raw_boxes=reader.of_levels("boxes", 4).numpy(),
            class_values=reader.of_levels("scores", head.layout.score_channels).numpy(),
            objectness=reader.objectness().numpy()[
                : None if head.layout.levels[0].objectness else 0
            ],
            labels=reader.of_head(reader.layout.labels).numpy(),
            centers=centers,
            sizes=sizes,
        )


def nonsense_in(head: Head, found: Statistics, size: tuple[int, int]) -> str | None:
    """What no detector gives. This is all that can stand against a head that the user declared."""
    layout, side = head.layout, max(size)
    values = np.concatenate([found.class_values.ravel(), found.objectness.ravel()])
    values = values[np.isfinite(values)]
    # A float16 or quantised sigmoid may overshoot a little.
    if not layout.logits and values.size and (values.min() < -0.01 or values.max() > 1.01):
        return f"its scores run from {values.min():.3g} to {values.max():.3g}, not from 0 to 1"
    if (found.labels != np.floor(found.labels)).mean() > 0.01:
        return "its class ids are not whole numbers"
    if layout.coding == "center" and (found.raw_boxes[:, 2:4] < 0).mean() > 0.02:
        return "many of its boxes have a negative size"
    if not np.median(np.nan_to_num(found.sizes, nan=np.inf)) < 20 * side:
        return "its boxes are far larger than the image"
    extent = np.nanmax(np.abs(found.centers))
    if side >= 64 and len(found.centers) >= 64 and 0 < extent < side / 40:
        return f"all its boxes lie within {extent:.2g} pixels of one corner"
    return None


def doubt_about(head: Head, signs: Signs, found: Statistics, evidence: Evidence) -> str | None:
    """What makes a head too unlikely to be chosen unasked."""
    assert evidence.size
    layout, extent = head.layout, np.array(evidence.size[::-1])
    inside = (np.abs(found.centers / extent - 0.5) < 0.75).all(axis=1)
    if inside.mean() < 0.8:
        return "many of its boxes lie outside the image"
    # Rows are a detector's best guesses, which may all be in one place.
    if not layout.labels and (np.ptp(found.centers[inside], axis=0) < extent / 4).any():
        return "its boxes do not spread over the image"
    if layout.logits and 0 <= found.class_values.min() <= found.class_values.max() <= 1:
        return "its logits look like probabilities"
    if doubt := _doubt_about_coding(head, found.raw_boxes):
        return doubt
    names = class_names(evidence.metadata)
    if names and len(names) != layout.classes:
        return f"it has {layout.classes} classes, and the metadata names {len(names)}"
    return _missing_sign(head, signs, found, evidence)


def _doubt_about_coding(head: Head, raw: Array) -> str | None:
    in_order = (raw[:, 2:4] >= raw[:, :2]).all(axis=1).mean()
    coding = head.layout.coding
    if coding == "corners" and in_order < 0.9:
        return "its corners are out of order"
    # A second corner moves with the first; a size does not move with the centre.
    could_be_corners = coding == "center" and in_order > 0.98 and raw[:, :3].std(axis=0).all()
    if could_be_corners and np.corrcoef(raw[:, 0], raw[:, 2])[0, 1] > 0.5:
        return "its sizes look like corners"
    return None


def _missing_sign(head: Head, signs: Signs, found: Statistics, evidence: Evidence) -> str | None:
    anchors = len(found.centers)
    if signs.anchors_per_cell and not evidence.pyramid(anchors, signs.anchors_per_cell):
        return f"{anchors} anchors are not {signs.anchors_per_cell} for each cell"
    if signs.constant_objectness not in (None, bool((found.objectness == 1).all())):
        return "its objectness is of the wrong kind"
    if signs.classes not in (None, head.layout.classes):
        return f"it has {head.layout.classes} classes"
    return None
