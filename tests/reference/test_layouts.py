"""Every way that a head can lie in memory and be coded, on every implementation."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nmsfuse.spec import BOX_WIDTH, Field, Layout, Level, Settings
from tests.support.implementations import KERNELS, emulator, in_emulator, traced
from tests.support.scenes import assert_parity, hard_scene


@st.composite
def heads(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**20)))
    geometry = draw(st.sampled_from(["box", "box", "rotated"]))
    coding = draw(st.sampled_from(["corners", "center", "exponent", "sigmoid", "distance"]))
    classes, bins = (
        draw(st.sampled_from([1, 3, 16, 83])),
        draw(st.sampled_from([1, 5])) if coding == "distance" else 1,
    )
    logits, has_objectness, has_labels, has_angles = (draw(st.booleans()) for _ in range(4))
    has_angles, dtype = (
        has_angles and geometry == "rotated",
        draw(st.sampled_from([np.float32, np.float16])),
    )
    sizes, tensors = draw(st.lists(st.sampled_from([3, 64, 70, 260]), min_size=1, max_size=3)), {}

    def field(values):
        first, start, name = draw(st.booleans()), draw(st.integers(0, 2)), f"tensor{len(tensors)}"
        values[rng.random(values.shape) < 0.002] = rng.choice([np.nan, np.inf, -np.inf])
        values = np.pad(values, ((0, 0), (0, 0), (start, start)), constant_values=7)
        tensors[name] = np.ascontiguousarray(values.transpose(0, 2, 1) if first else values, dtype)
        return Field(name, first, start)

    def probabilities(size, channels, power):
        values = rng.random((2, size, channels)) ** power
        return np.round(np.log(values + 1e-9) * 16) / 4 + 3 if logits else values

    width, total = BOX_WIDTH[geometry] + 4 * (bins - 1) - has_angles, sum(sizes)
    levels = tuple(
        Level(
            field(probabilities(size, 1 if has_labels else classes, 1 if has_labels else classes)),
            field(rng.uniform(0.1, 2, (2, size, width))),
            field(probabilities(size, 1, 1)) if has_objectness else None,
        )
        for size in sizes
    )
    rows = draw(st.sampled_from([0, 1, total]))
    if rows:
        tensors["priors"] = np.float32(
            np.c_[rng.integers(0, 60, (rows, 2)), rng.choice([4, 8], (rows, 4))]
        )
    thresholds = {}
    if draw(st.booleans()):
        tensors |= {"score": np.float32([[0.1], [0.6]]), "iou": np.float32([[0.7], [0.2]])}
        thresholds = {"score_threshold": "score", "iou_threshold": "iou"}
    layout = Layout(
        levels, classes, coding, bins,
        y_first=draw(st.booleans()),
        size_scale=0.5,
        logits=logits,
        root_score=has_objectness and draw(st.booleans()),
        priors="priors" if rows else None,
        angles=field(rng.uniform(-2, 2, (2, total, 1))) if has_angles else None,
        labels=field(rng.integers(-1, classes + 1, (2, total, 1)) * 1.0) if has_labels else None,
        **thresholds,
    )  # fmt: skip
    nms = Settings(
        draw(st.sampled_from(["cluster", "cluster", "fast", "spm", "soft"])),
        max_det=40,
        geometry=geometry,
        multi_label=draw(st.booleans()),
        class_scores=draw(st.sampled_from([None, {0: 0.05}, {classes - 1: 0.7}])),
    )
    return nms.recipe(classes), layout, tensors


@settings(max_examples=150)
@given(heads())
def test_every_layout_equals_the_reference(head):
    recipe, layout, tensors = head
    for make in (traced, *KERNELS.values()):
        assert_parity(recipe, layout, tensors, make(recipe, layout)(tensors))


@pytest.mark.parametrize("name", KERNELS)
def test_no_anchors_give_no_detections(name):
    tensors = {"boxes": np.zeros((2, 0, 4), np.float32), "scores": np.zeros((2, 0, 3), np.float32)}
    found = KERNELS[name](Settings().recipe(3), Layout.plain(3))(tensors)
    assert found.count.tolist() == [[0], [0]]
    assert (found.indices == -1).all()


@pytest.mark.parametrize("method", ["cluster", "weighted", "softer"])
def test_cuda_takes_two_launches_and_gives_the_same_bits_in_any_thread_order(method):
    recipe = Settings(method, multi_label=True, max_det=50).recipe(3)
    run, tensors = (
        in_emulator(recipe, Layout.plain(3, recipe.predictions)),
        hard_scene(recipe, 1, 600),
    )
    launches = emulator().kernels.library.emulator_launches
    before, first = launches(), run(tensors)
    assert launches() - before == 2
    for _ in range(4):
        np.testing.assert_equal(vars(run(tensors)), vars(first))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("spread", [0.1, 3, 50, 1e4])
def test_dfl_gives_the_mean_of_a_softmax(name, spread):
    logits = np.random.default_rng(0).normal(0, spread, (1, 200, 4, 16)).astype(np.float32)
    logits[0, :3, 1, 5] = np.nan, np.inf, -np.inf
    tensors = {"boxes": logits.reshape(1, 200, 64), "scores": np.ones((1, 200, 1), np.float32)}
    layout = Layout((Level(Field("scores"), Field("boxes")),), 1, "distance", 16)
    found = KERNELS[name](Settings(iou=1, max_det=197).recipe(1), layout)(tensors)
    means = torch.from_numpy(logits[0, 3:]).double().softmax(2).numpy() @ np.arange(16)
    assert found.indices[0].tolist() == list(range(3, 200))
    np.testing.assert_allclose(found.boxes[0], means * [-1, -1, 1, 1], rtol=1e-6, atol=1e-20)
    assert not found.boxes[0][means == 0].any()
