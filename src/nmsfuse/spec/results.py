"""What every implementation returns."""

from dataclasses import dataclass
from typing import Generic, TypeVar

Array = TypeVar("Array")


@dataclass(frozen=True, init=False)
class Detections(Generic[Array]):
    """Up to K = max_det detections for each of B images, best first.

    Rows past an image's count are zero, and -1 in `indices`.
    """

    count: Array  # int32 [B,1]
    boxes: Array  # float32 [B,K,4]; 5 values for a rotated box, 7 for a 3D one
    scores: Array  # float32 [B,K]
    classes: Array  # int32 [B,K]
    indices: Array  # int32 [B,K]: the anchor that each detection came from

    def __init__(
        self, count: Array, boxes: Array, scores: Array, classes: Array, indices: Array
    ) -> None:
        # A frozen dataclass's own __init__ takes twice as long, on every call of a kernel.
        fields = self.__dict__
        fields["count"], fields["boxes"], fields["scores"] = count, boxes, scores
        fields["classes"], fields["indices"] = classes, indices
