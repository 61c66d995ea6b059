"""What a head and a recipe are, as data for people and programs to read."""

from dataclasses import asdict
from typing import Any

import onnx

from nmsfuse.exporters.pre_nms import Frame
from nmsfuse.graph.tensors import describe, inputs_of, outputs_of
from nmsfuse.heads.resolve import UNKNOWN_CLASSES
from nmsfuse.runtime.record import Fused
from nmsfuse.spec import Recipe
from nmsfuse.spec.head import Head
from nmsfuse.spec.recipe import NEVER
from nmsfuse.spec.settings import parameters_of


def head_summary(head: Head, frame: Frame) -> dict[str, Any]:
    is_unknown = head.layout.labels and head.layout.classes == UNKNOWN_CLASSES
    facts: dict[str, Any] = {
        "head": head.name,
        "task": head.task,
        "classes": None if is_unknown else head.layout.classes,
    }
    if frame.input and frame.size:
        facts["preprocess"] = {"size": list(frame.size), **asdict(head.preprocess)}
    return facts


def settings_summary(method: str, recipe: Recipe) -> dict[str, Any]:
    """Every setting that has a say in the result."""
    parts = asdict(recipe)
    facts = {"method": method, **{name: parts[name] for name in ("score", "iou", "max_det")}}
    if recipe.geometry != "box" or recipe.overlap != "iou":
        facts["overlap"] = recipe.overlap
    if recipe.decay != "none":
        facts["decay"] = recipe.decay
    inherited = {"min_score": recipe.score, "vote_iou": recipe.iou}
    facts |= {
        name: inherited[name] if parts[name] < 0 else parts[name] for name in parameters_of(recipe)
    }
    switches = ("top_k", "multi_label", "agnostic", "plus_one", "adaptive")
    facts |= {name: parts[name] for name in switches if parts[name]}
    scores = dict(enumerate(recipe.class_scores))
    if NEVER in scores.values():
        facts["classes"] = [label for label, score in scores.items() if score != NEVER]
    if own := {label: score for label, score in scores.items() if 0 <= score < NEVER}:
        facts["class_scores"] = own
    groups: dict[int, list[int]] = {}
    for label, group in enumerate(recipe.class_groups):
        groups.setdefault(group, []).append(label)
    if groups:
        facts["class_groups"] = [members for members in groups.values() if len(members) > 1]
    return facts


def signature_summary(proto: onnx.ModelProto) -> dict[str, Any]:
    sides = {"inputs": inputs_of(proto), "outputs": outputs_of(proto)}
    return {side: {n: describe(t) for n, t in tensors.items()} for side, tensors in sides.items()}


def fused_summary(fused: Fused) -> dict[str, Any]:
    record = fused.record
    return {
        **head_summary(record.head, record.frame),
        "settings": settings_summary(record.method, record.recipe),
        "target": record.target,
        "late_decoding": record.original.decoder is not None,
        **signature_summary(fused.proto),
        "notes": list(fused.notes),
    }
