"""Detectors that ignore their image and give fixed outputs, in any family's layout."""

import numpy as np
import onnx
from onnx import helper

from nmsfuse.backends.engines import open_engine
from nmsfuse.graph.builder import Builder
from nmsfuse.graph.model import Model
from nmsfuse.graph.tensors import inputs_of
from nmsfuse.images.feeds import fused_feeds
from nmsfuse.images.files import generated_image
from nmsfuse.spec import TensorType
from nmsfuse.spec.tensors import type_like

SIDE = 128
STRIDES = (8, 16, 32)
CLASSES = 5
# Centre x, centre y, width, height, class, score. The second is a duplicate of the first.
OBJECTS = np.array([[44, 52, 40, 32, 3, 0.9], [46, 52, 40, 32, 3, 0.8], [92, 84, 24, 48, 1, 0.6]])
KEPT_BOXES, KEPT_CLASSES, KEPT_SCORES = [[24, 36, 64, 68], [80, 60, 104, 108]], [3, 1], [0.9, 0.6]


class Grid:
    """A box at each cell, scoring next to nothing, but for OBJECTS at cells of the first level."""

    def __init__(self, per_cell=1, classes=CLASSES):
        levels = [
            np.tile(
                np.c_[
                    np.mgrid[: SIDE // s, : SIDE // s][::-1].reshape(2, -1).T,
                    np.full((SIDE // s) ** 2, s),
                ],
                (per_cell, 1),
            )
            for s in STRIDES
        ]
        self.ends = np.cumsum([len(level) for level in levels])
        self.cells, self.strides = np.split(np.concatenate(levels).astype(float), [2], axis=1)
        self.centers = (self.cells + 0.5) * self.strides
        self.sizes = self.strides * np.random.default_rng(0).uniform(0.6, 3, self.cells.shape)
        self.scores = np.full((len(self.cells), classes), 0.001)
        self.anchors = (OBJECTS[:, 1] // 8 * (SIDE // 8) + OBJECTS[:, 0] // 8 + [0, 1, 0]).astype(
            int
        )
        self.centers[self.anchors], self.sizes[self.anchors] = OBJECTS[:, :2], OBJECTS[:, 2:4]
        self.scores[self.anchors, OBJECTS[:, 4].astype(int) % classes] = OBJECTS[:, 5]
        self.corners = np.c_[self.centers - self.sizes / 2, self.centers + self.sizes / 2]
        self.boxes = np.c_[self.centers, self.sizes]

    def distances(self, offset):
        points = (self.cells + offset) * self.strides
        return np.c_[points - self.corners[:, :2], self.corners[:, 2:] - points] / self.strides

    def by_level(self, rows):
        return np.split(rows, self.ends[:-1])


def logit(probabilities):
    return np.log(probabilities / (1 - probabilities))


def toy(outputs, metadata=None, producer="", image=(1, 3, SIDE, SIDE), dtype=np.float32):
    """`outputs` have no batch axis."""
    arrays = {name: np.asarray(values, dtype)[None] for name, values in outputs.items()}
    builder = Builder("toy/")
    mean = builder.op("ReduceMean", "images", keepdims=0)
    nothing = builder.cast(builder.op("Mul", mean, 0.0), np.dtype(dtype).name)
    for name, array in arrays.items():
        builder.op("Add", array, nothing, name=name)
    types = {name: type_like(array) for name, array in arrays.items()}
    model = builder.model({"images": TensorType("float32", image), **types}, list(arrays))
    model.producer_name = producer
    helper.set_model_props(model, metadata or {})
    return model


def yolov8(**options):
    grid = Grid()
    return toy({"output0": np.c_[grid.boxes, grid.scores].T}, **options)


def bare_head(shape, dtype="float32"):
    """A graph with nothing but a head-shaped output."""
    builder = Builder("toy/")
    builder.op("Identity", "head", name="output")
    return builder.model(dict.fromkeys(("head", "output"), TensorType(dtype, shape)), ["output"])


def run(fused, image=None, **feeds):
    onnx.checker.check_model(fused.proto, full_check=True)
    given, _ = fused_feeds(image or generated_image(), inputs_of(fused.proto), fused.record)
    return open_engine(Model(fused.proto), threads=1)(given | feeds)


def assert_finds_the_objects(outputs, classes=KEPT_CLASSES, scores=KEPT_SCORES):
    assert outputs["num_dets"].tolist() == [[2]]
    np.testing.assert_allclose(outputs["det_boxes"][0, :2], KEPT_BOXES, atol=1e-3)
    np.testing.assert_allclose(outputs["det_scores"][0, :2], scores, atol=1e-5)
    assert outputs["det_classes"][0, :2].tolist() == classes
