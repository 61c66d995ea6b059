"""Raw head tensors that decode to a crowded scene, with pairs planted at both thresholds.

A detector that finds nothing proves nothing, and real boxes seldom land next to a threshold.
"""

import numpy as np
import torch

from nmsfuse.arrays import Array, Arrays
from nmsfuse.reference.reader import ImageReader
from nmsfuse.spec import BOX_WIDTH, Field, Layout, Recipe
from nmsfuse.spec.recipe import NEVER

_MOST_BOXES = 400
# Well within 0.001, and well outside what a parity check excuses.
_MARGIN = 0.0004


def crowded(recipe: Recipe, layout: Layout, like: Arrays, seed: int = 0) -> Arrays:
    """New values for `layout.inputs`, in the shapes and types of `like`."""
    rng = np.random.default_rng(seed)
    tensors = {name: np.array(like[name], order="C") for name in layout.inputs}
    for name in dict.fromkeys(field.tensor for field in layout.fields):
        tensors[name][...] = rng.uniform(0.2, 1, tensors[name].shape[1:])
    sizes = layout.level_sizes(like)
    anchors = rng.permutation(sum(sizes))[:_MOST_BOXES]
    has_own_priors = bool(layout.priors) and len(like[str(layout.priors)]) == sum(sizes)
    for image in range(len(tensors[layout.inputs[0]])):
        writer = _Writer(layout, tensors, sizes, image)
        _write_scores(writer, recipe, anchors, rng)
        # Priors are shared by the batch, so only its scores can differ.
        boxes = _boxes(
            len(anchors), recipe, np.random.default_rng(seed + image * (not has_own_priors))
        )
        if not has_own_priors:
            _write_boxes(writer, recipe, anchors, boxes)
        elif image == 0:
            _fit_priors(writer, recipe, anchors, boxes)
    return tensors


class _Writer:
    def __init__(self, layout: Layout, tensors: Arrays, sizes: list[int], image: int) -> None:
        self.layout, self.tensors, self.sizes, self._image = layout, tensors, sizes, image

    def rows(self, field: Field, anchors: int) -> Array:
        """A view, [anchors, channels from the field's start]."""
        values = self.tensors[field.tensor][self._image]
        rows = (
            values.reshape(-1, anchors).T if field.channels_first else values.reshape(anchors, -1)
        )
        return rows[:, field.start :]

    def to_levels(
        self, role: str, anchors: Array, values: Array, elsewhere: float | None = None
    ) -> None:
        for level, size in zip(self.layout.levels, self.sizes, strict=True):
            rows = self.rows(getattr(level, role), size)[:, : values.shape[1]]
            if elsewhere is not None:
                rows[...] = elsewhere
            here = (anchors >= 0) & (anchors < size)
            rows[anchors[here]] = values[here]
            anchors = anchors - size


