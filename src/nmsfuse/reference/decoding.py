"""From a head's raw values to boxes."""

import torch
from torch import Tensor

from nmsfuse.spec import Geometry, Layout


def decode(
    raw: Tensor, priors: Tensor, angles: Tensor | None, layout: Layout, geometry: Geometry
) -> Tensor:
    """Boxes [n,width] from raw values [n,channels] and priors [n,6], by `Layout`'s formulas."""
    if geometry == "mask":
        return (raw > 0.5).float()
    if geometry == "box3d":
        return torch.cat([raw[:, :3], raw[:, 3:6].abs(), raw[:, 6:]], dim=1)

    values = raw[:, : 4 * layout.bins]
    if layout.bins > 1:
        weights = values.unflatten(1, (4, layout.bins)).softmax(dim=2)
        values = (weights * torch.arange(layout.bins)).sum(dim=2)
    if layout.y_first:
        values = values[:, [1, 0, 3, 2]]
    if geometry == "rotated":
        return _rotated(values, priors, raw[:, -1:] if angles is None else angles, layout)

    origin, step, _ = priors.split(2, dim=1)
    near, far = values.split(2, dim=1)
    if layout.coding == "corners":
        first, second = origin + near * step, origin + far * step
    elif layout.coding == "distance":
        first, second = origin - near * step, origin + far * step
    else:
        center, size = _center_and_size(values, priors, layout)
        first, second = center - size * 0.5, center + size * 0.5
    return torch.cat([torch.minimum(first, second), torch.maximum(first, second)], dim=1)


def _center_and_size(values: Tensor, priors: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    origin, step, unit = priors.split(2, dim=1)
    offset, size = values.split(2, dim=1)
    if layout.coding == "exponent":
        size = torch.exp(size * layout.size_scale)
    elif layout.coding == "sigmoid":
        offset, size = 2 * offset.sigmoid(), (2 * size.sigmoid()).square()
    return origin + offset * step, size * unit


def _rotated(values: Tensor, priors: Tensor, angles: Tensor, layout: Layout) -> Tensor:
    """Distances are measured along the box's own axes. "corners" reads as "center" here."""
    if layout.coding == "distance":
        origin, step, _ = priors.split(2, dim=1)
        near, far = values.split(2, dim=1)
        along, across = ((far - near) * 0.5).split(1, dim=1)
        cos, sin = angles.cos(), angles.sin()
        offset = torch.cat([along * cos - across * sin, along * sin + across * cos], dim=1)
        center, size = origin + offset * step, (near + far) * step
    else:
        center, size = _center_and_size(values, priors, layout)
    return torch.cat([center, size.abs(), angles], dim=1)
