"""A called NMS on input that float32 cannot hold."""

import math

import numpy as np
import pytest
import torch

import nmsfuse
from nmsfuse import NMS, InputError
from nmsfuse.ops.callable import _Plan
from nmsfuse.spec import Layout
from tests.support.scenes import CHAIN, hard_scene, square
from tests.support.variants import MASK_VARIANTS, VARIANTS

FORMS = {
    "arrays": np.array,
    "tensors": lambda values: torch.from_numpy(np.array(values)),
    "lists": lambda values: np.array(values).tolist(),
}
in_every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
EVERY_VARIANT = VARIANTS | MASK_VARIANTS
# A UTM easting and northing. float32 has steps of 0.5 at the northing.
ORIGIN = np.array([500_000.0, 5_400_000.0])


@in_every_form
def test_duplicates_smaller_than_a_float32_step(form):
    box = [13.4, 52.5, 13.400001, 52.500001]
    found = NMS()(form([box, box]), form([0.9, 0.8]))
    assert (found.boxes.tolist(), found.scores.tolist()) == ([box], [0.9])
    assert str(found.boxes.dtype)[-7:] == str(found.scores.dtype)[-7:] == "float64"


@pytest.mark.parametrize("per_class_boxes", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_method_gives_the_same_on_a_map_as_near_the_origin(variant, per_class_boxes):
    """The images lie at opposite ends of the map. Near the origin, float32 is accurate."""
    nms = NMS(**{"iou": 0.47, "max_det": 100, **VARIANTS[variant]})
    recipe = nms.recipe(3)
    near = hard_scene(recipe, 1, 150, 3, per_class_boxes)
    # Tied scores would leave the order of decayed ones to rounding.
    near["scores"] *= np.random.default_rng(0).uniform(0.9, 1, near["scores"].shape)
    shift = np.zeros((3, 1, near["boxes"].shape[-1]))
    shift[..., :2] = np.array([1, 0, -1])[:, None, None] * ORIGIN
    if recipe.geometry == "box":
        shift[..., 2:] = shift[..., :2]
    far = near["boxes"] + (shift[:, None] if per_class_boxes else shift)

    expected, found = nms(**near), nms(**near | {"boxes": far})
    assert expected.count.sum() > 20
    np.testing.assert_array_equal(found.indices, expected.indices)
    np.testing.assert_array_equal(found.classes, expected.classes)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
    moved_back = found.boxes - shift * (found.indices >= 0)[..., None]
    np.testing.assert_allclose(moved_back, expected.boxes, atol=1e-4)


@pytest.mark.parametrize("variant", MASK_VARIANTS)
def test_masks_with_float64_scores_give_what_float32_scores_do(variant):
    nms = NMS(**MASK_VARIANTS[variant], top_k=90, class_scores={1: 0.5})
    masks, scores = hard_scene(nms.recipe(3), 1, 150).values()
    expected, found = nms(masks, scores), nms(masks, scores.astype(np.float64))
    assert (found.scores.dtype, expected.count.sum() > 20) == (np.float64, True)
    np.testing.assert_array_equal(found.indices, expected.indices)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-6)


@pytest.mark.parametrize("form", [FORMS["arrays"], FORMS["tensors"]])
@pytest.mark.parametrize("variant", EVERY_VARIANT)
def test_scores_that_differ_only_beyond_float32(variant, form):
    """The boxes are disjoint, so every method returns the scores as they are, best first."""
    nms = NMS(**EVERY_VARIANT[variant])
    recipe = nms.recipe(3)
    boxes = {
        "box": [square(99 * i) for i in range(3)],
        "rotated": [[99 * i, 0, 4, 2, 1] for i in range(3)],
        "box3d": [[99 * i, 0, 0, 4, 2, 2, 1] for i in range(3)],
        "mask": np.eye(3, dtype=bool)[:, None],
    }[recipe.geometry]
    best = 0.7 + np.array([0, 2e-12, 1e-12])
    extras = {"quality": best, "density": np.zeros(3), "variances": np.ones((3, 4))}
    found = nms(
        form(boxes),
        form(np.outer(best, [1, 0, 0])),
        **{name: form(extras[name]) for name in recipe.predictions},
    )
    assert (found.indices.tolist(), found.scores.tolist()) == ([1, 2, 0], best[[1, 2, 0]].tolist())


