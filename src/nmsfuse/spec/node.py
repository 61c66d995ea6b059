"""A recipe and a layout as the attributes and inputs that the native core reads."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from nmsfuse.errors import InputError
from nmsfuse.spec.layout import Field, Layout
from nmsfuse.spec.recipe import Recipe

DOMAIN = "nmsfuse"
OP_TYPE = "FusedNMS"
VERSION = 1
# TensorRT warns about each attribute that a node leaves out, so a node says what it lacks.
ABSENT = -1

Attribute = str | int | float | list[int]


class Table(NamedTuple):
    """A constant input with one value for each class."""

    dtype: str
    values: tuple[float, ...]


class NodeDescription(NamedTuple):
    """The inputs are `layout.inputs`, then `tables` in order."""

    attributes: dict[str, Attribute]
    tables: dict[str, Table]

    @property
    def listed(self) -> dict[str, str | Sequence[float]]:
        """The attributes with every number in a list, as the core takes them from Python and C."""
        return {k: v if isinstance(v, str | list) else [v] for k, v in self.attributes.items()}


def describe_node(recipe: Recipe, layout: Layout) -> NodeDescription:
    if recipe.geometry == "mask":
        raise InputError("the kernels have no mask overlap: use the onnx target")
    parts = asdict(recipe)
    every_table = {
        "class_scores": Table("float32", parts.pop("class_scores")),
        "class_groups": Table("int32", parts.pop("class_groups")),
    }
    tables = {name: table for name, table in every_table.items() if table.values}
    inputs = layout.inputs

    def located(*fields: Field | None) -> list[int]:
        """Three numbers for each field: its input, whether channels come first, its start."""
        return [n for f in fields if f for n in (inputs.index(f.tensor), f.channels_first, f.start)]

    for name in ("classes", "coding", "bins", "y_first", "size_scale"):
        parts[name] = getattr(layout, name)
    for name in ("per_class_boxes", "logits", "root_score"):
        parts[name] = getattr(layout, name)
    for role in ("scores", "boxes", "objectness"):
        parts[role] = located(*(getattr(level, role) for level in layout.levels))
    for role in ("angles", "labels", "quality", "density", "variances"):
        parts[role] = located(getattr(layout, role))
    for role in ("priors", "score_threshold", "iou_threshold"):
        tensor = getattr(layout, role)
        parts[f"{role}_input"] = inputs.index(tensor) if tensor else ABSENT
    positions = {name: position for position, name in enumerate(tables, start=len(inputs))}
    parts |= {f"{name}_input": positions.get(name, ABSENT) for name in every_table}
    return NodeDescription({name: _typed(name, value) for name, value in parts.items()}, tables)


def _typed(name: str, value: Attribute) -> Attribute:
    """ONNX has no boolean attribute, and a threshold given as 0 or 1 is still a float."""
    if isinstance(value, list):
        return [int(number) for number in value] or [ABSENT]
    if isinstance(value, str):
        return value
    is_float = isinstance(getattr(Recipe, name, getattr(Layout, name, None)), float)
    return float(value) if is_float else int(value)
