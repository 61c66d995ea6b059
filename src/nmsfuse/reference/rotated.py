"""Overlaps of rotated boxes: (centre x, centre y, width, height, radians)."""

import torch
from torch import Tensor

_EPSILON = 1e-7
_CORNER_SIGNS = [(-1, -1), (1, -1), (1, 1), (-1, 1)]


def polygon_intersection(box: Tensor, others: Tensor) -> Tensor:
    """The area that `box` [5] shares with each of `others` [n,5].

    In its own coordinates, `box` is an axis-aligned rectangle. Clamping another outline into that
    rectangle flattens its outer parts onto the border, where they enclose nothing. The clamped
    outline bends only at corners and where an edge crosses the line of a side.
    """
    half = box[2:4] / 2
    spokes = _turn(others[:, None, 2:4] / 2 * torch.tensor(_CORNER_SIGNS), others[:, 4:] - box[4])
    corners = _turn(others[:, None, :2] - box[:2], -box[4]) + spokes
    edges = corners.roll(-1, dims=1) - corners
    crossings = torch.cat([(half - corners) / edges, (-half - corners) / edges], dim=2)
    steps = torch.nn.functional.pad(crossings.nan_to_num(0).clamp(0, 1), (1, 0)).sort().values
    outline = corners[:, :, None] + steps[..., None] * edges[:, :, None]
    x, y = outline.flatten(1, 2).clamp(-half, half).unbind(dim=2)
    area = (x * y.roll(-1, dims=1) - y * x.roll(-1, dims=1)).sum(dim=1) / 2
    # A flattened outline leaves rounding noise, which must not count as touching.
    return torch.where(area > 1e-12 * half.prod(), area, 0)


def probiou(box: Tensor, others: Tensor) -> Tensor:
    """One minus the Hellinger distance between the Gaussians that the boxes stand for."""
    box, others = box.double()[None], others.double()
    *own, own_root = _covariance(box)
    *theirs, their_root = _covariance(others)
    xx, yy, xy = (mine + other for mine, other in zip(own, theirs, strict=True))
    determinant = xx * yy - xy * xy
    dx, dy = (box[:, :2] - others[:, :2]).unbind(dim=1)
    apart = (xx * dy * dy + yy * dx * dx - 2 * xy * dx * dy) / (4 * determinant)
    unlike = 0.5 * torch.log(determinant / (4 * own_root * their_root))
    distance = (apart + unlike).clamp(_EPSILON, 100)
    value = 1 - torch.sqrt(1 - torch.exp(-distance) + _EPSILON)
    has_area = own_root * their_root > 0
    return torch.where(has_area, value, 0).nan_to_num(0).clamp(0, 1).float()


def _covariance(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Its xx, yy and xy entries, and the square root of its determinant."""
    along, across = (boxes[:, 2:4].square() / 12).unbind(dim=1)
    cos, sin = boxes[:, 4].cos(), boxes[:, 4].sin()
    return (
        along * cos * cos + across * sin * sin,
        along * sin * sin + across * cos * cos,
        (along - across) * cos * sin,
        boxes[:, 2] * boxes[:, 3] / 12,
    )


def _turn(points: Tensor, angle: Tensor) -> Tensor:
    x, y = points.unbind(dim=-1)
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
