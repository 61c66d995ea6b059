"""Inputs that are hard to get right: ties, pairs at the threshold, chains, duplicates, junk."""

import numpy as np

from nmsfuse.parity import tolerances
from nmsfuse.parity.against_reference import compare
from nmsfuse.parity.comparator import padding_fault
from nmsfuse.parity.report import Outcome
from nmsfuse.reference.pre_nms import NmsInputs
from nmsfuse.reference.reader import as_tensors
from nmsfuse.spec.head import Head
from nmsfuse.spec.outputs import Output, read_rows

# Around a warp, a tile and a sorted chunk, and enough chunks for CUDA to clear out clusters.
SIZES = (1, 2, 31, 32, 33, 63, 64, 65, 128, 129, 511, 513, 1100)
MASK_SIDE = 12


def square(x, y=0, side=10):
    return [x, y, x + side, y + side]


CHAIN = [square(0), square(3), square(6)], [0.9, 0.8, 0.7]


def one_image(boxes, scores, dtype=np.float32, **extras):
    """Scores may be one for each box, or a row for each."""
    tensors = {"boxes": boxes, "scores": np.reshape(scores, (len(boxes), -1)), **extras}
    return {name: np.array(values, dtype)[None] for name, values in tensors.items()}


def hard_scene(recipe, seed, anchors, classes=3, per_class_boxes=False, dtype=np.float32):
    """Three images, of which the second is empty."""
    rng = np.random.default_rng(seed)
    shape = (3, anchors, classes if per_class_boxes else 1)
    # On a small grid, equal boxes and overlaps of exactly one half are common.
    room = rng.choice([4, 12, 60])
    corner, size = (
        rng.integers(0, room, (*shape, 2)) * 2.0,
        rng.choice([4, 6, 8, 12.0], (*shape, 2)),
    )
    if seed % 2 or recipe.geometry != "box":
        corner, size = (
            corner + rng.normal(0, 0.7, corner.shape),
            size * rng.uniform(0.8, 1.2, size.shape),
        )
    scores = rng.uniform(0, 1, (3, anchors, classes)) ** rng.choice([0.3, 3])
    scores = np.where(rng.random(scores.shape) < 0.5, np.round(scores * 8) / 8, scores)
    links = min(anchors // 2, 70)
    corner[2, :links], size[2, :links] = (
        np.c_[np.arange(links) * 3, np.full(links, -40)][:, None],
        10,
    )
    scores[2, :links] = np.c_[np.linspace(1, 0.9, links), np.zeros((links, classes - 1))]
    scores[1] = 0

    size[rng.random(shape) < 0.02] = 0
    size[rng.random(shape) < 0.05] *= -1
    boxes = _as_geometry(recipe.geometry, corner, size, rng)
    tensors = {"boxes": boxes if per_class_boxes else boxes[:, :, 0], "scores": scores}
    for name in recipe.predictions:
        values = rng.uniform(0.1, 0.9, (3, anchors, 4) if name == "variances" else (3, anchors))
        tensors[name] = np.round(values * 16) / 16
    for values in tensors.values():
        junk = rng.random(values.shape) < 0.02 / values[0, 0].size
        values[junk] = rng.choice([np.nan, np.inf, -np.inf], junk.sum())
    return {name: values.astype(dtype) for name, values in tensors.items()}


def _as_geometry(geometry, corner, size, rng):
    if geometry == "box":
        return np.concatenate([corner, corner + size], -1)
    if geometry == "mask":
        low, high = corner[..., None] % 8, corner[..., None] % 8 + size[..., None]
        inside = (low <= np.arange(MASK_SIDE)) & (np.arange(MASK_SIDE) < high)
        return 0.9 * (inside[..., 0, None, :] & inside[..., 1, :, None])
    third, angle = (
        rng.uniform(1, 3, (2, *corner.shape[:-1], 1)),
        rng.choice([0, 0.1, 0.8, -2], corner.shape[:-1]),
    )
    if geometry == "rotated":
        return np.concatenate([corner, size, angle[..., None]], -1)
    return np.concatenate([corner, third[0], size, third[1] * 2, angle[..., None]], -1)


def compared(recipe, layout, tensors, found, image):
    """One image of a kernel's or a traced graph's results, by the exact replay's rules."""
    head, values = Head("", layout, recipe.geometry), vars(found)
    outputs = [Output(name, name) for name in values]
    assert found.scores.shape[1] == recipe.max_det
    if fault := padding_fault(outputs, values, image):
        return Outcome(fault)
    inputs = NmsInputs(layout, as_tensors({name: tensors[name] for name in layout.inputs}))
    rows, exact = read_rows(head, outputs, values, image), tolerances.for_replay(recipe, head, {})
    return compare(rows, recipe, inputs, image, exact)


def assert_parity(recipe, layout, tensors, found):
    """Where the arithmetic is fixed by the contract, not even a near-tie is allowed."""
    is_exact = recipe.geometry in ("box", "mask") and recipe.overlap != "diou" and not layout.priors
    is_exact = (
        is_exact and recipe.decay == "none" and recipe.vote != "relocation" and not layout.logits
    )
    for image in range(len(found.count)):
        outcome = compared(recipe, layout, tensors, found, image)
        assert outcome.fault is None, f"image {image}: {outcome.fault}"
        assert not (is_exact and outcome.near_ties), f"image {image} has near-ties"


# Each gives the centres and the sides of n boxes.
AWKWARD_LAYOUTS = {
    "one box many times": lambda rng, n: (np.full((n, 2), 50.0), 30),
    "mostly one box": lambda rng, n: (rng.normal(0, 9, (n, 2)) * (rng.random((n, 1)) < 0.02), 9),
    "ever farther outliers": lambda rng, n: (
        rng.uniform(0, 99, (n, 2)) * 1.2 ** np.maximum(np.arange(n) - n + 60, 0)[:, None],
        rng.uniform(5, 9, (n, 2)),
    ),
    "far islands": lambda rng, n: (
        rng.normal(0, 9, (n, 2)) + rng.integers(3, size=(n, 2)) * 1e5,
        9,
    ),
    "concentric": lambda rng, n: (np.zeros((n, 2)), np.exp(rng.uniform(-9, 9, (n, 2)))),
    "crossing lines": lambda rng, n: (
        rng.uniform(0, 500, (n, 2)),
        np.where(rng.random((n, 1)) < 0.5, [300, 2], [2, 300]),
    ),
    "a few huge": lambda rng, n: (
        rng.uniform(0, 500, (n, 2)),
        np.where(rng.random((n, 1)) < 0.02, 400, 9) * rng.uniform(1, 2, (n, 2)),
    ),
    "one column": lambda rng, n: (rng.uniform(0, 9000, (n, 2)) * [0, 1], 9),
}
