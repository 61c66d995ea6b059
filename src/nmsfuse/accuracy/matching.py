"""COCO's box matching, kept for each image, so that images can be resampled.

The evaluator that `eval` uses gives only totals. A test holds the two to the same AP.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nmsfuse.accuracy.labels import Sample
from nmsfuse.arrays import Array

_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MISS, _HIT, _IGNORED = 0, 1, 2


class Truth(NamedTuple):
    boxes: Array  # corners
    classes: Array
    is_crowd: Array

    @classmethod
    def of(cls, sample: Sample) -> "Truth":
        boxes = np.array([label["bbox"] for label in sample.labels], float).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        classes, crowds = (
            [label[key] for label in sample.labels] for key in ("category_id", "iscrowd")
        )
        return cls(boxes, np.array(classes, int), np.array(crowds, bool))


class Matched(NamedTuple):
    """One image's detections."""

    scores: Array
    classes: Array
    outcomes: Array  # [detections, IoU thresholds]
    wanted: Array  # the class of each object to be found


def match(truth: Truth, boxes: Array, scores: Array, classes: Array, limit: int) -> Matched:
    """Detections come best first. Only the first `limit` of each class count."""
    by_class = np.argsort(classes, kind="stable")
    places = np.arange(len(classes)) - np.searchsorted(classes[by_class], classes[by_class])
    rows = np.sort(by_class[places < limit])
    boxes, scores, classes = boxes[rows].astype(float), scores[rows], classes[rows]

    found, objects = np.nonzero(classes[:, None] == truth.classes)
    overlaps = _overlaps(boxes[found], truth.boxes[objects], truth.is_crowd[objects])
    close = overlaps >= _THRESHOLDS[0]
    found, objects, overlaps = found[close], objects[close], overlaps[close]
    # A detection tries real objects before crowds, and the closest first.
    order = np.lexsort((-objects, -overlaps, truth.is_crowd[objects], found))
    reached = (2 ** np.searchsorted(_THRESHOLDS, overlaps, side="right") - 1)[order]
    hits, ignored, taken = [0] * len(rows), [0] * len(rows), [0] * len(truth.classes)
    is_crowd = truth.is_crowd.tolist()
    # Each of these integers has a bit for each threshold.
    for row, other, bits in zip(
        found[order].tolist(), objects[order].tolist(), reached.tolist(), strict=True
    ):
        free = bits & ~hits[row] & ~taken[other]
        if is_crowd[other]:
            ignored[row] |= free
        else:
            hits[row] |= free
            taken[other] |= free
    flags = np.array([hits, ignored], int).reshape(2, -1, 1) >> np.arange(len(_THRESHOLDS)) & 1
    outcomes = (flags[0] * _HIT + flags[1] * _IGNORED).astype(np.int8)
    return Matched(scores, classes, outcomes, truth.classes[~truth.is_crowd])


def _overlaps(boxes: Array, objects: Array, is_crowd: Array) -> Array:
    sides = np.minimum(boxes[:, 2:], objects[:, 2:]) - np.maximum(boxes[:, :2], objects[:, :2])
    shared = sides.clip(0).prod(axis=1)
    own, other = ((b[:, 2:] - b[:, :2]).prod(axis=1) for b in (boxes, objects))
    return shared / np.maximum(np.where(is_crowd, own, own + other - shared), 1e-300)


class Scoreboard:
    """Scores a set of images, each counted any number of times. Results are in percent."""

    def __init__(self, images: Sequence[Matched]) -> None:
        scores, classes, outcomes, wanted = (
            np.concatenate(column) for column in zip(*images, strict=True)
        )
        numbers = np.arange(len(images))
        order = np.lexsort((-scores, classes))
        self._images = np.repeat(numbers, [len(p.scores) for p in images])[order]
        self._outcomes = np.ascontiguousarray(outcomes[order].T)
        self._wanted_in = np.repeat(numbers, [len(p.wanted) for p in images])
        labels, self._wanted = np.unique(wanted, return_inverse=True)
        self._spans = np.searchsorted(classes[order], [labels, labels + 1]).T

    def average_precision(self, weights: Array) -> float:
        totals = np.bincount(self._wanted, weights[self._wanted_in], len(self._spans))
        precisions = []
        for (start, end), total in zip(self._spans[totals > 0], totals[totals > 0], strict=True):
            outcomes, counts = self._outcomes[:, start:end], weights[self._images[start:end]]
            # Precision peaks only at a hit.
            at = (outcomes == _HIT).any(axis=0)
            hits = ((outcomes[:, at] == _HIT) * counts[at]).cumsum(axis=1)
            tried = ((outcomes != _IGNORED) * counts).cumsum(axis=1)[:, at]
            curve = np.pad(hits / np.maximum(tried, 1), ((0, 0), (0, 1)))
            envelope = np.maximum.accumulate(curve[:, ::-1], axis=1)[:, ::-1]
            precisions += [
                e[np.searchsorted(h / total, _RECALLS)] for e, h in zip(envelope, hits, strict=True)
            ]
        return 100 * float(np.mean(precisions)) if precisions else 0.0

    def f1(self, weights: Array) -> float:
        """Over all classes together, at IoU 0.5."""
        counts = np.bincount(self._outcomes[0], weights[self._images], minlength=3)
        both = counts[_HIT] + counts[_MISS] + weights[self._wanted_in].sum()
        return float(200 * counts[_HIT] / max(both, 1))
