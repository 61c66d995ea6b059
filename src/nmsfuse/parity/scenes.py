"""Scenes of candidates that drive an NMS through its paths, whatever the detector would find.

A detector that finds nothing proves nothing, and real boxes seldom land next to a threshold.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np
import torch

from nmsfuse.arrays import Array
from nmsfuse.reference.overlap import overlap
from nmsfuse.spec import Geometry, Recipe
from nmsfuse.spec.recipe import NEVER

# Well within 0.001, and well outside what the exact replay excuses.
_MARGIN = 0.0004
# The reference takes a step of a Python loop for each detection.
_MOST_ROWS = 2000
_MOST_CLASS_SCENES = 8


@dataclass(frozen=True)
class Scene:
    """One row for each (anchor, class) pair that has a score. An anchor's last box counts."""

    anchors: Array
    classes: Array
    scores: Array
    boxes: Array  # centre, size and angle

    def __add__(self, other: "Scene") -> "Scene":
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return Scene(*map(np.concatenate, pairs))

    def overlaid_with(self, other: "Scene") -> "Scene":
        """The other's anchors get no score from this one."""
        rows = ~np.isin(self.anchors, other.anchors)
        return Scene(*(getattr(self, column.name)[rows] for column in fields(self))) + other


class Scenes:
    """`centers` and `units` [N,2] are where each anchor lies, and the size that suits it."""

    def __init__(
        self, recipe: Recipe, classes: int, centers: Array, units: Array, seed: int
    ) -> None:
        self._recipe, self._classes, self._centers, self._units = recipe, classes, centers, units
        self._rng = np.random.default_rng(seed)
        own = np.array(recipe.class_scores or [-1.0])
        self._limits = np.broadcast_to(np.where(own < 0, recipe.score, own), classes)

    def all(self, unroll: int | None) -> Iterator[tuple[str, Scene]]:
        """The most telling ones come first."""
        pairs = self._pairs_at_thresholds()
        yield "pairs at the thresholds", self._at_score_threshold(self._labels(2)) + pairs
        yield "150 boxes", self._clusters(150, second_classes=True)
        if not unroll:
            # More than a tile of the lowest scores, so that no Loop may end above them.
            lowest = np.full(140, self._limits.argmin())
            yield "140 boxes that barely pass", self._at_score_threshold(lowest)
        # An unrolled graph is compared only where its rounds and its top_k suffice.
        small = {min(unroll, self._recipe.top_k), 1, self._recipe.top_k} if unroll else ()
        # Both targets work in tiles of 64 candidates, and in chunks of 512.
        for size in (*sorted(small), 60, 600):
            yield f"{size} boxes", self._clusters(size, second_classes=size == 600)
        for size in (40, 250):
            yield f"{size} boxes, each with a duplicate", self._duplicated(size)
        yield "one large cluster, ranked between the boxes of each pair", self._split(pairs, 700)
        yield "200 boxes, most with one score", self._tied(200)
        rows = min(self._recipe.max_det, _MOST_ROWS)
        count = min(self._classes, rows * _MOST_CLASS_SCENES)
        labels = np.linspace(0, self._classes - 1, count).round().astype(int)
        for part in np.array_split(labels, -(-count // rows)):
            yield f"classes {part[0]} to {part[-1]}", self._at_score_threshold(part)
        if self._limits.min() < self._limits.max():
            yield "scores between the classes' thresholds", self._between_thresholds()
        yield "more detections than rows", self._apart(self._labels(rows + 40))
        yield "no candidate", self._apart(self._labels(0))
        yield "shifted and turned pairs", self._split(self._shifted_pairs(), 200)

    def _some(self, count: int) -> Array:
        return self._rng.choice(len(self._centers), min(count, len(self._centers)), replace=False)

    def _labels(self, count: int) -> Array:
        return self._rng.choice(np.flatnonzero(self._limits < NEVER), count)

    def _scores(self, labels: Array) -> Array:
        shares = self._rng.uniform(0.01, 0.99, len(labels))
        tied = self._rng.random(len(labels)) < 0.3
        shares[tied] = np.ceil(shares[tied] * 4) / 5
        limits = np.minimum(self._limits[labels], 1)
        return limits + shares * (1 - limits)

    def _boxes(self, anchors: Array, smallest: float, largest: float) -> Array:
        count, units = len(anchors), self._units[anchors]
        sizes = units * np.exp(self._rng.uniform(np.log(smallest), np.log(largest), (count, 2)))
        centers = self._centers[anchors] + self._rng.uniform(-0.2, 0.2, (count, 2)) * sizes
        return np.column_stack([centers, sizes, self._rng.uniform(-0.6, 2.2, count)])

    def _apart(self, labels: Array, largest: float = 0.9) -> Scene:
        anchors = self._some(len(labels))
        labels = labels[: len(anchors)]
        return Scene(anchors, labels, self._scores(labels), self._boxes(anchors, 0.4, largest))

    def _at_score_threshold(self, labels: Array) -> Scene:
        """A class that is filtered out gets high scores."""
        scene = self._apart(np.repeat(labels, 2))
        limits = self._limits[scene.classes]
        near = limits + np.resize([_MARGIN, -_MARGIN], len(limits))
        return replace(scene, scores=np.where(limits < NEVER, near, 0.9).clip(0, 1))

    def _between_thresholds(self) -> Scene:
        """Several tiles, each with boxes that only their own class's threshold filters out. They
        rank between other boxes and the duplicates that those have to suppress."""
        scene = self._apart(self._rng.choice([self._limits.argmin(), self._limits.argmax()], 140))
        low, high = np.minimum([self._limits.min(), self._limits.max()], 1)
        scene = replace(scene, scores=self._rng.uniform(low, high, len(scene.scores)))
        return scene.overlaid_with(self._duplicated(24))

    def _neighbours(self, anchor: int, count: int) -> Array:
        """The nearest anchors, itself first. Those of its own size go before others."""
        first = max(anchor - 4000, 0)
        (x, y), (width, height) = self._centers[first : anchor + 4000].T, self._units[anchor]
        widths, heights = self._units[first : anchor + 4000].T
        distances = np.hypot((x - x[anchor - first]) / width, (y - y[anchor - first]) / height)
        distances += 2 * ((widths != width) | (heights != height))
        distances[anchor - first] = -1
        return first + np.argsort(distances)[:count]

    def _cluster(self, anchor: int, count: int, label: int, spread: float) -> Scene:
        anchors = self._neighbours(anchor, count)
        labels, side = np.full(len(anchors), label), max(np.sqrt(count), 2.5)
        [box] = self._boxes(anchors[:1], side, 1.4 * side)
        boxes = box + self._rng.normal(0, spread, (len(anchors), 5)) * [*box[2:4], *box[2:4], 1]
        return Scene(anchors, labels, self._scores(labels), boxes)

    def _duplicated(self, count: int) -> Scene:
        """The duplicates rank last, so each kept box has to be remembered across tiles."""
        first = np.unique(self._some(min(count, self._recipe.max_det - 1)) // 2 * 2)
        second, labels = np.minimum(first + 1, len(self._centers) - 1), self._labels(len(first))
        boxes = self._boxes(first, 2.5, 3)
        boxes[:, :2] = self._centers[first] + 0.5 * self._units[first] * [1, 0]
        scores, limits = self._scores(labels), np.minimum(self._limits[labels], 1)
        lower = limits + (self._scores(labels) - limits) / 200
        return Scene(first, labels, scores, boxes) + Scene(second, labels, lower, boxes)

    def _chain(self, label: int) -> Scene:
        """Each box suppresses only the next, which takes Cluster-NMS a round for every box."""
        anchors = np.unique(np.minimum(self._some(1) + np.arange(12), len(self._centers) - 1))
        iou = min(self._recipe.iou, 0.85)
        sizes = self._units[anchors] * [1.5 * (1 + iou) / (1 - iou), 2]
        boxes = np.column_stack([self._centers[anchors], sizes, np.zeros(len(anchors))])
        labels = np.full(len(anchors), label)
        return Scene(anchors, labels, -np.sort(-self._scores(labels)), boxes)

    def _clusters(self, size: int, second_classes: bool) -> Scene:
        """At most `size` anchors: clusters of a few classes, a chain, and boxes of any size."""
        rng, favourites = self._rng, self._labels(3)
        scene = self._apart(self._labels(size // 8), largest=12)
        scene += self._chain(favourites[0]) if size >= 60 else self._apart(favourites[:0])
        while (left := size - len(scene.anchors)) > 0:
            count, spread = min(int(rng.integers(2, 24)), left), rng.choice([0.02, 0.05, 0.1])
            cluster = self._cluster(self._some(1)[0], count, rng.choice(favourites), spread)
            strays = rng.random(len(cluster.anchors)) < 0.1
            cluster.classes[strays] = rng.choice(favourites, strays.sum())
            scene += cluster
        if not second_classes:
            return scene
        # Some are as good as the first class, and then the lower class wins.
        shares = rng.uniform(0.2, 1.1, len(scene.scores)).clip(max=1)
        others = rng.integers(self._classes, size=len(shares))
        return replace(scene, classes=others, scores=scene.scores * shares) + scene

    def _tied(self, size: int) -> Scene:
        """A few boxes lead, so a tile ends among the equal scores, and has to take the first."""
        scene = self._clusters(size, second_classes=False)
        limit = min(self._limits[scene.classes].max(initial=0), 1)
        return replace(scene, scores=scene.scores.clip(min=limit + 0.85 * (1 - limit)))

    def _split(self, pairs: Scene, between: int) -> Scene:
        """A pair that spans two tiles takes another path than a pair within one."""
        cluster = self._cluster(self._some(1)[0], between, self._labels(1)[0], 0.02)
        limits = np.minimum(self._limits[pairs.classes], 1)
        scores = limits + np.resize([0.995, 0.005], len(limits)) * (1 - limits)
        return cluster.overlaid_with(replace(pairs, scores=scores))

    def _pairs_at_thresholds(self) -> Scene:
        """Each one's overlap is just above or below a threshold. Its better box comes first."""
        recipe, scene = self._recipe, self._apart(self._labels(0))
        thresholds = [recipe.iou] + [recipe.vote_iou] * (recipe.vote_iou >= 0)
        # The exact replay excuses more for ProbIoU, which only the wider margins get past.
        margins = _MARGIN * np.outer([0.5, 1, 4, 5], [1, -1]).ravel()
        targets = np.add.outer(thresholds, margins).ravel()
        places = zip(targets, self._some(len(targets)), self._labels(len(targets)), strict=False)
        for target, anchor, label in places:
            anchors = self._neighbours(anchor, 2)[::-1]
            center, labels = self._centers[anchors].mean(axis=0), np.full(len(anchors), label)
            [box] = self._boxes(anchors[-1:], 3, 3.8)
            # Where a box has to hold its own anchor, the smaller one shrinks toward that.
            box[:2], point = center, np.r_[0.7 * self._centers[anchor] + 0.3 * center, 0, 0, box[4]]
            boxes = np.array([box, _at_overlap(box, point, target, recipe)])[: len(anchors)]
            scene += Scene(anchors, labels, np.sort(self._scores(labels))[::-1], boxes)
        return scene

    def _shifted_pairs(self) -> Scene:
        """Next to the threshold too. Nested boxes would hide a fault in a distance or an angle."""
        recipe, scene = self._recipe, self._apart(self._labels(0))
        targets = recipe.iou + 4 * _MARGIN * np.resize([1, -1], 12)
        for target, anchor, label in zip(targets, self._some(12), self._labels(12), strict=False):
            anchors = self._neighbours(anchor, 2)
            first, second = self._centers[anchors[[0, -1]]]
            [box] = self._boxes(anchors[:1], 3, 3.8) * [0, 0, 1, 0.6, 1] + [*first, 0, 0, 0]
            far = box + np.r_[2.5 * (second - first), 0, 0, 0.6]
            boxes = np.array([box, _at_overlap(box, far, target, recipe)])[: len(anchors)]
            labels = np.full(len(anchors), label)
            scene += Scene(anchors, labels, self._scores(labels), boxes)
        return scene


def as_geometry(boxes: Array, geometry: Geometry, pixels: int = 256) -> Array:
    """From a scene's boxes to decoded ones. A mask is the box's span along one line of pixels."""
    centers, sizes, angles = np.hsplit(boxes, [2, 4])
    corners = np.hstack([centers - sizes / 2, centers + sizes / 2])
    if geometry == "mask":
        places = np.linspace(0, 400, pixels)
        return ((corners[:, :1] < places) & (places < corners[:, 2:3])).astype(float)
    if geometry == "box3d":
        return np.hstack([centers, angles * 9, sizes, np.full_like(angles, 30), angles])
    return corners if geometry == "box" else boxes


def _at_overlap(box: Array, end: Array, target: float, recipe: Recipe) -> Array:
    """The box on the way from `box` to `end` that overlaps `box` by about `target`."""
    low, step = 0.0, 1.0
    for _ in range(3):
        step /= 64
        shares = low + step * np.arange(64)[:, None]
        tried = as_geometry(np.vstack([box, box + shares * (end - box)]), recipe.geometry)
        tensor = torch.tensor(tried, dtype=torch.float32)
        low += step * max(int((overlap(tensor[0], tensor[1:], recipe) > target).sum()) - 1, 0)
    return box + low * (end - box)
