"""The steps that `attach` and `inspect` share: strip a model, probe it once, and recognise it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nmsfuse.errors import InputError
from nmsfuse.exporters.strip import Stripped, strip
from nmsfuse.files import PathLike
from nmsfuse.graph import query
from nmsfuse.graph.model import Model
from nmsfuse.graph.tensors import inputs_of, outputs_of
from nmsfuse.heads import catalog
from nmsfuse.heads.description import Description
from nmsfuse.heads.evidence import Evidence, class_names, integer_pair
from nmsfuse.heads.probe import probe
from nmsfuse.heads.recognition import Recognition, declared_head, recognised_head
from nmsfuse.spec import Settings
from nmsfuse.spec.head import Head, Task
from nmsfuse.spec.inputs import InputSpec, Size, find_input_spec
from nmsfuse.spec.outputs import Output

# Appends a user's own decoding to a probed model. Its two results become the outputs.
AppendDecoder = Callable[[Model, Evidence], tuple[Model, Evidence]]

_STANDARD_NMS = {"NonMaxSuppression", "NMSRotated"}


@dataclass(frozen=True)
class HeadOptions:
    """What a user says of a detector. The rest is recognised."""

    head: PathLike | None = None
    task: Task | None = None
    anchors: PathLike | None = None
    size: Size | None = None
    preprocess: Mapping[str, Any] = field(default_factory=dict)
    class_names: Sequence[str] | None = None

    def declared(self) -> tuple[str, Description] | None:
        if self.head is None:
            if self.anchors:
                raise InputError(
                    "anchors belong to a declared head: add --head ssd or --head efficientdet"
                )
            return None
        name, description = catalog.find(self.head)
        given = {"task": self.task, "anchors": self.anchors and str(self.anchors)}
        return name, catalog.changed(description, {k: v for k, v in given.items() if v}, "head")


@dataclass(frozen=True)
class Examined:
    model: Model  # with no NMS
    input_spec: InputSpec
    evidence: Evidence
    head: Head
    recognition: Recognition
    class_names: tuple[str, ...]
    notes: tuple[str, ...]
    # From an NMS plugin that was taken out: its settings, and the outputs that have to stay.
    plugin_settings: Settings | None = None
    plugin_outputs: tuple[Output, ...] = ()


def examine(
    loaded: Model,
    options: HeadOptions,
    predictions: Collection[str] = (),
    append_decoder: AppendDecoder | None = None,
) -> Examined:
    """`predictions` are tensors that the method reads besides the head."""
    declared = options.declared()
    stripped = strip(loaded)
    model, record, plugin = stripped.model, stripped.record, stripped.plugin
    replaces_plugin = bool(plugin or (record and not record.original.outputs))
    if declared and replaces_plugin:
        raise InputError("the NMS plugin that is replaced settles the head: leave the head out")
    notes = stripped.notes + _second_nms(stripped, is_declared=bool(declared))

    hint = record.input_spec.size if record else integer_pair(model.metadata, "imgsz")
    spec = find_input_spec(inputs_of(model.proto), options.size, hint)
    spec = replace(spec, size=spec.size or hint) if record or plugin else spec
    outputs = (
        [] if replaces_plugin else [n for n in outputs_of(model.proto) if n not in predictions]
    )
    named = declared[1].named_tensors if declared else _read_by_existing_nms(stripped)
    evidence = probe(model, spec, outputs, [*named, *predictions])
    if append_decoder:
        model, evidence = append_decoder(model, evidence)
    spec = replace(spec, size=evidence.size)

    settings, kept = None, tuple[Output, ...]()
    if declared:
        found = declared_head(*declared, spec, evidence)
    elif plugin:
        found = Recognition(plugin.head(evidence.tensors), "as the existing NMS reads it")
        settings = plugin.settings(found.head.layout.classes)
        kept = plugin.kept_outputs(evidence.tensors)
    elif record:
        found = Recognition(record.original.head, "as the existing NMS reads it")
        if replaces_plugin:
            settings = record.original.settings
            kept = tuple(o for o in record.outputs if o.name not in ("det_indices", "is_exact"))
    else:
        found = recognised_head(spec, evidence, options.task)
    head = catalog.with_preprocess(found.head, options.preprocess)
    own_names = (record and record.class_names) or class_names(model.metadata)
    head, names = named_classes(head, own_names, options.class_names)
    return Examined(model, spec, evidence, head, found, names, notes, settings, kept)


def named_classes(
    head: Head, own: tuple[str, ...], given: Sequence[str] | None
) -> tuple[Head, tuple[str, ...]]:
    if given is None:
        return head, own if len(own) == head.layout.classes else ()
    if given and not head.knows_its_classes:
        head = replace(head, layout=replace(head.layout, classes=len(given)))
    if len(given) != head.layout.classes:
        raise InputError(
            f"{len(given)} class names were given, and the head has {head.layout.classes} classes"
        )
    return head, tuple(given)


def _read_by_existing_nms(stripped: Stripped) -> Sequence[str]:
    if stripped.record:
        return stripped.record.original.head.tensors
    return stripped.plugin.inputs if stripped.plugin else ()


def _second_nms(stripped: Stripped, is_declared: bool) -> tuple[str, ...]:
    has_one = any(node.op_type in _STANDARD_NMS for node in query.all_nodes(stripped.model.proto))
    if has_one and not (is_declared or stripped.record or stripped.plugin):
        raise InputError(
            "the model has an NMS already, a NonMaxSuppression node: export it without one, "
            "or name its output's layout with --head to add a second"
        )
    return ("the model has a NonMaxSuppression node, so this NMS is a second one",) * has_one
