"""Puts an NMS into a detector, and checks the result before anyone gets it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from nmsfuse.arrays import Arrays
from nmsfuse.choices import Format, Target
from nmsfuse.errors import InputError, ParityError
from nmsfuse.exporters.rewrite import GraphOptions, free_names, fuse
from nmsfuse.files import PathLike, refuse_overwrite
from nmsfuse.graph.tensors import type_like
from nmsfuse.heads.late_decoding import find_late_head
from nmsfuse.heads.probe import probe
from nmsfuse.heads.resolve import UNKNOWN_CLASSES
from nmsfuse.parity.verify import verify
from nmsfuse.runtime import from_torch
from nmsfuse.runtime.detector import Detector, examine
from nmsfuse.runtime.record import Fused, ModelSource, load_model
from nmsfuse.spec import METHODS, Field, Recipe, Settings, limits
from nmsfuse.spec.head import Head, Task


def attach(
    model: ModelSource | nn.Module,
    nms: Settings | None = None,
    output: PathLike | None = None,
    *,
    target: Target = "onnx",
    format: Format = "tensors",
    indices: bool = False,
    masks: bool = False,
    runtime_thresholds: bool = False,
    unroll: int | None = None,
    late_decode: bool = True,
    head: PathLike | nn.Module | None = None,
    task: Task | None = None,
    anchors: PathLike | None = None,
    size: int | tuple[int, int] | None = None,
    preprocess: Mapping[str, Any] | None = None,
    class_names: Sequence[str] | None = None,
    quality: str | None = None,
    density: str | None = None,
    variances: str | None = None,
    log_variances: bool = False,
    example_inputs: tuple[Any, ...] | None = None,
) -> Fused:
    """Return the model with an NMS in its graph, and write it to `output` if that is given.

    `model` is an ONNX path or proto, which is never changed, or a PyTorch module with
    `example_inputs`. `head` is a family's name, a TOML file, or a module that turns the model's
    outputs into corner boxes [B,N,4] or [B,N,C,4] and scores [B,N,C]; by default it is recognised.
    `quality`, `density` and `variances` name the tensors that some methods read. docs/python.md
    has every argument.

    Raises InputError for what cannot be used, and ParityError, with nothing written, if the new
    graph does not give the reference's detections.
    """
    options = GraphOptions(
        target, format, indices, masks, runtime_thresholds, unroll, log_variances
    )
    if isinstance(model, nn.Module):
        loaded = from_torch.export_detector(model, example_inputs)
    else:
        loaded = load_model(model)
    if output is not None:
        refuse_overwrite(Path(output), *loaded.sources)
    image_size = (size, size) if isinstance(size, int) else size
    if isinstance(head, nn.Module):
        from_torch.append_decoder(loaded, head, image_size)
        head = "boxes-scores"

    predictions = {"quality": quality, "density": density, "variances": variances}
    named = {role: tensor for role, tensor in predictions.items() if tensor}
    given = {
        "task": task,
        "anchors": anchors and str(anchors),
        "preprocess": preprocess and dict(preprocess),
    }
    changes = {key: value for key, value in given.items() if value}
    detector = examine(loaded, head, image_size, changes, skipped=named.values())
    detector = _with_names(detector, class_names)
    method, recipe = _resolve(nms or Settings(), detector)
    _check_predictions(recipe, method, named, log_variances)

    detector = free_names(_with_predictions(detector, named), options)
    late = find_late_head(detector.model, detector.frame, detector.head) if late_decode else None
    read = late.head if late else detector.head
    tensors = probe(detector.model, detector.frame, read.tensors, read.preprocess)
    _check_sizes(read, tensors)
    seen = {name: type_like(array) for name, array in tensors.items()}
    return checked(fuse(detector, late, seen, method, recipe, options), output)


def checked(fused: Fused, output: PathLike | None) -> Fused:
    report = verify(fused)
    if not report.ok:
        raise ParityError(f"the new graph differs from the reference: {report.problem}")
    if output is not None:
        fused.save(output)
    return fused


def _resolve(nms: Settings, detector: Detector) -> tuple[str, Recipe]:
    head = detector.head
    if nms.geometry not in (None, head.geometry):
        raise InputError(f"this head's geometry is {head.geometry!r}: leave geometry out")
    family = Settings(head.method, iou=head.iou, geometry=head.geometry, overlap=head.overlap)
    settings = nms.over((detector.inherited or Settings()).over(family))
    assert settings.method in METHODS
    return settings.method, settings.recipe(head.layout.classes, detector.class_names)


def _with_names(detector: Detector, given: Sequence[str] | None) -> Detector:
    head, layout = detector.head, detector.head.layout
    if given is None:
        fits = len(detector.class_names) == layout.classes
        return detector if fits else replace(detector, class_names=())
    if layout.labels and layout.classes == UNKNOWN_CLASSES and given:
        head = replace(head, layout=replace(layout, classes=len(given)))
    if len(given) != head.layout.classes:
        raise InputError(
            f"{len(given)} class names were given, and the head has {layout.classes} classes"
        )
    return replace(detector, head=head, class_names=tuple(given))


def _check_predictions(recipe: Recipe, method: str, named: Mapping[str, str], logs: bool) -> None:
    if missing := set(recipe.predictions) - set(named):
        role = min(missing)
        raise InputError(
            f"method {method!r} needs a {role} for each box: name its tensor with --{role}"
        )
    if unused := (set(named) | ({"variances"} if logs else set())) - set(recipe.predictions):
        raise InputError(f"method {method!r} reads no {min(unused)}: leave it out")


def _with_predictions(detector: Detector, named: Mapping[str, str]) -> Detector:
    head = detector.head
    fields: dict[str, Any] = dict.fromkeys(("quality", "density", "variances"))
    if named:
        tensors = probe(
            detector.model, detector.frame, [*head.tensors, *named.values()], head.preprocess
        )
        anchors = sum(head.layout.level_sizes(tensors))
        for role, name in named.items():
            width, shape = 4 if role == "variances" else 1, tensors[name].shape[1:]
            if shape not in ((anchors, width), (width, anchors), (anchors,) * (width == 1)):
                wanted = f"[B,{anchors},4]" if width == 4 else f"[B,{anchors}]"
                raise InputError(
                    f"the {role} {name!r} must be {wanted}, not {list(tensors[name].shape)}"
                )
            fields[role] = Field(name, channels_first=shape[0] != anchors)
    return replace(detector, head=replace(head, layout=replace(head.layout, **fields)))


def _check_sizes(head: Head, tensors: Arrays) -> None:
    anchors = sum(head.layout.level_sizes(tensors))
    limits.check_sizes(len(tensors[head.tensors[0]]), anchors, head.layout.classes)
