"""Finds and reads image files."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from nmsfuse.errors import InputError
from nmsfuse.files import PathLike, note_inputs

_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# Marks the name of an image that `detect` drew.
DRAWN = ".detections"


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
    note_inputs(found)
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
    note_inputs([path])
    try:
        with Image.open(path) as stored:
            yield stored
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {path} as an image: {error}") from error


@functools.cache
def generated_image() -> Image.Image:
    """Blotches of several sizes, for a run whose content does not matter."""
    rng = np.random.default_rng(0)
    coarse, fine = (
        Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8)).resize((512, 512), how)
        for cells, how in ((6, Image.Resampling.NEAREST), (48, Image.Resampling.BICUBIC))
    )
    return Image.blend(coarse, fine, 0.3)
