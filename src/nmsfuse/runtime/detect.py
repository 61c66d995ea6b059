"""Runs a fused model on images, and gives its detections in the images' own pixels."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from nmsfuse.arrays import Array, Arrays
from nmsfuse.backends.engines import open_engine
from nmsfuse.choices import Engine
from nmsfuse.errors import InputError
from nmsfuse.exporters.fused import Fused, ModelSource, load_fused
from nmsfuse.files import PathLike
from nmsfuse.graph import query
from nmsfuse.graph.model import Model
from nmsfuse.graph.tensors import inputs_of
from nmsfuse.images.feeds import fused_feeds
from nmsfuse.images.files import find_images, read_image
from nmsfuse.images.found import Found, Patch
from nmsfuse.images.letterbox import Placement
from nmsfuse.ops.kernels import CpuKernel
from nmsfuse.reference.extras import mask_logits
from nmsfuse.spec import Recipe
from nmsfuse.spec.limits import MAX_DET
from nmsfuse.spec.outputs import Rows, read_rows


def detect(
    fused: ModelSource, images: PathLike | Iterable[PathLike], *, engine: Engine = "cpu"
) -> Iterator[tuple[Path, Found]]:
    """Each image in the given files and folders, with what was found in it."""
    paths, predictor = find_images(images), Predictor(load_fused(fused), engine)
    return ((path, predictor(read_image(path))) for path in paths)


class _ImageRunner:
    def __init__(self, fused: Fused, model: Model, engine: Engine) -> None:
        if not fused.record.input_spec.image:
            raise InputError("this model takes no image: attach the NMS to a detector")
        self._record, self._inputs = fused.record, inputs_of(fused.proto)
        self._run = open_engine(model, engine)

    def run(self, image: Image.Image) -> tuple[Arrays, Placement]:
        feeds, placement = fused_feeds(image, self._inputs, self._record)
        assert placement
        return self._run(feeds), placement

    def _found(self, boxes: Array, scores: Array, classes: Array, placement: Placement) -> Found:
        names = tuple(map(self._record.name_of, classes.tolist()))
        return Found(placement.boxes_in_image(boxes), scores, classes, names)


class Predictor(_ImageRunner):
    """Reads only the model's public outputs, as any other client would."""

    def __init__(self, fused: Fused, engine: Engine = "cpu") -> None:
        super().__init__(fused, fused.public_model(), engine)

    def __call__(self, image: Image.Image) -> Found:
        outputs, placement = self.run(image)
        head = self._record.head
        rows = read_rows(head, self._record.outputs, outputs, 0)
        scores, classes = rows.scores.astype(np.float32), rows.classes.astype(np.int32)
        found = self._found(rows.boxes, scores, classes, placement)
        if rows.keypoints is not None:
            rows.keypoints[..., :2] = placement.points_in_image(rows.keypoints[..., :2])
        masks = self._masks(rows, outputs, found.boxes, placement) if head.masks else None
        return replace(found, keypoints=rows.keypoints, masks=masks)

    def _masks(
        self, rows: Rows, outputs: Arrays, boxes: Array, placement: Placement
    ) -> tuple[Patch, ...]:
        """Each mask is resampled to the image, inside its box only."""
        masks, size = self._record.head.masks, self._record.input_spec.size
        assert masks
        assert size
        if rows.mask_coefficients is not None:
            signed = mask_logits(rows.mask_coefficients, outputs[masks.prototypes.tensor][0])
        else:
            signed = np.asarray(rows.masks) - 0.5
        cells = np.array(signed.shape[:0:-1]) / size[::-1]
        step = placement.scale * cells
        patches = []
        for values, box in zip(signed, boxes, strict=True):
            left, top, right, bottom = (math.ceil(side - 0.5) for side in box)
            x, y = np.array([left, top]) * step + placement.offset * cells
            window = Image.fromarray(values).transform(
                (right - left, bottom - top),
                Image.Transform.AFFINE,
                (step[0], 0, x, 0, step[1], y),
                Image.Resampling.BILINEAR,
            )
            patches.append(
                Patch(left, top, np.asarray(window).reshape(bottom - top, right - left) > 0)
            )
        return tuple(patches)


class CandidateFinder(_ImageRunner):
    """All that the NMS has to choose from. `run` gives the tensors of the record's layout."""

    def __init__(self, fused: Fused, engine: Engine = "cpu") -> None:
        super().__init__(fused, _up_to(fused.model, fused.record.layout.inputs), engine)

    def __call__(self, image: Image.Image) -> Found:
        tensors, placement = self.run(image)
        recipe, layout = self._record.recipe, replace(self._record.layout, iou_threshold=None)
        layout = replace(layout, quality=None, density=None, variances=None)
        anchors = sum(layout.level_sizes(tensors))
        most = min(anchors * (layout.score_channels if recipe.multi_label else 1), MAX_DET)
        keep_all = Recipe(
            recipe.geometry, score=recipe.score, iou=1, max_det=most, top_k=recipe.top_k,
            multi_label=recipe.multi_label, class_scores=recipe.class_scores,
        )  # fmt: skip
        found = CpuKernel(keep_all, layout).run([tensors[name] for name in layout.inputs])
        rows = 0, slice(found.count[0, 0])
        return self._found(found.boxes[rows], found.scores[rows], found.classes[rows], placement)


def _up_to(model: Model, tensors: Sequence[str]) -> Model:
    if set(tensors) - query.tensor_names(model.proto):
        raise InputError(
            f"{model.name} was edited, and no longer shows its candidates: "
            "use the file that it was made from"
        )
    return model.section(tensors)
