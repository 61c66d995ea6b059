"""The settings that a user chooses, their validation, and the recipe that they stand for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, get_args

from nmsfuse.errors import InputError
from nmsfuse.spec import limits
from nmsfuse.spec.recipe import (
    INHERIT,
    METHODS,
    NEVER,
    OVERLAPS,
    Decay,
    Geometry,
    Overlap,
    Recipe,
)

ClassRef = int | str

_CHOICES = {
    "method": tuple(METHODS),
    "geometry": get_args(Geometry),
    "overlap": get_args(Overlap),
    "decay": get_args(Decay),
}
_FRACTIONS = ("score", "iou", "min_score", "vote_iou")
_POSITIVE = ("beta", "sigma", "vote_sigma")
_COUNTS = {"max_det": limits.MAX_DET, "top_k": limits.MAX_SCORES}
_SWITCHES = ("multi_label", "agnostic", "adaptive", "plus_one", "include_top")
_OWN_PARAMETERS = ("beta", "sigma", "min_score", "vote_iou", "vote_sigma", "proximity")
# These mean the same for every method.
SHARED = (
    "score", "iou", "max_det", "top_k", "multi_label", "agnostic", "plus_one", "classes",
    "class_scores", "class_groups",
)  # fmt: skip


@dataclass(frozen=True)
class Settings:
    """A method and its parameters. None means the detector family's or the method's own value.

    Where neither has one: method "cluster", score 0.25, iou 0.45, max_det 300, every switch off.
    Classes are given by id, or by name where the model has names.
    """

    method: str | None = None
    score: float | None = None
    iou: float | None = None
    max_det: int | None = None
    top_k: int | None = None
    multi_label: bool | None = None
    agnostic: bool | None = None

    geometry: Geometry | None = None
    overlap: Overlap | None = None
    plus_one: bool | None = None
    adaptive: bool | None = None
    decay: Decay | None = None
    beta: float | None = None
    sigma: float | None = None
    min_score: float | None = None
    vote_iou: float | None = None
    vote_sigma: float | None = None
    proximity: float | None = None
    include_top: bool | None = None

    classes: Sequence[ClassRef] | None = None
    class_scores: Mapping[ClassRef, float] | None = None
    class_groups: Sequence[Sequence[ClassRef]] | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            _check_range(name, value)
        for label, value in (self.class_scores or {}).items():
            _check_fraction(f"the score of class {label!r}", value)

    def over(self, defaults: "Settings") -> "Settings":
        """These settings, with `defaults` for what they leave unset."""
        return Settings(**(defaults.given() | self.given()))

    def recipe(self, classes: int, names: Sequence[str] = ()) -> Recipe:
        """Make the other choices for a head of `classes` classes, or say why that cannot be."""
        given = self.given()
        method = given.pop("method", "cluster")
        base = METHODS[method]
        geometry = given.get("geometry", "box")
        if base.overlap == "iou":
            given.setdefault("overlap", OVERLAPS[geometry][0])
        given.pop("classes", None)
        given.update(
            adaptive=self.adaptive or base.adaptive,
            class_scores=self._score_table(classes, names),
            class_groups=self._group_table(classes, names),
        )
        recipe = replace(base, **given)
        _check_combination(method, recipe)
        for name in (*_OWN_PARAMETERS, "include_top"):
            if name in given and name not in parameters_of(recipe):
                raise InputError(f"{name} has no effect on method {method!r} as set: leave it out")
        return recipe

    def given(self) -> dict[str, Any]:
        """The settings that are set."""
        values = {name: getattr(self, name) for name in Settings.__dataclass_fields__}
        return {name: _plain(value) for name, value in values.items() if value is not None}

    def _score_table(self, classes: int, names: Sequence[str]) -> tuple[float, ...]:
        if self.classes is None and not self.class_scores:
            return ()
        own = {_class_id(c, classes, names): s for c, s in (self.class_scores or {}).items()}
        listed = range(classes) if self.classes is None else self.classes
        wanted = {_class_id(label, classes, names) for label in listed}
        return tuple(float(own.get(c, INHERIT)) if c in wanted else NEVER for c in range(classes))

    def _group_table(self, classes: int, names: Sequence[str]) -> tuple[int, ...]:
        if not self.class_groups:
            return ()
        if self.agnostic:
            raise InputError("agnostic already makes all classes one group: drop class_groups")
        leaders: dict[int, int] = {}
        for group in self.class_groups:
            members = {_class_id(label, classes, names) for label in group}
            if shared := members & leaders.keys():
                raise InputError(f"class {min(shared)} is in two groups: merge them")
            leaders.update({member: min(members) for member in members})
        return tuple(leaders.get(c, c) for c in range(classes))


def settings_of(method: str, recipe: Recipe) -> Settings:
    """The settings that give this recipe, with every parameter that has a say in the result."""
    parts = vars(recipe)
    given = {name: parts[name] for name in ("score", "iou", "max_det")}
    if recipe.geometry != "box" or recipe.overlap != "iou":
        given["overlap"] = recipe.overlap
    if recipe.decay != "none" or METHODS[method].decay != "none":
        given["decay"] = recipe.decay
    given |= {name: parts[name] for name in parameters_of(recipe) if parts[name] != INHERIT}
    switches = ("top_k", "multi_label", "agnostic", "plus_one", "adaptive")
    given |= {name: parts[name] for name in switches if parts[name]}
    scores = dict(enumerate(recipe.class_scores))
    if NEVER in scores.values():
        given["classes"] = [label for label, score in scores.items() if score != NEVER]
    if own := {label: score for label, score in scores.items() if 0 <= score < NEVER}:
        given["class_scores"] = own
    groups: dict[int, list[int]] = {}
    for label, group in enumerate(recipe.class_groups):
        groups.setdefault(group, []).append(label)
    if groups:
        given["class_groups"] = [members for members in groups.values() if len(members) > 1]
    return Settings(method, **given)


def parameters_of(recipe: Recipe) -> tuple[str, ...]:
    """The method-specific parameters that change this recipe's result."""
    used = {
        "beta": recipe.overlap == "diou" or recipe.penalty == "distance",
        "sigma": recipe.decay == "gaussian",
        "min_score": recipe.decay != "none",
        "vote_iou": recipe.vote in ("weighted", "variance"),
        "vote_sigma": recipe.vote == "variance",
        "proximity": recipe.vote == "relocation",
        "include_top": recipe.vote == "relocation",
    }
    return tuple(name for name, is_used in used.items() if is_used)


