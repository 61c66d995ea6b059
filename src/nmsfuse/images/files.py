"""Images: finding and reading them, fitting them to a network's input, and the way back."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from nmsfuse.arrays import Array
from nmsfuse.errors import InputError
from nmsfuse.files import PathLike
from nmsfuse.spec.head import Preprocess

_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# Marks the name of an image that `detect` drew.
DRAWN = ".detections"


class Placement(NamedTuple):
    """Where an image lies in the network's input. Each is an x, y pair."""

    scale: Array
    offset: Array
    extent: Array  # the image's own size

    def to_image(self, points: Array) -> Array:
        return (points - self.offset) / self.scale


def find_images(sources: PathLike | Iterable[PathLike]) -> list[Path]:
    """Files as they are, and for a folder the images in and under it."""
    found = []
    for path in map(
        Path,
        sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources],
    ):
        if not path.exists():
            raise InputError(f"cannot read {path}: no such file or folder")
        inside = sorted(filter(_is_image, path.rglob("*"))) if path.is_dir() else [path]
        if not inside:
            raise InputError(f"{path} holds no images ({', '.join(sorted(_SUFFIXES))})")
        found += inside
    return list(dict.fromkeys(found))


def _is_image(path: Path) -> bool:
    is_ours_or_hidden = DRAWN in path.stem or path.name.startswith(".")
    return path.suffix.lower() in _SUFFIXES and not is_ours_or_hidden and path.is_file()


def read_image(path: Path) -> Image.Image:
    """RGB, and upright by its EXIF orientation."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):
            # Converting would clip these to white, not scale them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB")


def image_size(path: Path) -> tuple[int, int]:
    """The width and height that `read_image` would give."""
    with _opened(path) as stored:
        is_turned = stored.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (stored.height, stored.width) if is_turned else stored.size


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as stored:
            yield stored
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {path} as an image: {error}") from error


def generated_image() -> Image.Image:
    """Blotches of several sizes, for a run whose content does not matter."""
    rng = np.random.default_rng(0)
    coarse, fine = (
        Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8)).resize((512, 512), how)
        for cells, how in ((6, Image.Resampling.NEAREST), (48, Image.Resampling.BICUBIC))
    )
    return Image.blend(coarse, fine, 0.3)


def fit(image: Image.Image, size: tuple[int, int], how: Preprocess) -> tuple[Array, Placement]:
    """uint8 [height,width,3], in RGB."""
    extent, room = np.array(image.size), np.array(size[::-1])
    inner = room
    if how.fit != "stretch":
        inner = np.maximum(np.round(extent * (room / extent).min()), 1).astype(int)
    left, top = offset = (room - inner) // 2 * (how.fit == "center")
    # Detectors are trained on OpenCV's bilinear resizing, which unlike `resize` does not blur.
    steps = (extent[0] / inner[0], 0, 0, 0, extent[1] / inner[1], 0)
    resized = image.transform(
        tuple(inner), Image.Transform.AFFINE, steps, Image.Resampling.BILINEAR
    )
    canvas = np.full((*size, 3), how.pad, np.uint8)
    canvas[top : top + inner[1], left : left + inner[0]] = np.asarray(resized)
    return canvas, Placement(inner / extent, offset, extent)
