"""The reference, and both targets, against code that others wrote."""

import warnings

import cv2
import numpy as np
import openvino
import pytest
import shapely
import torch
import torchvision
from openvino import opset8, opset13

from benchmarks.scenes import crowd
from nmsfuse.reference.overlap import overlap
from nmsfuse.spec import Field, Layout, Level, Recipe
from tests.support.implementations import QUICK, detections, first_image, in_reference, onnx, plugin
from tests.support.scenes import one_image

SEEDS = range(8)
TARGETS = {"reference": in_reference, "onnx": onnx, "plugin": plugin}


@pytest.fixture(scope="module")
def node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases("NonMaxSuppression")


@pytest.mark.parametrize("target", TARGETS)
def test_onnx_node_tests(node_tests, target):
    """The operator caps and lists each class on its own, so each is run as an image."""
    assert len(node_tests) >= 9
    for case in node_tests:
        [((boxes, scores, most, iou, score), (expected,))] = case.data_sets
        if any(a.name == "center_point_box" and a.i for a in case.model.graph.node[0].attribute):
            boxes = np.concatenate(
                [boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1
            )
        run = TARGETS[target](Recipe(score=0, iou=float(np.ravel(iou)[0])), Layout.plain(1))
        rows = []
        for image, label in np.ndindex(scores.shape[:2]):
            # One graph then serves every score threshold.
            passed = np.where(scores[image, label] > score, scores[image, label], 0)
            kept = first_image(run(one_image(boxes[image], passed))).indices[: np.ravel(most)[0]]
            rows += [[image, label, anchor] for anchor in kept.tolist()]
        assert rows == expected.tolist(), case.name


@pytest.mark.parametrize("target", TARGETS)
def test_torchvision_class_by_class(target):
    for seed in SEEDS:
        boxes, _ = crowd(500, seed)
        scores = (np.random.default_rng(seed).permutation(2000).reshape(500, 4) / 2000).astype(
            np.float32
        )
        expected = []
        for label, column in enumerate(torch.from_numpy(scores).T):
            kept = torchvision.ops.nms(torch.from_numpy(boxes), column, 0.5)
            expected += [
                (float(column[anchor]), anchor, label)
                for anchor in kept.tolist()
                if column[anchor] > 0.25
            ]
        found = detections(TARGETS[target], one_image(boxes, scores), iou=0.5, multi_label=True)
        assert (
            list(zip(found.scores, found.indices, found.classes, strict=True))
            == sorted(expected)[::-1][:300]
        )


def test_diou_of_torchvision():
    boxes = torch.from_numpy(crowd(200, 0)[0])
    ours = torch.stack([overlap(box, boxes, Recipe(overlap="diou", beta=1)) for box in boxes])
    torch.testing.assert_close(ours, torchvision.ops.distance_box_iou(boxes, boxes).clamp(min=0))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("decay", ["linear", "gaussian"])
def test_soft_nms_of_opencv(seed, decay):
    boxes, scores = crowd(150, seed)
    boxes = boxes.round()
    kind = (
        cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_LINEAR
        if decay == "linear"
        else cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN
    )
    rects = np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]].astype(np.int32)
    values, anchors = cv2.dnn.softNMSBoxes(rects, scores, 0.05, 0.3125, sigma=0.5, method=kind)
    found = detections(
        in_reference, one_image(boxes, scores), method="soft", decay=decay, score=0.05, iou=0.3125
    )
    assert found.indices.tolist() == anchors.tolist()
    np.testing.assert_allclose(found.scores, values, rtol=1e-5)


def in_openvino(operator, boxes, scores, *arguments, **options):
    inputs = [
        opset8.parameter(shape, np.float32) for shape in ([1, *boxes.shape], [1, 1, len(scores)])
    ]
    model = openvino.Model(operator(*inputs, *arguments, **options).outputs(), inputs)
    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return compiled([boxes[None], scores[None, None]]).to_tuple()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("decay", ["linear", "gaussian"])
def test_matrix_nms_of_openvino(seed, decay):
    boxes, scores = crowd(150, seed)
    rows, anchors, _ = in_openvino(
        opset8.matrix_nms, boxes, scores, "score",
        score_threshold=0.05, post_threshold=0.05, decay_function=decay, gaussian_sigma=2.0,
    )  # fmt: skip
    found = detections(
        in_reference, one_image(boxes, scores), method="matrix", decay=decay, score=0.05
    )
    assert found.indices.tolist() == anchors.ravel().tolist()
    np.testing.assert_allclose(found.scores, rows[:, 1], rtol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_rotated_nms_of_openvino(seed):
    boxes, scores = crowd(300, seed, rotated=True)
    rows, _, count = in_openvino(
        opset13.nms_rotated, boxes, scores, np.int64(300), np.float32(0.6), np.float32(0)
    )
    found = detections(in_reference, one_image(boxes, scores), geometry="rotated", iou=0.6, score=0)
    assert found.indices.tolist() == rows[: count[0], 2].tolist()


def polygon(x, y, width, height, angle):
    upright = shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return shapely.affinity.rotate(upright, angle, use_radians=True)


@pytest.mark.parametrize("name", ["reference", "traced", "cpu"])
def test_areas_and_volumes_of_shapely(name):
    rng = np.random.default_rng(0)
    boxes = np.float32(
        np.concatenate(
            [
                rng.normal(900, 4, (400, 2, 3)),
                np.exp(rng.uniform(0, 3.5, (400, 2, 3))),
                rng.uniform(-4, 4, (400, 2, 1)),
            ],
            2,
        )
    )
    boxes[:50, :, 6] = rng.integers(0, 4, (50, 2)) * np.pi / 2
    flat = boxes[..., [0, 1, 3, 4, 6]].astype(float)
    shared = np.array([polygon(*a).intersection(polygon(*b)).area for a, b in flat])
    areas, z, depth = (
        flat[..., 2] * flat[..., 3],
        boxes[..., 2].astype(float),
        boxes[..., 5].astype(float),
    )
    volume = shared * ((z + depth / 2).min(1) - (z - depth / 2).max(1)).clip(0)
    layout = Layout((Level(Field("scores"), Field("boxes")),), 1)
    for kind, expected in (
        ("bev", shared / (areas.sum(1) - shared)),
        ("volume", volume / ((areas * depth).sum(1) - volume)),
    ):
        recipe = Recipe(
            "box3d",
            kind,
            suppressors="better",
            decay="linear",
            penalty="matrix",
            min_score=0,
            max_det=2,
        )
        found = QUICK[name](recipe, layout)(
            {"boxes": boxes, "scores": np.ones((400, 2, 1), np.float32)}
        )
        assert (expected > 0.01).sum() > 100
        np.testing.assert_allclose(1 - found.scores[:, 1], expected, atol=2e-6)