@pytest.mark.parametrize("iou", [0, 0.3, 1 / 3, 0.5])
@pytest.mark.parametrize("geometry", ["box", "rotated"])
@pytest.mark.parametrize("seed", range(4))
def test_greedy_keeps_what_nms_keeps(seed, geometry, iou):
    """One call holds clusters far apart, with ties, junk and pairs at the threshold."""
    nms, rng = NMS(score=0, iou=iou, max_det=900, geometry=geometry), np.random.default_rng(seed)
    boxes, scores = (v[0] for v in hard_scene(nms.recipe(1), seed, 900, 1, dtype=float).values())
    scores = scores[:, 0] + 1 + rng.integers(3, size=900) * 1e-13
    shift = rng.choice([0, 1, -1, 1e6], (900, 1)) * ORIGIN
    boxes[:, :2] += shift
    boxes[:, 2:4] += shift * (geometry == "box")
    function = nmsfuse.nms if geometry == "box" else nmsfuse.nms_rotated
    assert nms(boxes, scores).indices.tolist() == function(boxes, scores, iou).tolist()


@pytest.mark.parametrize("geometry", ["box", "mask"])
def test_thresholds_and_decays_are_float64_too(geometry):
    def run(scores, **settings):
        """The two overlap by 0.3."""
        masks = [[[1] * 10], [[1] * 3 + [0] * 7]]
        boxes = masks if geometry == "mask" else [[0, 0, 10, 1], [0, 0, 3, 1]]
        return NMS(geometry=geometry, **settings)(boxes, scores)

    assert [run([0.9, 0.8], iou=iou).count for iou in (0.3, 0.3 - 1e-12)] == [2, 1]
    assert run([0.3, 0.3 + 1e-12], score=0.3).indices.tolist() == [1]
    assert run([0.3, 0.3 + 1e-12], class_scores={0: 0.3}).indices.tolist() == [1]
    assert run([[1e300, 0], [0, 0.5]], classes=[1]).indices.tolist() == [1]
    for method in ("soft", "spm", "matrix"):
        decayed = run([0.9, 0.8], method=method, sigma=0.3).scores[1]
        assert decayed == pytest.approx(0.8 * math.exp(-0.3), rel=1e-14)


@in_every_form
def test_large_integers_are_exact_or_refused(form):
    boxes, scores = np.array(CHAIN[0]) + 2**40 + 1, 2**40 + np.array([3, 2, 1])
    found = NMS(iou=0.5)(form(boxes), form(scores))
    assert found.boxes.tolist() == boxes[::2].tolist()
    assert found.scores.tolist() == scores[::2].tolist()
    with pytest.raises(InputError, match=f"cannot hold {2**60 + 2**40 + 1} exactly"):
        NMS()(form(boxes + 2**60), form(scores))


def test_a_list_beside_a_tensor_keeps_its_precision():
    boxes = (np.array(CHAIN[0]) + 1e9 + 0.1).tolist()
    assert NMS(iou=0.5)(boxes, torch.tensor(CHAIN[1])).boxes.tolist() == boxes[::2]
    assert nmsfuse.nms(torch.tensor(CHAIN[0]), [1, 1 + 1e-12, 1], 0.5).tolist() == [1]


def test_one_nms_serves_both_precisions_in_turn():
    nms = NMS(iou=0.5, class_scores={0: 0.75})
    for dtype in (np.float32, np.float64, np.float32):
        found = nms(*(np.array(values, dtype) for values in CHAIN))
        assert (found.indices.tolist(), found.boxes.dtype) == ([0], dtype)


def test_float64_on_a_cuda_device_is_computed_on_the_host(monkeypatch):
    """The CUDA kernel is float32. The tensors here only claim to be on a GPU."""

    class OnDevice(torch.Tensor):
        device = torch.device("cuda")

    targets = []
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: targets.append(device) or tensor)
    boxes, scores = np.array([CHAIN[0]]) + 1e9 + 0.1, np.reshape(CHAIN[1], (1, 3, 1))
    inputs = [torch.from_numpy(values).as_subclass(OnDevice) for values in (boxes, scores)]
    found = _Plan(NMS(iou=0.5).recipe(1), Layout.plain(1), is_float64=True).run(inputs, True)
    assert found.boxes[0, :2].tolist() == boxes[0, ::2].tolist()
    assert targets == [OnDevice.device] * 5
