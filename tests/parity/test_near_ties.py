"""The comparison names each kind of fault, and excuses nothing but a near-tie."""

from dataclasses import replace

import numpy as np
import pytest

from nmsfuse.parity.against_reference import compare
from nmsfuse.parity.tolerances import END_TO_END
from nmsfuse.reference.pre_nms import NmsInputs
from nmsfuse.reference.reader import as_tensors
from nmsfuse.spec import Detections, Layout, Recipe, Settings
from nmsfuse.spec.outputs import Rows
from tests.support.implementations import first_image, in_reference, on_cpu
from tests.support.scenes import CHAIN, compared, one_image, square


def outcome(tensors, engine_tensors=None, engine_iou=0.5, edit_rows=None, **parts):
    recipe, layout = Recipe(iou=0.5, max_det=4, **parts), Layout.plain(tensors["scores"].shape[2])
    found = in_reference(replace(recipe, iou=engine_iou), layout)(engine_tensors or tensors)
    if edit_rows:
        count, *columns = vars(found).values()
        found = Detections(
            count - (edit_rows[-2:] == [3, 3]), *(column[:, edit_rows] for column in columns)
        )
    return compared(recipe, layout, tensors, found, 0)


def test_each_kind_of_fault_is_named():
    chain = one_image(CHAIN[0], np.c_[CHAIN[1], [0, 0, 0]])
    assert outcome(chain)[:2] == (None, 0)
    assert (
        outcome(chain, edit_rows=[1, 2, 3, 3]).fault
        == "row 0: anchor 0, class 0, with score 0.9, is missing"
    )
    assert "comes first" in outcome(chain, edit_rows=[1, 0, 2, 3]).fault
    assert "listed twice" in outcome(chain, edit_rows=[0, 0, 2, 3]).fault
    swapped = one_image(CHAIN[0], np.c_[[0, 0, 0], CHAIN[1]])
    assert (
        outcome(chain, swapped).fault
        == "row 0: the detection has class 1, and should be anchor 0, class 0"
    )


def test_a_near_tie_is_followed_and_counted_and_all_after_it_must_match():
    boxes = [[0, 0, 10, 10], [0, 0, 10, 5.00002], [0, 0, 10, 4], square(50)]
    tensors = one_image(boxes, [0.9, 0.8, 0.7, 0.6])
    assert outcome(tensors, engine_iou=0.500003)[:2] == (None, 1)
    assert outcome(tensors, engine_iou=0.500003, edit_rows=[0, 1, 3, 3]).fault
    boxes[1][3] = 5.0002
    assert outcome(one_image(boxes, [0.9, 0.8, 0.7, 0.6]), engine_iou=0.50003).fault


@pytest.mark.parametrize("decay", ["none", "gaussian"])
def test_equal_scores_in_the_wrong_order_are_not_excused(decay):
    tensors = one_image([square(0), square(50)], [0.9, 0.9])
    assert "out of order" in outcome(tensors, edit_rows=[1, 0, 2, 3], decay=decay).fault


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(
    "chosen", [{}, {"multi_label": True}, {"agnostic": True, "max_det": 9}, {"method": "diou"}]
)
def test_noise_within_the_tolerance_is_excused_and_a_lost_object_is_not(seed, precision, chosen):
    """The engine's side has noisy inputs, and shows no anchors."""
    rng, tolerance = np.random.default_rng(seed), END_TO_END[precision]
    corners = rng.integers(0, 4, (200, 2)) * 90 + rng.normal(0, 6, (200, 2))
    scores = np.round(rng.uniform(0, 0.8, (200, 3)), 2)
    corners[0], scores[0, 1] = 500, 0.95
    tensors = one_image(np.c_[corners, corners + 60], scores)
    noisy = {
        "boxes": tensors["boxes"] + rng.uniform(-20, 20, (200, 4)) * tolerance.size,
        "scores": scores[None] + rng.uniform(-0.4, 0.4, (200, 3)) * tolerance.of_scores(scores),
    }
    recipe, layout = Settings(**chosen).recipe(3), Layout.plain(3)
    found = first_image(on_cpu(recipe, layout)({n: np.float32(a) for n, a in noisy.items()}))
    inputs = NmsInputs(layout, as_tensors(tensors))
    columns = found.boxes, found.scores, found.classes
    assert compare(Rows(*columns), recipe, inputs, 0, tolerance).fault is None
    lacking = Rows(*(column[1:] for column in columns))
    assert (
        "anchor 0, class 1, with score 0.95, is missing"
        in compare(lacking, recipe, inputs, 0, tolerance).fault
    )
