"""A model's inputs: which one is the image, and values for them all."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from nmsfuse.arrays import Array, Arrays
from nmsfuse.errors import InputError
from nmsfuse.exporters.pre_nms import Frame
from nmsfuse.images.files import Placement, fit
from nmsfuse.runtime.record import Record
from nmsfuse.spec import TensorType
from nmsfuse.spec.head import Preprocess

_DEFAULT_SIZE = (640, 640)
# For an open axis of a graph that is given a head and not an image: the anchors of 320 x 320.
_DEFAULT_LENGTH = 2100
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def find_frame(
    inputs: Mapping[str, TensorType], size: tuple[int, int] | None, hint: tuple[int, int] | None
) -> Frame:
    """`size` is the user's choice, and `hint` the model's own for sizes that it leaves open."""
    if size and not all(1 <= side <= 2**14 for side in size):
        raise InputError(f"each side of the size must be from 1 to 16,384, not {size}")
    for name, (_, shape) in inputs.items():
        if len(shape) != 4 or not ({shape[1], shape[3]} & {1, 3}):
            continue
        last = shape[1] not in (1, 3)
        sides, wanted = shape[1:3] if last else shape[2:], size or hint or _DEFAULT_SIZE
        height, width = (s if isinstance(s, int) else w for s, w in zip(sides, wanted, strict=True))
        if size and size != (height, width):
            raise InputError(
                f"the model's input is fixed at {sides[0]}x{sides[1]}: leave the size out"
            )
        return Frame(
            (height, width), name, last, isinstance(shape[0], str), sides != (height, width)
        )
    shapes = [tensor.shape for tensor in inputs.values() if tensor.shape]
    return Frame(
        size,
        dynamic_batch=any(isinstance(shape[0], str) for shape in shapes),
        dynamic_size=any(isinstance(axis, str) for shape in shapes for axis in shape[1:]),
    )


def input_shapes(
    inputs: Mapping[str, TensorType], frame: Frame, batch: int, size: tuple[int, int] | None
) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, (_, shape) in inputs.items():
        wanted = [batch, *[_DEFAULT_LENGTH] * len(shape)]
        if size and len(shape) == 4 and frame.input:
            wanted = [batch, *size, 3] if frame.channels_last else [batch, 3, *size]
        shapes[name] = tuple(
            s if isinstance(s, int) else w for s, w in zip(shape, wanted, strict=False)
        )
    return shapes


def feeds_for(
    image: Image.Image,
    inputs: Mapping[str, TensorType],
    frame: Frame,
    preprocess: Preprocess,
    batch: int = 1,
) -> tuple[Arrays, Placement | None]:
    """The image fills every place of the batch. Other inputs get values that change nothing."""
    shapes = input_shapes(inputs, frame, batch, frame.size)
    values = {name: _neutral(name, shape, frame) for name, shape in shapes.items()}
    placement = None
    if frame.input and frame.size:
        pixels, placement = fit(image, frame.size, preprocess)
        channels = shapes[frame.input][3 if frame.channels_last else 1]
        pixels = _normalised(pixels, preprocess, channels, inputs[frame.input].dtype)
        values[frame.input] = pixels if frame.channels_last else pixels.transpose(2, 0, 1)
    feeds = {
        name: np.array(np.broadcast_to(values[name], shape), inputs[name].dtype, order="C")
        for name, shape in shapes.items()
    }
    return feeds, placement


def fused_feeds(
    image: Image.Image, inputs: Mapping[str, TensorType], record: Record, batch: int = 1
) -> tuple[Arrays, Placement | None]:
    """As `feeds_for`, with any run-time thresholds at the values that were attached."""
    feeds, placement = feeds_for(image, inputs, record.frame, record.head.preprocess, batch)
    layout, recipe = record.layout, record.recipe
    for name, value in ((layout.score_threshold, recipe.score), (layout.iou_threshold, recipe.iou)):
        if name:
            feeds[name] = np.full_like(feeds[name], value)
    return feeds, placement


def _normalised(pixels: Array, how: Preprocess, channels: int, dtype: str) -> Array:
    if channels == 1:
        pixels = (pixels @ _LUMA).round()[..., None]
    elif how.color == "bgr":
        pixels = pixels[..., ::-1]
    if np.dtype(dtype).kind != "f":
        return pixels
    mean, std = (np.array(values[:channels], np.float32) for values in (how.mean, how.std))
    return (pixels.astype(np.float32) - mean) / std


def _neutral(name: str, shape: tuple[int, ...], frame: Frame) -> Array:
    """A size input gets the network's own size, which leaves boxes in its pixels."""
    if frame.size and shape[-1:] == (2,) and ("size" in name or "shape" in name):
        return np.array(frame.size if "shape" in name else frame.size[::-1])
    return np.ones(())
