"""Finds which channels of which outputs hold what, by a description."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from nmsfuse.arrays import Array, Arrays
from nmsfuse.heads.description import Description, Source
from nmsfuse.heads.evidence import Evidence, MisfitError, integer_pair
from nmsfuse.spec import Field
from nmsfuse.spec.head import Task

Fields = tuple[Field, ...]


@dataclass(frozen=True)
class Channels:
    """One field for each level."""

    boxes: Fields
    scores: Fields
    score_count: int
    bins: int = 1
    per_class_boxes: bool = False
    objectness: Fields = ()
    labels: Fields = ()
    angles: Fields = ()
    keypoints: Fields = ()
    keypoint_shape: tuple[int, int] = (0, 0)
    coefficients: Fields = ()
    prototypes: str | None = None


def find_channels(description: Description, evidence: Evidence, others: Arrays) -> Channels:
    """`others` holds the inner tensors that the description names."""
    if description.scores or description.boxes:
        return _as_named(description, evidence.outputs, others)
    if description.stack:
        return _stacked(description, evidence)
    return _separate(description, evidence)


def named_tensors(description: Description) -> list[str]:
    sources = [value.tensor for _, value in description if isinstance(value, Source)]
    listed = [item for s in [*sources, description.prototypes] for item in _listed(s)]
    return [item for item in listed if isinstance(item, str)]


def _listed(value: int | str | list[int | str] | None) -> list[int | str]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _as_named(description: Description, outputs: Arrays, others: Arrays) -> Channels:
    known = outputs | others

    def name_of(tensor: int | str) -> str:
        name = dict(enumerate(outputs)).get(tensor) if isinstance(tensor, int) else tensor
        if name is None or name not in known:
            raise MisfitError(f"the model has no tensor {tensor!r}")
        return name

    def fields(source: Source | None) -> Fields:
        if source is None:
            return ()
        return tuple(
            Field(name_of(t), source.channels_first, source.start) for t in _listed(source.tensor)
        )

    boxes, scores = fields(description.boxes), fields(description.scores)
    if not boxes or not scores or any(known[f.tensor].ndim < 3 for f in boxes + scores):
        raise MisfitError("both boxes and scores must name tensors of three or more axes")
    if description.keypoints and not description.keypoint_shape:
        raise MisfitError("keypoints need a keypoint_shape")
    if bool(description.mask_coefficients) != (description.prototypes is not None):
        raise MisfitError("mask_coefficients and prototypes go together")
    left = scores[0].channels(known[scores[0].tensor].shape) - scores[0].start
    declared = description.classes and description.classes + bool(description.background)
    return Channels(
        boxes,
        scores,
        score_count=1 if description.labels else declared or left,
        bins=description.bins or 1,
        per_class_boxes=description.per_class_boxes,
        objectness=fields(description.objectness),
        labels=fields(description.labels),
        angles=fields(description.angles),
        keypoints=fields(description.keypoints),
        keypoint_shape=description.keypoint_shape or (0, 0),
        coefficients=fields(description.mask_coefficients),
        prototypes=None if description.prototypes is None else name_of(description.prototypes),
    )


def _stacked(description: Description, evidence: Evidence) -> Channels:
    """One output, or one for each level, holds every part. The task's extras come last."""
    stack, first = description.stack or [], description.channels_first
    ranks = ((4,) if first else (5,)) if description.per_level else (3,)
    names = [name for name, array in _floats(evidence).items() if array.ndim in ranks]
    has_decoded = any(array.ndim == 3 for array in _floats(evidence).values())
    if not names or (description.per_level and (len(names) < 2 or has_decoded)):
        raise MisfitError(
            f"it needs {'outputs' if description.per_level else 'an output'} of {ranks[0]} axes"
        )
    totals = {Field("", first).channels(evidence.outputs[name].shape) for name in names}
    if len(totals) > 1 or (len(names) > 1 and not description.per_level):
        raise MisfitError(f"several outputs could be the head ({', '.join(names)})")
    total = totals.pop()

    bins = description.bins or 1
    widths = {"boxes": 4 * bins, "objectness": 1, "label": 1, "scores": int("label" in stack)}
    fixed = sum(widths[part] for part in stack)
    values = np.moveaxis(evidence.outputs[names[0]], 1 if first else -1, 0).reshape(total, -1)
    prototypes = None if description.per_level else _prototypes(evidence)
    task = _task(description, evidence, values[fixed:], prototypes)
    shape = _keypoint_shape(description, evidence, values[fixed:]) if task == "pose" else (0, 0)
    if task == "segment" and prototypes is None:
        raise MisfitError("segmentation needs a second output, the prototypes [B,M,H,W]")
    extras = {"detect": 0, "obb": 1, "pose": shape[0] * shape[1]}.get(task)
    if extras is None:
        extras = evidence.outputs[str(prototypes)].shape[1]
    widths["scores"] += total - fixed - extras
    if widths["scores"] < 1 or ("label" in stack and widths["scores"] != 1):
        raise MisfitError(f"{names[0]} has {total} channels, which do not divide into its parts")

    starts = dict(
        zip([*stack, task], itertools.accumulate([0, *map(widths.__getitem__, stack)]), strict=True)
    )

    def fields(part: str) -> Fields:
        return tuple(Field(name, first, starts[part]) for name in names if part in starts)

    return Channels(
        fields("boxes"),
        fields("scores"),
        widths["scores"],
        bins,
        objectness=fields("objectness"),
        labels=fields("label"),
        angles=fields("obb"),
        keypoints=fields("pose"),
        keypoint_shape=shape,
        coefficients=fields("segment"),
        prototypes=prototypes if task == "segment" else None,
    )


