"""Detections in an image's own pixels."""

from dataclasses import dataclass

from nmsfuse.arrays import Array


@dataclass(frozen=True)
class Patch:
    """A mask, as the part of the image that it lies in."""

    left: int
    top: int
    pixels: Array  # bool [height,width]


@dataclass(frozen=True)
class Found:
    """One image's detections, best first."""

    boxes: Array  # [n,4] corners within the image, or [n,5] centre, size and radians
    scores: Array
    classes: Array
    names: tuple[str, ...]
    keypoints: Array | None = None  # [n,P,2 or 3]
    masks: tuple[Patch, ...] | None = None