def _plain(value: Any) -> Any:
    """NumPy scalars become Python's, so that a recipe can be stored as JSON."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _check_fraction(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise InputError(f"{name} must be between 0 and 1, not {value!r}")


def _check_range(name: str, value: Any) -> None:
    is_number = isinstance(value, Real)
    if name in _FRACTIONS:
        _check_fraction(name, value)
    elif name in _CHOICES and value not in _CHOICES[name]:
        raise InputError(f"unknown {name} {value!r}: choose from {', '.join(_CHOICES[name])}")
    elif name in _POSITIVE and not (is_number and 1e-6 <= value < math.inf):
        raise InputError(f"{name} must be a positive number, at least 1e-6, not {value!r}")
    elif name == "proximity" and not (is_number and 0 <= value <= 4):
        raise InputError(f"proximity must be between 0 and 4, not {value!r}")
    elif name in _COUNTS and not (isinstance(value, Integral) and 1 <= int(value) <= _COUNTS[name]):
        raise InputError(
            f"{name} must be a whole number from 1 to {_COUNTS[name]:,}, not {value!r}"
        )
    elif name in _SWITCHES and not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    elif name == "classes" and (isinstance(value, str) or len(value) == 0):
        raise InputError(f"classes must list at least one class, not {value!r}")


def _check_combination(method: str, recipe: Recipe) -> None:
    base = METHODS[method]
    if recipe.overlap not in OVERLAPS[recipe.geometry]:
        raise InputError(
            f"overlap {recipe.overlap!r} is not defined for geometry {recipe.geometry!r}: "
            f"use a method with overlap {', '.join(OVERLAPS[recipe.geometry])}"
        )
    if base.overlap != "iou" and recipe.overlap != base.overlap:
        raise InputError(f"method {method!r} means overlap {base.overlap!r}: leave overlap out")
    if recipe.geometry != "box":
        if recipe.vote != "none" or recipe.penalty == "distance":
            raise InputError(
                f"method {method!r} averages or measures the corners of axis-aligned boxes, which "
                f"geometry {recipe.geometry!r} does not have: choose another method"
            )
        if recipe.plus_one:
            raise InputError("plus_one is a convention of axis-aligned boxes only: leave it out")
    if recipe.decay != "none" and base.decay == "none":
        raise InputError(f"method {method!r} lowers no scores: for a decay, choose 'soft'")
    if recipe.decay == "none" and base.decay != "none" and base.suppressors != "selected":
        raise InputError(f"method {method!r} needs a decay: to remove boxes, choose 'cluster'")
    if recipe.adaptive and recipe.penalty == "matrix":
        raise InputError(f"method {method!r} decays with no threshold to adapt: leave adaptive out")


def _class_id(label: ClassRef, classes: int, names: Sequence[str]) -> int:
    if label in names:
        return names.index(label)
    if str(label).isdecimal() and int(label) < classes:
        return int(label)
    by_name = " or one of the model's class names" if names else ""
    raise InputError(f"unknown class {label!r}: give an id from 0 to {classes - 1}{by_name}")
