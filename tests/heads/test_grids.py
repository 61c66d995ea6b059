"""Anchors follow the real shapes of a model's feature maps, or else its size is fixed."""

import numpy as np
import pytest

import nmsfuse
from nmsfuse import NMS
from nmsfuse.backends.engines import open_engine
from nmsfuse.graph.builder import Builder
from nmsfuse.graph.tensors import inputs_of
from nmsfuse.spec import TensorType

STRIDES = (8, 16, 32)
DYNAMIC = (1, 3, "height", "width")
EVERYTHING = NMS(score=0, iou=1, max_det=2000)


def rounding_down(image=DYNAMIC):
    """A YOLOX with convolutions that drop a partial cell. Every box is its own cell's corner."""
    builder, levels = Builder("toy/"), []
    for stride in STRIDES:
        weights, bias = (
            np.zeros((6, 3, stride, stride), np.float32),
            np.float32([0, 0, 0, 0, 0.5, 0.5]),
        )
        level = builder.op("Conv", "images", weights, bias, strides=[stride] * 2)
        levels.append(builder.op("Reshape", level, [0, 6, -1]))
    builder.op("Transpose", builder.concat(levels, axis=2), perm=[0, 2, 1], name="output")
    types = {"images": TensorType("float32", image), "output": TensorType("float32", (1, "n", 6))}
    return builder.model(types, ["output"])


def centers(fused, size):
    outputs = open_engine(fused.model)({"images": np.zeros((1, 3, *size), np.float32)})
    boxes = outputs["det_boxes"][0, : outputs["num_dets"][0, 0]]
    return ((boxes[:, :2] + boxes[:, 2:]) / 2).round(3).tolist()


def cell_corners(size):
    height, width = size
    return [[x * s, y * s] for s in STRIDES for y in range(height // s) for x in range(width // s)]


@pytest.mark.parametrize("target", ["onnx", "plugin"])
def test_a_head_whose_levels_are_flattened_and_joined(target):
    fused = nmsfuse.attach(rounding_down(), EVERYTHING, head="yolox", size=128, target=target)
    for size in ((128, 128), (97, 159), (70, 33)):
        assert centers(fused, size) == cell_corners(size)


def test_the_same_at_an_odd_size_that_is_fixed_or_probed():
    for model, options in (
        (rounding_down((1, 3, 97, 159)), {}),
        (rounding_down(), {"size": (97, 159)}),
    ):
        fused = nmsfuse.attach(model, EVERYTHING, head="yolox", target="plugin", **options)
        assert centers(fused, (97, 159)) == cell_corners((97, 159))
    again = nmsfuse.attach(fused, EVERYTHING, target="plugin", size=64)
    assert centers(again, (70, 33)) == cell_corners((70, 33))


def with_anchors():
    """Zero deltas for each cell of 16 pixels, and anchors that the model computes from its size."""
    builder = Builder("toy/")
    op = builder.op

    def rows(values, name=""):
        weights = np.zeros((len(values), 3, 16, 16), np.float32)
        level = op("Conv", "images", weights, np.float32(values), strides=[16, 16])
        return op(
            "Transpose", op("Reshape", level, [0, len(values), -1]), perm=[0, 2, 1], name=name
        )

    rows([0, 0, 0, 0], "deltas")
    rows([1, -2], "logits")
    op("CumSum", rows([1, 2, 0, 0]), np.array(1), name="centers")
    op("Add", "centers", np.float32([0, 0, 9, 9]), name="anchors")
    types = {
        name: TensorType("float32", (1, "n", width))
        for name, width in (("deltas", 4), ("logits", 2))
    }
    return builder.model({"images": TensorType("float32", DYNAMIC), **types}, list(types))


def test_anchors_that_the_model_computes_follow_its_size():
    options = {"head": "efficientdet", "anchors": "anchors", "size": 64, "target": "plugin"}
    fused = nmsfuse.attach(with_anchors(), EVERYTHING, **options)
    assert centers(fused, (96, 128)) == [[n, 2 * n] for n in range(1, 49)]


def test_anchors_from_a_file_fix_the_size(tmp_path):
    np.save(tmp_path / "anchors.npy", [[3 * n, n, 9, 9] for n in range(16)])
    options = {"head": "efficientdet", "anchors": tmp_path / "anchors.npy", "size": 64}
    fused = nmsfuse.attach(with_anchors(), EVERYTHING, target="plugin", **options)
    assert inputs_of(fused.proto)["images"].shape == (1, 3, 64, 64)
    assert "the input is now fixed at 64x64" in fused.notes[0]
    assert centers(fused, (64, 64)) == [[3 * n, n] for n in range(16)]
