"""Keypoints and masks in NumPy: the reference for what the post-NMS subgraph computes."""

import numpy as np

from nmsfuse.arrays import Array, Arrays
from nmsfuse.spec import Field
from nmsfuse.spec.head import Keypoints, Masks


def rows_at(
    fields: tuple[Field, ...], count: int, tensors: Arrays, image: int, anchors: Array
) -> Array:
    levels = []
    for field in fields:
        values = np.moveaxis(tensors[field.tensor][image], 0 if field.channels_first else -1, -1)
        levels.append(values.reshape(-1, values.shape[-1])[:, field.start : field.start + count])
    return np.concatenate(levels)[anchors].astype(np.float32)


def keypoints_at(
    points: Keypoints, tensors: Arrays, priors: Array | None, image: int, anchors: Array
) -> Array:
    values = rows_at(points.fields, points.count * points.values, tensors, image, anchors)
    values = values.reshape(len(anchors), points.count, points.values)
    if points.scale is None or priors is None:
        return values
    prior = priors[anchors, None]
    positions = prior[..., :2] + (values[..., :2] * points.scale + points.shift) * prior[..., 2:4]
    return np.concatenate([positions, _sigmoid(values[..., 2:])], axis=2)


def coefficients_at(masks: Masks, tensors: Arrays, image: int, anchors: Array) -> Array:
    return rows_at(masks.fields, masks.count, tensors, image, anchors)


def mask_logits(coefficients: Array, prototypes: Array) -> Array:
    return np.tensordot(coefficients, prototypes.astype(np.float32), axes=1)


def cropped_masks(
    coefficients: Array, prototypes: Array, boxes: Array, size: tuple[int, int]
) -> Array:
    """`size` is the height and width of the network's input."""
    rows, columns = prototypes.shape[1:]
    scale = np.array([columns, rows] * 2, np.float32) / np.array(size[::-1] * 2, np.float32)
    x1, y1, x2, y2 = (boxes * scale).T[..., None, None]
    y, x = np.mgrid[:rows, :columns] + 0.5
    inside = (x1 < x) & (x < x2) & (y1 < y) & (y < y2)
    return _sigmoid(mask_logits(coefficients, prototypes)) * inside


def _sigmoid(logits: Array) -> Array:
    return (1 + np.tanh(logits / 2)) / 2