def _boxes(count: int, recipe: Recipe, rng: np.random.Generator) -> Array:
    """Centres and sizes. Four nested pairs next to the IoU threshold come first, and then two
    lone boxes, whose scores will be next to theirs."""
    objects = np.hstack(
        [rng.uniform(40, 600, (count // 10 + 1, 2)), rng.uniform(30, 90, (count // 10 + 1, 2))]
    )
    boxes = objects[rng.integers(len(objects), size=count)]
    boxes = boxes + rng.normal(0, 0.09, (count, 4)) * boxes[:, [2, 3, 2, 3]]
    shares = np.clip(recipe.iou + _MARGIN * np.array([1, -1, 0.5, -0.5]), 0.01, 1)
    planted = [
        [80 + 160 * i, -90, 128, 128 * s] for i, share in enumerate(shares) for s in (1, share)
    ]
    planted += [[-90, 80, 32, 32], [-90, 160, 32, 32]]
    boxes[: len(planted)] = planted[:count]
    return boxes


def _write_scores(
    writer: _Writer, recipe: Recipe, anchors: Array, rng: np.random.Generator
) -> None:
    layout, count = writer.layout, len(anchors)
    own = recipe.class_scores or (-1,) * min(layout.classes, 3)
    allowed = [label for label, score in enumerate(own) if score < NEVER]
    choices = rng.permutation(allowed)[:3]
    labels = choices[
        rng.choice(len(choices), count, p=np.diff([0, *(0.7, 0.9)[: len(choices) - 1], 1]))
    ]
    labels[:8] = labels[0]
    limits = np.array([own[label] if own[label] >= 0 else recipe.score for label in labels])
    share = rng.uniform(0, 0.9, count)
    share[:8] = np.linspace(0.99, 0.92, 8)[:count]
    share[10::7] = 0.5  # ties
    scores = limits + share * (1 - limits)
    scores[8:10] = (limits[8:10] + [_MARGIN, -_MARGIN][: len(limits[8:10])]).clip(0, 1)

    def raw(probabilities: Array) -> Array:
        bounded = probabilities.clip(1e-30, 1 - 1e-6)
        return np.log(bounded / (1 - bounded)) if layout.logits else probabilities

    nothing = float(raw(np.zeros(1))[0])
    if layout.levels[0].objectness:
        scores = scores if layout.root_score else np.sqrt(scores)
        writer.to_levels("objectness", anchors, raw(scores)[:, None], nothing)
    rows = np.zeros((count, layout.score_channels))
    if layout.labels:
        writer.rows(layout.labels, sum(writer.sizes))[anchors, 0] = labels
        rows[:, 0] = scores
    else:
        rows[10:, choices[-1]] = scores[10:] * rng.uniform(0, 0.9, len(scores[10:]))
        rows[np.arange(count), labels] = scores
    writer.to_levels("scores", anchors, raw(rows), nothing)


def _write_boxes(writer: _Writer, recipe: Recipe, anchors: Array, boxes: Array) -> None:
    layout, count = writer.layout, len(anchors)
    if layout.priors:
        writer.tensors[layout.priors][...] = [0, 0, 1, 1, 1, 1]
    centers, sizes = boxes[:, :2], boxes[:, 2:]
    angles = np.where(np.arange(count) < 8, 0, np.sin(centers[:, 0] / 40))[:, None]
    corners = np.hstack([centers - sizes / 2, centers + sizes / 2])
    values: Array
    if recipe.geometry == "mask":
        pixels = writer.rows(layout.levels[0].boxes, writer.sizes[0]).shape[1]
        places = np.linspace(0, 640, pixels)
        values = (corners[:, :1] < places) & (places < corners[:, 2:3])
    elif recipe.geometry == "box3d":
        values = np.hstack([centers, angles * 9, sizes, np.full((count, 1), 30), angles])
    elif recipe.geometry == "rotated":
        values = np.hstack([boxes, angles])[:, : layout.box_channels(BOX_WIDTH["rotated"])]
        if layout.angles:
            writer.rows(layout.angles, sum(writer.sizes))[anchors, :1] = angles
    else:
        values = corners if layout.coding == "corners" else boxes
    if layout.y_first:
        values[:, :4] = values[:, [1, 0, 3, 2]]
    if layout.per_class_boxes:
        values = np.hstack([values * (1 + label / 256) for label in range(layout.classes)])
    writer.to_levels("boxes", anchors, values)


def _fit_priors(writer: _Writer, recipe: Recipe, anchors: Array, boxes: Array) -> None:
    """Every coding is linear in its prior, so a prior can put any raw values where they belong."""
    layout = writer.layout
    priors = writer.tensors[str(layout.priors)]
    priors[...] = [0, 0, 1, 1, 1, 1]
    if layout.angles:
        for image in range(len(writer.tensors[layout.angles.tensor])):
            other = _Writer(layout, writer.tensors, writer.sizes, image)
            other.rows(layout.angles, sum(writer.sizes))[anchors[:8], 0] = 0
    reader = ImageReader(layout, {n: torch.from_numpy(a) for n, a in writer.tensors.items()}, 0)
    chosen = torch.from_numpy(anchors)
    unit = reader.boxes(chosen, torch.zeros_like(chosen), recipe.geometry).numpy()
    centers, sizes = unit[:, :2], unit[:, 2:4]
    if recipe.geometry == "box":
        centers, sizes = (centers + sizes) / 2, sizes - centers
    steps = boxes[:, 2:] / np.maximum(sizes, 1e-2)
    priors[anchors] = np.hstack([boxes[:, :2] - centers * steps, steps, steps])
