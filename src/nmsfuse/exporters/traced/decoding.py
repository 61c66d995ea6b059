"""Decodes raw head outputs into boxes, by the formulas of `Layout`."""

import torch
from torch import Tensor

from nmsfuse.exporters.traced.numbers import SCALE, all_finite, sigmoid
from nmsfuse.spec import Geometry, Layout


def decode(
    raw: Tensor, priors: Tensor | None, layout: Layout, geometry: Geometry
) -> tuple[Tensor, Tensor]:
    """Return scaled boxes and whether each is finite. In `raw` [B,channels,n] an angle is last."""
    if geometry == "mask":
        boxes = (raw > 0.5).to(raw.dtype)
    elif geometry == "box3d":
        boxes = torch.cat([raw[:, :3], raw[:, 3:6].abs(), raw[:, 6:]], dim=1)
    elif geometry == "rotated":
        boxes = _rotated(_values(raw[:, :-1], layout), raw[:, -1:], priors, layout)
    else:
        boxes = torch.cat(_corners(_values(raw, layout), priors, layout), dim=1)
    finite = all_finite(torch.cat([raw, boxes], dim=1))
    boxes = torch.where(finite, boxes, 0) * SCALE
    if geometry == "box":
        first, second = boxes[:, :2], boxes[:, 2:]
        boxes = torch.cat([torch.minimum(first, second), torch.maximum(first, second)], dim=1)
    return boxes, finite


def _values(raw: Tensor, layout: Layout) -> Tensor:
    if layout.bins > 1:
        steps = torch.arange(layout.bins, device=raw.device, dtype=torch.float32)[:, None]
        raw = (raw.unflatten(1, (4, layout.bins)).softmax(dim=2) * steps).sum(dim=2)
    if layout.y_first:
        raw = torch.cat([raw[:, 1:2], raw[:, :1], raw[:, 3:], raw[:, 2:3]], dim=1)
    return raw


def _placed(offset: Tensor, priors: Tensor | None) -> Tensor:
    return offset if priors is None else priors[:, :2] + offset * priors[:, 2:4]


def _corners(values: Tensor, priors: Tensor | None, layout: Layout) -> tuple[Tensor, Tensor]:
    if layout.coding in ("corners", "distance"):
        near = -values[:, :2] if layout.coding == "distance" else values[:, :2]
        return _placed(near, priors), _placed(values[:, 2:], priors)
    center, size = _center_and_size(values, priors, layout)
    half = size * 0.5
    return center - half, center + half


def _center_and_size(
    values: Tensor, priors: Tensor | None, layout: Layout
) -> tuple[Tensor, Tensor]:
    if layout.coding == "sigmoid":
        values = 2 * sigmoid(values)
    offset, size = values[:, :2], values[:, 2:]
    if layout.coding == "exponent":
        size = torch.exp(size * layout.size_scale)
    elif layout.coding == "sigmoid":
        size = size * size
    return _placed(offset, priors), size if priors is None else size * priors[:, 4:]


def _rotated(values: Tensor, angles: Tensor, priors: Tensor | None, layout: Layout) -> Tensor:
    if layout.coding == "distance":
        near, far = values[:, :2], values[:, 2:]
        half = (far - near) * 0.5
        along, across, cos, sin = half[:, :1], half[:, 1:], angles.cos(), angles.sin()
        offset = torch.cat([along * cos - across * sin, along * sin + across * cos], dim=1)
        center = _placed(offset, priors)
        size = near + far if priors is None else (near + far) * priors[:, 2:4]
    else:
        center, size = _center_and_size(values, priors, layout)
    return torch.cat([center, size.abs(), angles], dim=1)
