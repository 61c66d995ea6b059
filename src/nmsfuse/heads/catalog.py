"""Finds a description by its family's name or in a head file."""

import functools
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import pydantic

from nmsfuse import files
from nmsfuse.errors import InputError
from nmsfuse.heads.description import Description
from nmsfuse.spec.head import Head

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_ALIASES = {
    **dict.fromkeys(["yolov5u", "yolov9", "yolo11", "yolo12", "yolo26"], "yolov8"),
    "yolov10": "rows",
    "yolo-nas": "boxes-scores",
}


@functools.cache
def families() -> dict[str, Description]:
    text = resources.files("nmsfuse.heads").joinpath("families.toml").read_text(encoding="utf-8")
    known: dict[str, Description] = {}
    for name, table in tomllib.loads(text).items():
        known[name] = _described(table, known, name)
    return known


def find(head: files.PathLike) -> tuple[str, Description]:
    """A family by its name, or a head file by its path."""
    name = _ALIASES.get(str(head), str(head))
    if name in families():
        return name, families()[name]
    path = Path(head)
    if path.suffix.lower() != ".toml" and not path.is_file():
        raise InputError(
            f"unknown head {name!r}: give a .toml file, or one of {', '.join(families())}"
        )
    try:
        table = tomllib.loads(files.read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    if str(table.get("anchors")).endswith(".npy"):
        table["anchors"] = str(path.parent / table["anchors"])
    return path.name, _described(table, families(), str(path))


def changed(base: Description, changes: Mapping[str, Any], origin: str) -> Description:
    """`base` with other values. Keys of `preprocess` that are left out stay as they are."""
    values = base.model_dump()
    preprocess = changes.get("preprocess", {})
    if isinstance(preprocess, dict):
        preprocess = values["preprocess"] | preprocess
    try:
        return Description.model_validate({**values, **changes, "preprocess": preprocess})
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"][:2])
        problem = "unknown key" if first["type"] == "extra_forbidden" else first["msg"]
        raise InputError(f"{origin}: {key}: {problem}; docs/heads.md lists the keys") from error


def with_preprocess(head: Head, changes: Mapping[str, Any]) -> Head:
    described = changed(
        Description(), {"preprocess": vars(head.preprocess) | dict(changes)}, "head"
    )
    return replace(head, preprocess=described.preprocess.resolved())


def _described(table: dict[str, Any], known: Mapping[str, Description], origin: str) -> Description:
    family = table.pop("family", None)
    base = Description() if family is None else known.get(_ALIASES.get(str(family), str(family)))
    if base is None:
        raise InputError(f"{origin}: unknown family {family!r}: choose from {', '.join(known)}")
    return changed(base, table, origin)