def _floats(evidence: Evidence) -> Arrays:
    return {name: array for name, array in evidence.outputs.items() if array.dtype.kind == "f"}


def _prototypes(evidence: Evidence) -> str | None:
    maps = [name for name, array in _floats(evidence).items() if array.ndim == 4]
    return maps[0] if len(maps) == 1 else None


def _is_probability(channels: Array) -> Array:
    return np.count_nonzero((channels < 0) | (channels > 1), axis=1) == 0


def _task(
    description: Description, evidence: Evidence, rest: Array, prototypes: str | None
) -> Task:
    """`rest` [channels,N] holds the class scores and the extras."""
    for task in ("detect", "segment", "pose", "obb"):
        if task == (description.task or evidence.metadata.get("task")):
            return task
    if description.per_level:
        return "detect"
    if {"Sin", "Cos"} <= evidence.operators and description.ultralytics_tasks:
        return "obb"
    if _is_probability(rest).all():
        return "detect"
    if prototypes:
        return "segment"
    return "pose" if description.ultralytics_tasks else "detect"


def _keypoint_shape(description: Description, evidence: Evidence, rest: Array) -> tuple[int, int]:
    if shape := description.keypoint_shape or integer_pair(evidence.metadata, "kpt_shape"):
        return shape
    # After the classes come x and y in pixels, each pair perhaps with a visibility.
    pattern = "".join("p" if flag else "x" for flag in _is_probability(rest)).lstrip("p")
    for unit in ("xxp", "xx"):
        if pattern and pattern == unit * (len(pattern) // len(unit)):
            return len(pattern) // len(unit), len(unit)
    raise MisfitError("some channels are neither probabilities nor keypoints")


def _separate(description: Description, evidence: Evidence) -> Channels:
    """Boxes and scores are outputs of their own, paired by their number of anchors."""
    outputs = {name: a for name, a in _floats(evidence).items() if a.ndim in (3, 4)}
    has_bins = description.coding == "distance"
    readings = [
        reading
        for boxes, scores in itertools.permutations(outputs, 2)
        for reading in _pairings(boxes, scores, outputs, has_bins)
    ]
    if description.activation == "none":
        # Only this tells 4 classes from a box, or 32 from its bins.
        are_scores = {n for n, a in outputs.items() if _is_probability(a.reshape(1, -1))[0]}
        readings = [r for r in readings if r.scores[0].tensor in are_scores] or readings
    elif description.coding == "center":
        are_boxes = {n for n, a in outputs.items() if a.min(initial=0) >= 0}
        readings = [r for r in readings if r.boxes[0].tensor in are_boxes] or readings

    def anchors(reading: Channels) -> int:
        return reading.scores[0].anchors(outputs[reading.scores[0].tensor].shape)

    if description.per_level:
        # Two levels' scores also pair up, along their classes.
        readings = [r for r in readings if not r.scores[0].channels_first]
    sizes = [anchors(reading) for reading in readings]
    if not readings or (description.per_level and len(readings) < 2):
        raise MisfitError("it needs boxes and scores as separate outputs with the same anchors")
    if len(set(sizes)) < len(sizes) or (len(readings) > 1 and not description.per_level):
        raise MisfitError("the outputs pair up as boxes and scores in more than one way")
    readings.sort(key=anchors, reverse=True)
    if len({(reading.score_count, reading.bins) for reading in readings}) > 1:
        raise MisfitError("the levels differ in their channels")
    return replace(
        readings[0],
        boxes=tuple(reading.boxes[0] for reading in readings),
        scores=tuple(reading.scores[0] for reading in readings),
    )


def _pairings(boxes: str, scores: str, outputs: Arrays, has_bins: bool) -> list[Channels]:
    box_shape, score_shape = outputs[boxes].shape, outputs[scores].shape
    bins, rest = divmod(box_shape[-1], 4)
    if len(score_shape) != 3 or rest or not (bins == 1 or (has_bins and bins)):
        return []
    sets = box_shape[2] if len(box_shape) == 4 else 1
    fields = [Field(scores, first) for first in (False, True)]
    return [
        Channels((Field(boxes),), (field,), field.channels(score_shape), bins, sets > 1)
        for field in fields
        if field.anchors(score_shape) == box_shape[1] and sets in (1, field.channels(score_shape))
    ]
