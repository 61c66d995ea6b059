"""How far a result may lie from the reference's. docs/verification.md explains the table."""

from dataclasses import dataclass, replace

import numpy as np

from nmsfuse.arrays import Array, Arrays
from nmsfuse.choices import Precision
from nmsfuse.spec import Geometry, Recipe
from nmsfuse.spec.head import Head


@dataclass(frozen=True)
class Tolerance:
    score: float  # of a score's logit, and in the exact replay of the score itself
    decayed: float  # of a decayed score's original value
    overlap: float  # of the overlap threshold
    coordinate: float  # of a box's largest coordinate
    size: float  # of its longer side, on top of that
    voted: float  # in place of `size`, for a box that others have voted on
    extras: float  # of a detection's largest keypoint value or mask coefficient
    mask: float  # of a probability of 1

    @property
    def is_exact(self) -> bool:
        """Both sides read the same raw tensors, so equal inputs must give equal scores."""
        return self.size == 0

    def of_scores(self, scores: Array) -> Array:
        scores = np.abs(scores)
        if self.is_exact:
            return self.score * scores
        # The error of the logit, the rounding of the score, and that of ONNX Runtime's sigmoid.
        return (self.score * (1 - np.minimum(scores, 1)) + self.coordinate) * scores + 2e-7

    def of_boxes(self, boxes: Array, geometry: Geometry, are_voted: bool = False) -> Array:
        share = self.voted if are_voted else self.size
        largest = np.abs(boxes).max(axis=1, keepdims=True, initial=0)
        allowed = self.coordinate * largest + share * sides(boxes, geometry).max(1, keepdims=True)
        allowed = np.repeat(allowed, boxes.shape[1], axis=1)
        if geometry in ("rotated", "box3d"):
            allowed[:, -1] = (self.coordinate + share) * np.maximum(np.abs(boxes[:, -1]), 1)
        return allowed


EXACT = Tolerance(1e-5, 1e-4, 1e-5, 1e-5, 0, 0, 1e-5, 1e-4)
END_TO_END: dict[Precision, Tolerance] = {
    "float32": Tolerance(1e-3, 2e-3, 1e-5, 1e-5, 1e-4, 3e-4, 3e-4, 1e-3),
    "float16": Tolerance(0.25, 0.25, 1e-3, 2e-3, 0.04, 0.1, 0.04, 0.15),
    "int8": Tolerance(0.9, 0.7, 1e-3, 2e-3, 0.2, 0.3, 0.3, 0.7),
}


def for_replay(recipe: Recipe, head: Head, tensors: Arrays) -> Tolerance:
    """Where both sides read the same raw tensors."""
    if (head.softmax or head.angle_logits or head.log_variances) and _is_half(tensors):
        # The pre-NMS subgraph computes these in the head's own type.
        return END_TO_END["float16"]
    # Sigmoids and roots differ between libraries. A score that is read or multiplied does not.
    is_computed = head.layout.logits or head.layout.root_score or head.softmax
    tolerance = EXACT if is_computed else replace(EXACT, score=0)
    if recipe.overlap == "probiou":
        # It takes the root of a small difference.
        return replace(tolerance, overlap=1e-3, decayed=1e-3)
    return tolerance


def for_decoding(tensors: Arrays) -> Tolerance:
    """Where one side reads raw tensors, and the other what the original decodes from them."""
    return END_TO_END["float16" if _is_half(tensors) else "float32"]


def _is_half(tensors: Arrays) -> bool:
    return any(array.dtype == np.float16 for array in tensors.values())


def sides(boxes: Array, geometry: Geometry) -> Array:
    """[n,2]. A mask has none, and gets zeros."""
    if geometry == "box":
        return boxes[:, 2:] - boxes[:, :2]
    if geometry == "mask":
        return np.zeros((len(boxes), 2))
    return boxes[:, 2:4] if geometry == "rotated" else boxes[:, 3:5]
