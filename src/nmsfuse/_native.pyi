from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

class Node:
    def __init__(self, attributes: Mapping[str, str | Sequence[float]]) -> None: ...
    def run(
        self, inputs: Sequence[Any], instruction_set: str | None = None
    ) -> tuple[NDArray[Any], ...]: ...

def keep(boxes: Any, scores: Any, groups: Any, iou: float, width: int) -> NDArray[np.int64]: ...
def instruction_sets() -> list[str]: ...
