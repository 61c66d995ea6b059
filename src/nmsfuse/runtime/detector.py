"""A model made ready for an NMS: any earlier one taken out, its image and its head known."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nmsfuse.errors import InputError
from nmsfuse.exporters import strip as previous
from nmsfuse.exporters.post_nms import Output
from nmsfuse.exporters.pre_nms import Frame
from nmsfuse.files import PathLike
from nmsfuse.graph import edit
from nmsfuse.graph.model import Model
from nmsfuse.graph.tail import unquantise_outputs
from nmsfuse.graph.tensors import inputs_of
from nmsfuse.heads import catalog, recognition
from nmsfuse.heads.description import Description
from nmsfuse.heads.evidence import Evidence, class_names, integer_pair
from nmsfuse.images.feeds import find_frame
from nmsfuse.runtime.record import read_record
from nmsfuse.spec import Settings
from nmsfuse.spec.head import Head


@dataclass(frozen=True)
class Detector:
    model: Model
    frame: Frame
    head: Head
    class_names: tuple[str, ...] = ()
    reason: str = ""  # why it is taken to have this head
    ruled_out: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # From an NMS plugin that was taken out: its settings, and the outputs that have to stay.
    inherited: Settings | None = None
    outputs: tuple[Output, ...] = ()


def examine(
    model: Model,
    head: PathLike | None = None,
    size: tuple[int, int] | None = None,
    changes: Mapping[str, Any] | None = None,
    skipped: Collection[str] = (),
) -> Detector:
    """Edits the model. `changes` are keys of a head file; `skipped` are outputs not of the head."""
    proto, changes = model.proto, changes or {}
    record = read_record(proto)
    before = previous.remove_own(model, record) if record else None
    metadata = edit.metadata_of(proto)
    hint = record.frame.size if record else integer_pair(metadata, "imgsz")
    frame = find_frame(inputs_of(proto), size, hint)
    if node := previous.find_plugin(proto):
        before = previous.remove_plugin(model, frame, node)
    names = (before and before.class_names) or class_names(metadata)
    if before and (before.outputs or head is None):
        if head is not None:
            raise InputError("the NMS plugin that is replaced settles the head: leave the head out")
        frame = replace(frame, size=frame.size or hint)
        found = _with_preprocess(before.head, changes)
        reason = "as the NMS before read it"
        return Detector(
            model, frame, found, names, reason, {}, (before.note,), before.defaults, before.outputs
        )

    notes = [before.note] if before else []
    if recognition.has_standard_nms(model):
        if head is None:
            raise InputError(
                "the model has an NMS already, a NonMaxSuppression node: export it without one, "
                "or name its output's layout with --head to add a second"
            )
        notes.append("the model has a NonMaxSuppression node, so this NMS is a second one")
    if count := unquantise_outputs(proto):
        notes.append(f"bypassed {count} Q/DQ pairs that gave boxes and scores one scale")
    evidence = recognition.gather_evidence(model, frame, skipped)
    result = _recognise(model, frame, evidence, head, changes)
    frame = replace(frame, size=evidence.size)
    return Detector(model, frame, result.head, names, result.reason, result.ruled_out, tuple(notes))


def _recognise(
    model: Model,
    frame: Frame,
    evidence: Evidence,
    head: PathLike | None,
    changes: Mapping[str, Any],
) -> recognition.Recognition:
    if head is not None:
        return recognition.declared_head(model, frame, evidence, head, changes)
    if "anchors" in changes:
        raise InputError("anchors belong to a declared head: add --head ssd or --head efficientdet")
    result = recognition.recognised_head(frame, evidence, {"task": changes.get("task")})
    return replace(result, head=_with_preprocess(result.head, changes))


def _with_preprocess(head: Head, changes: Mapping[str, Any]) -> Head:
    image = vars(head.preprocess) | dict(changes.get("preprocess", {}))
    described = catalog.changed(Description(), {"preprocess": image}, "head")
    return replace(head, preprocess=described.preprocess.resolved())
