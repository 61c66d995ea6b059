"""Runs a fused model on images, and gives its detections in the images' own pixels."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from nmsfuse.arrays import Array, Arrays
from nmsfuse.backends.engines import open_engine, tapping
from nmsfuse.choices import Engine
from nmsfuse.errors import InputError
from nmsfuse.files import PathLike
from nmsfuse.graph.tensors import inputs_of
from nmsfuse.images.feeds import fused_feeds
from nmsfuse.images.files import Placement, find_images, read_image
from nmsfuse.ops.kernels import CpuKernel
from nmsfuse.parity import expected_outputs as expected
from nmsfuse.reference import extras
from nmsfuse.runtime.record import Fused, ModelSource, load_fused
from nmsfuse.spec import Detections, Recipe
from nmsfuse.spec.limits import MAX_DET


@dataclass(frozen=True)
class Patch:
    """A mask, as the part of the image that it lies in."""

    left: int
    top: int
    pixels: Array  # bool [height,width]


@dataclass(frozen=True)
class Found:
    """One image's detections, best first."""

    boxes: Array  # [n,4] corners within the image, or [n,5] centre, size and radians
    scores: Array
    classes: Array
    names: tuple[str, ...]
    keypoints: Array | None = None  # [n,P,2 or 3]
    masks: tuple[Patch, ...] | None = None


def detect(
    fused: ModelSource, images: PathLike | Iterable[PathLike], *, engine: Engine = "cpu"
) -> Iterator[tuple[Path, Found]]:
    """Each image in the given files and folders, with what was found in it."""
    paths, predictor = find_images(images), Predictor(load_fused(fused), engine)
    return ((path, predictor(read_image(path))) for path in paths)


class Predictor:
    def __init__(self, fused: Fused, engine: Engine = "cpu", with_candidates: bool = False) -> None:
        self.record = record = fused.record
        if not record.frame.input:
            raise InputError("this model takes no image: attach the NMS to a detector")
        self._inputs = inputs_of(fused.proto)
        names = [*expected.result_names(record), *expected.extra_names(record)]
        names += record.layout.inputs if with_candidates else ()
        self._run = open_engine(tapping(fused.model, names), engine)

    def __call__(self, image: Image.Image) -> Found:
        return self.detections(*self.run(image))

    def run(self, image: Image.Image) -> tuple[Arrays, Placement]:
        feeds, placement = fused_feeds(image, self._inputs, self.record)
        assert placement
        return self._run(feeds), placement

    def candidates(self, run: Arrays, placement: Placement) -> Found:
        """All that the NMS had to choose from. Needs `with_candidates`."""
        record = self.record
        recipe, layout = record.recipe, replace(record.layout, iou_threshold=None)
        anchors = sum(layout.level_sizes(run))
        most = min(anchors * (layout.score_channels if recipe.multi_label else 1), MAX_DET)
        keep_all = Recipe(
            recipe.geometry, score=recipe.score, iou=1, max_det=most, top_k=recipe.top_k,
            multi_label=recipe.multi_label, class_scores=recipe.class_scores,
        )  # fmt: skip
        found = CpuKernel(keep_all, layout).run([run[name] for name in layout.inputs])
        return self._first_image(found, placement)

    def _first_image(self, found: Detections[Array], placement: Placement) -> Found:
        count = int(found.count[0, 0])
        boxes, classes = to_image(found.boxes[0, :count], placement), found.classes[0, :count]
        names = tuple(map(self.record.name_of, classes.tolist()))
        return Found(boxes, found.scores[0, :count], classes, names)

    def detections(self, run: Arrays, placement: Placement) -> Found:
        record = self.record
        found = self._first_image(expected.detections_in(record, run), placement)
        keypoints = None
        if record.head.keypoints:
            keypoints = expected.content_of("keypoints", record, run, 0)[: len(found.boxes)]
            keypoints[..., :2] = placement.to_image(keypoints[..., :2])
        masks = self._masks(run, found.boxes, placement) if record.head.masks else None
        return replace(found, keypoints=keypoints, masks=masks)

    def _masks(self, run: Arrays, boxes: Array, placement: Placement) -> tuple[Patch, ...]:
        """Each mask's logits are resampled to the image, inside its box only."""
        record = self.record
        assert record.head.masks
        assert record.frame.size
        prototypes = run[record.head.masks.prototypes.tensor][0]
        coefficients = expected.content_of("mask_coefficients", record, run, 0)[: len(boxes)]
        cells = np.array(prototypes.shape[:0:-1]) / record.frame.size[::-1]
        step = placement.scale * cells
        patches = []
        for logits, box in zip(extras.mask_logits(coefficients, prototypes), boxes, strict=True):
            left, top, right, bottom = (math.ceil(side - 0.5) for side in box)
            x, y = np.array([left, top]) * step + placement.offset * cells
            window = Image.fromarray(logits).transform(
                (right - left, bottom - top),
                Image.Transform.AFFINE,
                (step[0], 0, x, 0, step[1], y),
                Image.Resampling.BILINEAR,
            )
            patches.append(
                Patch(left, top, np.asarray(window).reshape(bottom - top, right - left) > 0)
            )
        return tuple(patches)


def to_image(boxes: Array, placement: Placement) -> Array:
    if boxes.shape[1] == 4:
        corners = placement.to_image(boxes.reshape(-1, 2, 2)).clip(0, placement.extent)
        return corners.reshape(-1, 4).astype(np.float32)
    # A stretched image also turns a rotated box.
    cos, sin = np.cos(boxes[:, 4:]), np.sin(boxes[:, 4:])
    along, across = (
        np.hstack([cos, sin]) / placement.scale,
        np.hstack([-sin, cos]) / placement.scale,
    )
    sizes = boxes[:, 2:4] * np.linalg.norm([along, across], axis=2).T
    turn = np.arctan2(
        cos * along[:, 1:] - sin * along[:, :1], cos * along[:, :1] + sin * along[:, 1:]
    )
    return np.hstack([placement.to_image(boxes[:, :2]), sizes, boxes[:, 4:] + turn]).astype(
        np.float32
    )
