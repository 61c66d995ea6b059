"""One reading of a detector's raw tensors."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal, TypeVar

from nmsfuse.spec import Field, Geometry, Layout, Overlap

Task = Literal["detect", "segment", "pose", "obb"]
Fit = Literal["center", "top-left", "stretch"]
Color = Literal["rgb", "bgr"]

Part = TypeVar("Part")


@dataclass(frozen=True)
class Preprocess:
    """The network's input is (pixel - mean) / std, for pixels from 0 to 255 in `color` order."""

    color: Color = "rgb"
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[float, float, float] = (255, 255, 255)
    fit: Fit = "center"
    pad: int = 114


@dataclass(frozen=True)
class Cells:
    """A run of anchors, one for each cell of a feature map, row by row."""

    stride: int
    offset: float = 0  # of the anchor within its cell
    size: tuple[float, float] | None = None  # the stride, if None


@dataclass(frozen=True)
class Keypoints:
    fields: tuple[Field, ...]  # one for each level
    count: int
    values: int  # x, y, and perhaps a visibility
    # With a scale, x = prior x + (v * scale + shift) * prior step, and visibility is a logit.
    scale: float | None = None
    shift: float = 0


@dataclass(frozen=True)
class Masks:
    fields: tuple[Field, ...]  # the coefficients, one field for each level
    count: int
    prototypes: Field


@dataclass(frozen=True)
class Head:
    name: str
    layout: Layout  # with no priors yet
    geometry: Geometry = "box"
    preprocess: Preprocess = Preprocess()

    # Priors come from one of these three.
    cells: tuple[Cells, ...] = ()
    anchors: Field | None = None  # [N,4] centres and sizes
    normalized: bool = False  # boxes, or anchors, are fractions of the input's size
    center_scale: float = 1  # of a delta against `anchors`

    softmax: bool = False  # the scores tensor holds logits of classes that exclude each other
    level_angles: tuple[Field, ...] = ()  # in place of `layout.angles`
    angle_logits: bool = False  # the angle is (sigmoid(v) - 1/4) * pi
    keypoints: Keypoints | None = None
    masks: Masks | None = None

    # The family's own settings.
    iou: float = 0.45
    method: str = "cluster"
    overlap: Overlap | None = None

    @property
    def task(self) -> Task:
        if self.geometry == "rotated":
            return "obb"
        return "segment" if self.masks else "pose" if self.keypoints else "detect"

    @property
    def tensors(self) -> tuple[str, ...]:
        """The name of every tensor that it reads, once."""
        names: dict[str, str] = {}
        renamed(self, lambda name: names.setdefault(name, name))
        return tuple(names)


def renamed(part: Part, new_name: Callable[[str], str]) -> Part:
    """A head, or a part of one, with other tensor names in its fields."""
    value: Any = part
    if isinstance(value, Field):
        value = replace(value, tensor=new_name(value.tensor))
    elif isinstance(value, tuple):
        value = tuple(renamed(item, new_name) for item in value)
    elif is_dataclass(value) and not isinstance(value, type):
        inner = {f.name: renamed(getattr(value, f.name), new_name) for f in fields(value)}
        value = replace(value, **inner)
    return value
