"""Generated images of crowded, overlapping shapes, with their boxes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

CLASSES = ("disc", "square", "triangle")

_SUPERSAMPLING = 2


class Scene(NamedTuple):
    image: Image.Image
    boxes: NDArray[np.float32]
    classes: NDArray[np.int64]


def draw_scene(
    rng: np.random.Generator, width: int, height: int, count: int = 0, zoom: int = 1
) -> Scene:
    """Shapes gather in a few crowds. Large ones are drawn first, so that all stay visible."""
    count = count or int(rng.integers(width * height // 4000, width * height // 1800))
    crowds = rng.uniform(0.15, 0.85, (count // 3 + 1, 2)) * (width, height)
    halves = np.sort(np.exp(rng.uniform(np.log(8), np.log(38), count)))[::-1, None]
    centers = crowds[rng.integers(len(crowds), size=count)] + rng.normal(0, 24, (count, 2))
    centers = centers.clip(halves, (width, height) - halves)
    boxes = np.concatenate([centers - halves, centers + halves], axis=1).astype(np.float32)
    classes = rng.integers(len(CLASSES), size=count)

    tints = Image.fromarray(rng.integers(90, 250, (3, 3, 3), dtype=np.uint8))
    image = tints.resize((width * _SUPERSAMPLING, height * _SUPERSAMPLING))
    pen = ImageDraw.Draw(image)
    for (x1, y1, x2, y2), label in zip((boxes * _SUPERSAMPLING).tolist(), classes, strict=True):
        fill = tuple(rng.integers(40, 256, 3).tolist())
        if CLASSES[label] == "disc":
            pen.ellipse((x1, y1, x2, y2), fill, outline="black", width=3)
        elif CLASSES[label] == "square":
            pen.rectangle((x1, y1, x2, y2), fill, outline="black", width=3)
        else:
            pen.polygon([(x1, y2), (x2, y2), ((x1 + x2) / 2, y1)], fill, outline="black", width=3)
    return Scene(image.reduce(_SUPERSAMPLING // zoom), boxes * zoom, classes)
