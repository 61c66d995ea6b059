"""Results that were worked out by hand or by other code, on every implementation."""

import math

import numpy as np
import pytest
import torch

from nmsfuse.reference.overlap import overlap, proximity
from nmsfuse.spec import Recipe
from tests.support.implementations import QUICK, detections, in_reference, traced
from tests.support.scenes import one_image, square

A, B, C, D = range(4)
FOUR = ([square(0), square(1), square(4), square(20)], [0.9, 0.8, 0.7, 0.6])
CLOSE = ([square(0), square(3), square(4)], [0.9, 0.8, 0.7])
BETWEEN = ([square(0), square(6), square(3)], [0.9, 0.8, 0.7])
PAIR = ([square(0), square(3)], [0.9, 0.8])
LOW = {"min_score": 0.01}
LINEAR = {"decay": "linear", **LOW}
SOFT_SCORES = {A: 0.9, D: 0.6, C: 0.484799, B: 0.117435}
DISTANCE_SCORES = {A: 0.9, D: 0.6, C: 0.400980, B: 0.059514}
UNEVEN = {"variances": [[1] * 4, [0.25] * 4, [1] * 4, [1] * 4]}

# Method, its settings, the scene, extra inputs, the scores in order, and any x1 that is checked.
EXAMPLES = [
    ("greedy", {}, FOUR, {}, {A: 0.9, C: 0.7, D: 0.6}, {}),
    ("cluster", {}, FOUR, {}, {A: 0.9, C: 0.7, D: 0.6}, {}),
    ("fast", {}, FOUR, {}, {A: 0.9, D: 0.6}, {}),
    ("diou", {"beta": 1}, PAIR, {}, {A: 0.9}, {}),
    ("diou", {"beta": 0.9}, PAIR, {}, {A: 0.9, B: 0.8}, {}),
    ("diou", {}, PAIR, {}, {A: 0.9, B: 0.8}, {}),
    ("soft", {"iou": 0.3, **LINEAR}, FOUR, {}, {A: 0.9, D: 0.6, C: 0.4, B: 0.067133}, {}),
    ("soft", LINEAR, FOUR, {}, {A: 0.9, C: 0.7, D: 0.6, B: 0.067133}, {}),
    ("soft", LOW, FOUR, {}, SOFT_SCORES, {}),
    ("soft", {"score": 0.25}, FOUR, {}, {A: 0.9, D: 0.6, C: 0.484799}, {}),
    ("iou-guided", {}, FOUR, {"quality": [0.6, 0.9, 0.5, 0.8]}, {B: 0.9, D: 0.6}, {B: 1}),
    ("weighted-greedy", {}, FOUR, {}, {A: 0.9, C: 0.7, D: 0.6}, {A: 0.421053, C: 4, D: 20}),
    ("weighted-greedy", {}, BETWEEN, {}, {A: 0.9, B: 0.8}, {A: 0.885542, B: 6}),
    ("weighted", {}, BETWEEN, {}, {A: 0.9, B: 0.8}, {A: 0.885542, B: 5.039216}),
    ("weighted", {"vote_iou": 0.8}, FOUR, {}, {A: 0.9, C: 0.7, D: 0.6}, {A: 0.421053}),
    ("weighted-diou", {}, FOUR, {}, {A: 0.9, C: 0.7, D: 0.6}, {A: 0.409131}),
    ("softer", LOW, FOUR, UNEVEN, SOFT_SCORES, {A: 0.127918}),
    ("softer", {"vote_sigma": 0.02, **LOW}, FOUR, UNEVEN, SOFT_SCORES, {A: 0.433743}),
    ("softer", LOW, FOUR, {"variances": np.ones((4, 4))}, SOFT_SCORES, {A: 0.035373}),
    ("adaptive", {}, FOUR, {"density": [0.85, 0.6, 0, 0]}, {A: 0.9, B: 0.8, C: 0.7, D: 0.6}, {}),
    ("adaptive", {}, FOUR, {"density": [0.85, 0.2, 0, 0]}, {A: 0.9, B: 0.8, D: 0.6}, {}),
    ("spm", LOW, FOUR, {}, {A: 0.9, D: 0.6, C: 0.279419, B: 0.028149}, {}),
    ("spm-distance", LOW, FOUR, {}, DISTANCE_SCORES, {}),
    ("spm-distance-weighted", LOW, FOUR, {}, DISTANCE_SCORES, {A: 0.051327}),
    ("matrix", LOW, FOUR, {}, {A: 0.9, D: 0.6, C: 0.484799, B: 0.209719}, {}),
    ("matrix", LINEAR, FOUR, {}, {A: 0.9, D: 0.6, C: 0.4, B: 0.145455}, {}),
    ("matrix", LOW, CLOSE, {}, {A: 0.9, B: 0.447972, C: 0.327707}, {}),
    ("matrix", LINEAR, CLOSE, {}, {A: 0.9, B: 0.369231, C: 0.275758}, {}),
    ("cluster-matrix", LOW, CLOSE, {}, {A: 0.9, C: 0.484799, B: 0.447972}, {}),
    ("cluster-matrix", LINEAR, CLOSE, {}, {A: 0.9, C: 0.4, B: 0.369231}, {}),
    ("cluster-matrix", {"iou": 1, **LOW}, CLOSE, {}, {A: 0.9, B: 0.447972, C: 0.327707}, {}),
    ("cluster-matrix", LOW, FOUR, {}, {A: 0.9, D: 0.6, C: 0.484799, B: 0.209719}, {}),
    ("rnms", {"include_top": False}, FOUR, {}, {A: 0.9, D: 0.6}, {A: 1}),
    ("rnms", {"include_top": True}, FOUR, {}, {A: 0.9, C: 0.7, D: 0.6}, {A: 0.5}),
    ("rnms", {"proximity": 0}, FOUR, {}, {A: 0.9, C: 0.7, D: 0.6}, {A: 0}),
]


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.parametrize(("method", "settings", "scene", "extras", "scores", "lefts"), EXAMPLES)
def test_method(name, method, settings, scene, extras, scores, lefts):
    found = detections(
        QUICK[name], one_image(*scene, **extras), **{"method": method, "iou": 0.5, **settings}
    )
    assert found.indices.tolist() == list(scores)
    np.testing.assert_allclose(found.scores, list(scores.values()), atol=1e-6)
    for anchor, left in lefts.items():
        np.testing.assert_allclose(found.boxes[list(scores).index(anchor)], square(left), atol=2e-6)


