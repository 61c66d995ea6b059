"""Finds and reads image files."""

import contextlib
import functools
import logging
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from nmsfuse.errors import InputError
from nmsfuse.files import PathLike, note_inputs

_SUFFIXES = {
    ".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pgm", ".png",
    ".pnm", ".ppm", ".tif", ".tiff", ".webp",
}  # fmt: skip
_VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv"}
# Marks the name of a file that `detect` drew.
DRAWN = ".detections"
_DRAWN_NAME = re.compile(rf".*{re.escape(DRAWN)}(-\d+)?\.(jpg|png)")

# Python's warning filters are shared by all threads.
_QUIET_LOCK = threading.Lock()


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEO_SUFFIXES


def find_images(sources: PathLike | Iterable[PathLike], *, quiet: bool = False) -> list[Path]:
    """Files as they are, and for a folder the images in and under it. Unless `quiet`, it logs a
    warning that names the folder's other files."""
    found = []
    for path in map(
        Path,
        sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources],
    ):
        if not path.exists():
            raise InputError(f"cannot read {path}: no such file or folder")
        inside = sorted(_files_under(path, set())) if path.is_dir() else [path]
        images = list(filter(_is_image, inside)) if path.is_dir() else inside
        if not images:
            raise InputError(f"{path} holds no images ({', '.join(sorted(_SUFFIXES))})")
        if not quiet and (skipped := sorted(set(inside) - set(images))):
            _report(path, skipped)
        found += images
    note_inputs(found)
    return list(dict.fromkeys(found))


def _files_under(folder: Path, above: set[Path]) -> Iterator[Path]:
    """Links to folders are followed, unless they lead back up."""
    try:
        entries, above = list(folder.iterdir()), above | {folder.resolve()}
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error
    for entry in entries:
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in above:
            yield from _files_under(entry, above)


def _is_image(path: Path) -> bool:
    is_ours_or_hidden = _DRAWN_NAME.fullmatch(path.name) or path.name.startswith(".")
    return path.suffix.lower() in _SUFFIXES and not is_ours_or_hidden and path.is_file()


def _report(folder: Path, skipped: list[Path]) -> None:
    """One name stands for each suffix."""
    kinds: dict[str, list[Path]] = {}
    for path in skipped:
        kinds.setdefault(path.suffix.lower(), []).append(path)
    names = (
        repr(paths[0].name) + f" and {len(paths) - 1:,} like it" * (len(paths) > 1)
        for paths in kinds.values()
    )
    logging.getLogger("nmsfuse").warning(
        "skipped files in %r that are not images, are hidden or were drawn by detect: %s",
        str(folder),
        ", ".join(names),
    )


def read_image(path: Path) -> Image.Image:
    """RGB, and upright by its EXIF orientation."""
    with _opened(path) as stored:
        return in_color(ImageOps.exif_transpose(stored), str(path))


def in_color(image: Image.Image, name: str) -> Image.Image:
    """Converting wider values would clip them to white, not scale them."""
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        kind = "integers" if image.mode == "I" else "floats"
        raise InputError(f"{name} holds {kind} of no known range: save it with 8 bits a channel")
    return image if image.mode == "RGB" else image.convert("RGB")


def image_size(path: Path) -> tuple[int, int]:
    """The width and height that `read_image` would give."""
    with _opened(path) as stored:
        is_turned = stored.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (stored.height, stored.width) if is_turned else stored.size


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    note_inputs([path])
    try:
        with _QUIET_LOCK, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            stored = Image.open(path)
        with stored:
            yield stored
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path} has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels, which is Pillow's "
            "limit: cut it up, or give it to a Detector as an array"
        ) from error
    except (OSError, ValueError, SyntaxError) as error:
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
