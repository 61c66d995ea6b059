"""What is known of a model before its head is: metadata, last nodes, and one run's outputs."""

import ast
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nmsfuse.arrays import Arrays

_STRIDES = (4, 8, 16, 32, 64, 128)
_PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (8, 16, 32, 64, 128))


class MisfitError(Exception):
    """The outputs cannot be read in this way. The message says why."""


@dataclass(frozen=True)
class Evidence:
    outputs: Arrays
    size: tuple[int, int] | None  # the height and width of the run's image, if it had one
    metadata: Mapping[str, str] = field(default_factory=dict)
    operators: frozenset[str] = frozenset()  # between the last learned layers and the outputs
    producer: str = ""

    def pyramid(self, anchors: int, per_cell: int = 1) -> tuple[int, ...] | None:
        """The usual strides that give this many anchors, if any do."""
        fitting = (p for p in _PYRAMIDS if per_cell * cell_count(self.size, p) == anchors)
        return next(fitting, None) if self.size else None

    def stride(self, anchors: int, per_cell: int = 1) -> int:
        for stride in _STRIDES if self.size else ():
            if per_cell * cell_count(self.size, [stride]) == anchors:
                return stride
        raise MisfitError(f"no stride gives {anchors} anchors at input size {self.size}")


def cell_count(size: tuple[int, int] | None, strides: Sequence[int]) -> int:
    return sum(math.prod(-(-side // stride) for side in size or (0,)) for stride in strides)


def square_size(anchors: int) -> tuple[int, int] | None:
    """The square image whose three usual levels have this many cells."""
    side = 32 * math.isqrt(anchors // 21)
    return (side, side) if cell_count((side, side), _PYRAMIDS[0]) == anchors else None


def literal(metadata: Mapping[str, str], key: str) -> Any:
    """A metadata value that is written as Python or as JSON, or None. It is parsed, never run."""
    for parse in (ast.literal_eval, json.loads):
        try:
            return parse(metadata.get(key, ""))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def integer_pair(metadata: Mapping[str, str], key: str) -> tuple[int, int] | None:
    match literal(metadata, key):
        case [int(first), int(second)] if first > 0 and second > 0:
            return first, second
    return None


def class_names(metadata: Mapping[str, str]) -> tuple[str, ...]:
    names = literal(metadata, "names")
    if isinstance(names, dict):
        by_id = {str(key): name for key, name in names.items()}
        names = [by_id.get(str(label), label) for label in range(len(names))]
    return tuple(map(str, names)) if isinstance(names, list) else ()