@pytest.mark.parametrize("implementation", [in_reference, traced])
@pytest.mark.parametrize(
    ("decay", "scores"),
    [("gaussian", [0.9, 0.560516, 0.389402]), ("linear", [0.9, 0.466667, 0.32])],
)
def test_matrix_on_masks(implementation, decay, scores):
    masks = [[[int(bit) for bit in row]] for row in ("111100", "011110", "001111")]
    found = detections(
        implementation,
        one_image(masks, [0.9, 0.8, 0.7]),
        method="matrix",
        geometry="mask",
        decay=decay,
    )
    np.testing.assert_allclose(found.scores, scores, atol=1e-6)


TURN = math.pi / 6
ROTATED = [
    ([0, 0, 2, 2, 0], [0, 0, 2, 2, math.pi / 4], 0.707107, 0.999553),
    ([0, 0, 4, 2, 0], [0, 0, 4, 2, math.pi / 2], 0.333333, 0.552786),
    ([0, 0, 10, 10, 0], [4, 0, 10, 10, 0], 0.428571, 0.538078),
    ([0, 0, 10, 10, 0], [10, 0, 10, 10, 0], 0, 0.118598),
    ([0, 0, 4, 2, TURN], [1, 1, 4, 2, 0], 0.302012, 0.443898),
    ([0, 0, 4, 2, -TURN], [1, 1, 4, 2, 0], 0.193858, 0.335118),
    ([0, 0, 4, 2, 0.3], [0, 0, 4, 2, 0.3], 1, 0.999553),
]
CROSSED = [0, 0, 0, 4, 2, 2, 0], [0, 0, 1, 4, 2, 2, math.pi / 2]
OVERLAPS = [
    *(({"geometry": "rotated"}, a, b, iou) for a, b, iou, _ in ROTATED),
    *(({"geometry": "rotated", "overlap": "probiou"}, a, b, value) for a, b, _, value in ROTATED),
    ({"geometry": "box3d", "overlap": "bev"}, *CROSSED, 1 / 3),
    ({"geometry": "box3d", "overlap": "volume"}, *CROSSED, 0.142857),
    ({"overlap": "diou", "beta": 1}, *PAIR[0], 0.505004),
    ({"overlap": "diou", "beta": 0.9}, *PAIR[0], 0.491468),
    ({"overlap": "diou", "beta": 0.6}, *PAIR[0], 0.408237),
    ({"overlap": "ios"}, square(0), square(8, side=4), 0.5),
    ({"plus_one": True}, square(0), square(10), 11 / 231),
]


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.parametrize(("settings", "first", "second", "expected"), OVERLAPS)
def test_overlap(name, settings, first, second, expected):
    """Linear Matrix NMS leaves the second of two boxes with one minus their overlap."""
    tensors = one_image([first, second], [1, 1])
    found = detections(
        QUICK[name], tensors, method="matrix", decay="linear", min_score=0, **settings
    )
    tolerance = 1e-3 if expected > 0.99 and settings.get("overlap") == "probiou" else 2e-6
    assert 1 - found.scores[1:].sum() == pytest.approx(expected, abs=tolerance)


def test_proximities_of_the_r_nms_paper():
    first, second = torch.tensor([[10.0, 2, 20, 10], [2, 4, 3, 6]])
    assert proximity(first, torch.tensor([[9.0, 3, 19, 11]])) == pytest.approx(40 / 99)
    assert proximity(second, torch.tensor([[3.0, 5, 4, 7]])) == pytest.approx(5 / 3)


def test_boxes_with_no_area_overlap_nothing():
    point = torch.tensor([5.0, 5, 5, 5])
    assert overlap(
        point, torch.stack([point, torch.tensor(square(0)).float()]), Recipe()
    ).tolist() == [0, 0]
