"""Labelled images, from COCO JSON or YOLO text files, in the model's own class numbers."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nmsfuse import files
from nmsfuse.errors import InputError
from nmsfuse.images.files import find_images, image_size
from nmsfuse.spec.record import Record

# One object, with COCO's keys. Its "category_id" is the model's class.
Label = dict[str, Any]


@dataclass(frozen=True)
class Sample:
    path: Path
    size: tuple[int, int]  # width and height
    labels: list[Label] = field(default_factory=list)


def read_labels(
    images: files.PathLike, annotations: files.PathLike, record: Record
) -> list[Sample]:
    """`annotations` is a COCO JSON file, or a folder of YOLO text files."""
    if record.head.geometry != "box":
        raise InputError("COCO AP is defined for axis-aligned boxes, and this head's are rotated")
    folder, source = Path(images), Path(annotations)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder of images")
    samples = (_from_yolo if source.is_dir() else _from_coco)(folder, source, record)
    if not any(sample.labels for sample in samples):
        raise InputError(
            f"{source} labels nothing that the model detects in the images of {folder}"
        )
    return samples


def most_of_a_class(samples: Sequence[Sample]) -> int:
    counts = (Counter(label["category_id"] for label in sample.labels) for sample in samples)
    return max(max(count.values(), default=0) for count in counts)


def _from_coco(folder: Path, source: Path, record: Record) -> list[Sample]:
    try:
        data = json.loads(files.read_text(source))
        categories = {entry["id"]: str(entry["name"]) for entry in data["categories"]}
        used = {label["category_id"] for label in data["annotations"]}
        classes = _match_classes(categories, used, record, source)
        samples = {entry["id"]: _sample(folder, entry, source) for entry in data["images"]}
        if len(samples) < len(data["images"]):
            raise InputError(f"{source} gives two images one id: number them apart")
        for label in data["annotations"]:
            if label["image_id"] not in samples or label["category_id"] not in categories:
                raise InputError(
                    f"{source}: annotation {label.get('id')} has an unlisted image or category"
                )
            if label["category_id"] in classes:
                own = {"category_id": classes[label["category_id"]]}
                samples[label["image_id"]].labels.append(label | own | _coco_numbers(label))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{source} is not COCO JSON ({cause}): give that, or a folder of YOLO labels"
        ) from error
    return sorted(samples.values(), key=lambda sample: sample.path)


def _coco_numbers(label: Label) -> Label:
    x, y, width, height = map(float, label["bbox"])
    area = float(label.get("area") or width * height)
    if not np.isfinite([x, y, width, height, area]).all():
        raise ValueError(f"annotation {label.get('id')} has a box or area that is not finite")
    return {"bbox": [x, y, width, height], "area": area, "iscrowd": int(label.get("iscrowd") or 0)}


def _sample(folder: Path, entry: dict[str, Any], source: Path) -> Sample:
    relative = Path(entry["file_name"].replace("\\", "/"))
    path = next((p for p in (folder / relative, folder / relative.name) if p.is_file()), None)
    if path is None:
        raise InputError(f"{source} lists {relative}, which is not in {folder}: check --images")
    size = image_size(path)
    listed = (int(entry.get("width") or size[0]), int(entry.get("height") or size[1]))
    if listed != size:
        raise InputError(
            f"{path} is {size[0]}x{size[1]} after its EXIF rotation, and was labelled at "
            f"{listed[0]}x{listed[1]}: use the images that were labelled"
        )
    return Sample(path, size)


def _match_classes(
    categories: dict[Any, str], used: set[Any], record: Record, source: Path
) -> dict[Any, int]:
    """By name where the model has names, else by the order of the ids."""
    remedy = "give the model's class names, as the labels spell them, with --names"
    if not record.class_names:
        if len(categories) != record.head.layout.classes:
            counts = (
                f"{source} has {len(categories)} classes and the model {record.head.layout.classes}"
            )
            raise InputError(f"{counts}: {remedy}")
        return {category: label for label, category in enumerate(sorted(categories, key=int))}
    ours = {_spelling(name): label for label, name in enumerate(record.class_names)}
    matched = {
        c: ours[_spelling(name)] for c, name in categories.items() if _spelling(name) in ours
    }
    unknown = [name for c, name in categories.items() if c in used and c not in matched]
    # Labels for more classes than the model has are fine, if all of the model's are among them.
    if unknown and len(set(matched.values())) < len(ours):
        raise InputError(f"{source} has the class {unknown[0]!r}, and the model does not: {remedy}")
    return matched


def _spelling(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def _from_yolo(folder: Path, source: Path, record: Record) -> list[Sample]:
    texts = {
        path.relative_to(source).with_suffix(""): path
        for path in source.rglob("*")
        if path.suffix.lower() == ".txt" and not path.name.startswith(".")
    }
    listing = texts.pop(Path("classes"), None)
    names = dict(enumerate(files.read_lines(listing))) if listing else None
    samples, read = [], set()
    for path in find_images(folder):
        sample = Sample(path, image_size(path))
        stem = path.relative_to(folder).with_suffix("")
        if stem in texts:
            read.add(stem)
            count = len(names) if names else record.head.layout.classes
            sample.labels.extend(_yolo_labels(texts[stem], sample.size, count, record))
        samples.append(sample)
    if orphans := set(texts) - read:
        raise InputError(f"{texts[min(orphans)]} has no image in {folder}: check --images")
    if names and listing:
        used = {label["category_id"] for sample in samples for label in sample.labels}
        classes = _match_classes(names, used, record, listing)
        for sample in samples:
            known = [label for label in sample.labels if label["category_id"] in classes]
            sample.labels[:] = [
                label | {"category_id": classes[label["category_id"]]} for label in known
            ]
    return samples


def _yolo_labels(path: Path, size: tuple[int, int], classes: int, record: Record) -> list[Label]:
    labels = []
    for number, line in enumerate(files.read_text(path).splitlines(), start=1):
        try:
            if line.strip():
                labels.append(_yolo_label(np.array(line.split(), float), size, classes, record))
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}") from error
    return labels


def _yolo_label(row: Any, size: tuple[int, int], classes: int, record: Record) -> Label:
    """A class, then a centre and a size, perhaps with keypoints; or a class and a polygon."""
    points, values = record.head.keypoints, row[1:]
    if not (row[0].is_integer() and 0 <= row[0] < classes):
        raise ValueError(
            f"class {row[0]:g} is not one of the {classes} classes, which count from 0"
        )
    label: Label = {"category_id": int(row[0]), "iscrowd": 0}
    if points and len(values) in (4 + 2 * points.count, 4 + 3 * points.count):
        marks, values = values[4:].reshape(points.count, -1), values[:4]
        seen = marks[:, 2] if marks.shape[1] == 3 else 2 * marks.any(axis=1)
        label["keypoints"] = np.column_stack([marks[:, :2] * size, seen]).ravel().tolist()
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"expected a class and 4 numbers, or a polygon, not {len(row)} values")
    if not (np.abs(values - 0.5) <= 1).all():
        raise ValueError("coordinates must be fractions of the image's size, not pixels")
    pairs = values.reshape(-1, 2) * size
    if len(pairs) == 2:
        corner, extent = pairs[0] - pairs[1] / 2, pairs[1]
    else:
        corner, extent = pairs.min(axis=0), np.ptp(pairs, axis=0)
        label["segmentation"] = [pairs.ravel().tolist()]
    return label | {"bbox": [*corner.tolist(), *extent.tolist()], "area": float(extent.prod())}
