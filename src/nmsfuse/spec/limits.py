"""Sizes past which input is refused. The native core checks the same ones."""

from nmsfuse.errors import InputError

MAX_SCORES = 2**31 - 1  # anchors x classes, per image: a candidate's id is an int32
MAX_DET = 2**20
MAX_BATCH = 65_535
MAX_LEVELS = 16
MAX_BINS = 64
MAX_CLASSES = 2**20


def check_sizes(batch: int, anchors: int, classes: int) -> None:
    for name, value, limit in (
        ("the batch", batch, MAX_BATCH),
        ("the number of anchors", anchors, MAX_SCORES),
        ("the number of classes", classes, MAX_CLASSES),
        ("anchors x classes", anchors * classes, MAX_SCORES),
    ):
        if not 1 <= value <= limit:
            raise InputError(f"{name} must be from 1 to {limit:,}, not {value:,}")
