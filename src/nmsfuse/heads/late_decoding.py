"""Reads a head before its decoding, so that only candidates are decoded and those nodes can go."""

from typing import NamedTuple

import numpy as np

from nmsfuse.arrays import Array, Arrays
from nmsfuse.graph.model import Model
from nmsfuse.heads.decoded import decode_all
from nmsfuse.heads.evidence import Evidence
from nmsfuse.heads.late_proposals import late_heads
from nmsfuse.reference import extras
from nmsfuse.spec.head import Head
from nmsfuse.spec.inputs import Size


class LateHead(NamedTuple):
    head: Head
    decoder: Model  # the nodes that are no longer needed


def find_late_head(head: Head, evidence: Evidence) -> LateHead | None:
    """The first proposal that decodes random raw outputs as the model's own nodes do."""
    decoding = evidence.decodings.get(head.layout.levels[0].scores.tensor)
    if decoding is None or evidence.size is None:
        return None
    tensors = evidence.tensors | decoding.tensors
    maps = {name: tensors[name] for name in decoding.raw_outputs}
    for late in late_heads(head, maps, tensors, evidence.size):
        if decode_alike(late, head, tensors, evidence.size):
            return LateHead(late, decoding.decoder)
    return None


def decode_alike(late: Head, original: Head, tensors: Arrays, size: Size) -> bool:
    """At every anchor of the first image, to the original's own rounding."""
    is_half = tensors[late.layout.levels[0].boxes.tensor].dtype == np.float16
    rounding = 4 * 2.0**-10 if is_half else 32 * 2.0**-23
    both = zip(_everything(late, tensors, size), _everything(original, tensors, size), strict=True)
    for ours, expected in both:
        finite = np.isfinite(expected)
        allowed = rounding * np.abs(expected).max(initial=1, where=finite)
        if ours.shape != expected.shape or not (np.abs(ours - expected) <= allowed).all(
            where=finite
        ):
            return False
    return True


def _everything(head: Head, tensors: Arrays, size: Size) -> list[Array]:
    _, boxes, scores, priors = decode_all(head, tensors, size)
    anchors = np.arange(len(boxes))
    parts = [boxes[:, :4], boxes[:, 4:], scores]
    if head.keypoints:
        points = extras.keypoints_at(head.keypoints, tensors, priors, 0, anchors)
        parts += [points[..., :2], points[..., 2:]]
    if head.masks:
        parts.append(extras.coefficients_at(head.masks, tensors, 0, anchors))
    return parts
