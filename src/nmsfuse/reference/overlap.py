"""How much one box overlaps each of several others."""

import torch
from torch import Tensor

from nmsfuse.reference.rotated import polygon_intersection, probiou
from nmsfuse.spec import Recipe

_FOOTPRINT = [0, 1, 3, 4, 6]


def overlap(box: Tensor, others: Tensor, recipe: Recipe) -> Tensor:
    """The overlap, from 0 to 1, of `box` [width] with each of `others` [n,width]."""
    if recipe.overlap == "probiou":
        return probiou(box, others)
    shared, size, sizes = _intersection_and_sizes(box, others, recipe)
    whole = torch.minimum(size, sizes) if recipe.overlap == "ios" else size + sizes - shared
    value = ratio(shared, whole).float()
    if recipe.overlap == "diou":
        value = value - center_distance(box, others) ** recipe.beta
    return value.nan_to_num(0).clamp(0, 1)


def center_distance(box: Tensor, others: Tensor) -> Tensor:
    """The squared distance between centres, over the squared diagonal of the enclosing box."""
    apart = ((box[:2] + box[2:]) - (others[:, :2] + others[:, 2:])) * 0.5
    return ratio(apart.square().sum(dim=1), _enclosing_size(box, others).square().sum(dim=1))


def proximity(box: Tensor, others: Tensor) -> Tensor:
    """R-NMS's distance: how far the corners are apart, in units of the enclosing box."""
    apart = (box - others).abs()
    return ratio(apart[:, :2] + apart[:, 2:], _enclosing_size(box, others)).sum(dim=1)


def ratio(part: Tensor, whole: Tensor) -> Tensor:
    return torch.where(whole > 0, part / whole, 0)


def _enclosing_size(box: Tensor, others: Tensor) -> Tensor:
    return torch.maximum(box[2:], others[:, 2:]) - torch.minimum(box[:2], others[:, :2])


def _intersection_and_sizes(
    box: Tensor, others: Tensor, recipe: Recipe
) -> tuple[Tensor, Tensor, Tensor]:
    if recipe.geometry == "mask":
        return others @ box, box.sum(), others.sum(dim=1)
    if recipe.geometry == "box":
        one = float(recipe.plus_one)
        sides = torch.minimum(box[2:], others[:, 2:]) - torch.maximum(box[:2], others[:, :2]) + one
        return (
            sides.clamp(min=0).prod(dim=1),
            (box[2:] - box[:2] + one).prod(),
            (others[:, 2:] - others[:, :2] + one).prod(dim=1),
        )

    # Polygon clipping has no one float32 answer, so the reference gives the true one.
    box, others = box.double(), others.double()
    flat, flats = box, others
    if recipe.geometry == "box3d":
        flat, flats = box[_FOOTPRINT], others[:, _FOOTPRINT]
    shared, size, sizes = polygon_intersection(flat, flats), flat[2:4].prod(), flats[:, 2:4].prod(1)
    if recipe.overlap != "volume":
        return shared, size, sizes
    top = torch.minimum(box[2] + box[5] / 2, others[:, 2] + others[:, 5] / 2)
    bottom = torch.maximum(box[2] - box[5] / 2, others[:, 2] - others[:, 5] / 2)
    return shared * (top - bottom).clamp(min=0), size * box[5], sizes * others[:, 5]
