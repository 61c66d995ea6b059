"""Takes an NMS that a model has already out of it: one of ours, or a TensorRT plugin of old."""

from dataclasses import dataclass, replace
from typing import Any

import onnx

from nmsfuse.errors import InputError
from nmsfuse.exporters.post_nms import Content, Output
from nmsfuse.exporters.pre_nms import Frame
from nmsfuse.graph import edit
from nmsfuse.graph.model import Model
from nmsfuse.graph.tensors import outputs_of, value_info
from nmsfuse.heads.probe import probe
from nmsfuse.runtime import record as records
from nmsfuse.spec import Field, Layout, Level, Settings
from nmsfuse.spec.head import Head, Preprocess
from nmsfuse.spec.node import DOMAIN

_PLUGINS = ("EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT", "TRTBatchedNMS")


@dataclass(frozen=True)
class Previous:
    head: Head
    note: str
    defaults: Settings | None = None
    outputs: tuple[Output, ...] = ()  # set where the new NMS has to keep them
    class_names: tuple[str, ...] = ()


def remove_own(model: Model, record: records.Record) -> Previous:
    proto, original = model.proto, record.original
    graph = proto.graph
    edit.keep_only(graph.node, lambda node: not node.name.startswith(record.prefix))
    edit.keep_only(graph.initializer, lambda tensor: not tensor.name.startswith(record.prefix))
    thresholds = (record.layout.score_threshold, record.layout.iou_threshold)
    edit.keep_only(graph.input, lambda info: info.name not in thresholds)
    edit.keep_only(proto.opset_import, lambda entry: entry.domain != DOMAIN)
    records.set_metadata(proto, records.KEY, None)
    records.set_metadata(proto, "end2end", original.end2end)
    if original.decoder:
        decoder, present = records.unpack(original.decoder), edit.tensor_names(proto)
        edit.raise_opset(decoder, edit.opset_of(proto))
        edit.keep_only(decoder.graph.node, lambda node: present.isdisjoint(node.output))
        edit.keep_only(decoder.graph.initializer, lambda tensor: tensor.name not in present)
        edit.splice(proto, decoder)
    previous = Previous(
        original.head,
        "the NMS that nmsfuse attached before is replaced",
        class_names=record.class_names,
    )
    if original.outputs:
        edit.set_outputs(proto, [value_info(*output) for output in original.outputs.items()])
        return previous
    # The first attachment took over another plugin's settings and outputs, and so does this one.
    return replace(previous, outputs=record.outputs, defaults=original.settings)


def find_plugin(proto: onnx.ModelProto) -> onnx.NodeProto | None:
    nodes = [node for node in proto.graph.node if node.op_type in _PLUGINS]
    if len(nodes) > 1:
        raise InputError(f"the model has {len(nodes)} NMS plugins: only one can be replaced")
    return nodes[0] if nodes else None


def remove_plugin(model: Model, frame: Frame, node: onnx.NodeProto) -> Previous:
    proto, kind = model.proto, node.op_type
    given = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
    inputs, names = list(node.input), list(node.output)
    edit.keep_only(proto.graph.node, lambda other: other.op_type != kind)
    domains = {other.domain for other in edit.all_nodes(proto)} | {"", "ai.onnx"}
    edit.keep_only(proto.opset_import, lambda entry: entry.domain in domains)

    tensors = probe(model, frame, inputs, Preprocess())
    if len(inputs) < 2 or tensors[inputs[1]].ndim != 3 or tensors[inputs[0]].shape[-1] != 4:
        raise InputError(f"{kind} must have boxes [B,N,4] or [B,N,C,4], and scores [B,N,C]")
    boxes, scores = tensors[inputs[0]], tensors[inputs[1]]
    classes = scores.shape[2]
    layout = Layout(
        (Level(Field(inputs[1]), Field(inputs[0])),),
        classes,
        coding="center" if given.get("box_coding") else "corners",
        per_class_boxes=boxes.ndim == 4 and boxes.shape[2] > 1,
        logits=bool(given.get("score_activation")),
    )
    head = Head(kind, layout)
    if len(inputs) > 2:
        head = _with_anchors(proto, head, inputs[2], tensors[inputs[2]])
    outputs = _outputs(proto, kind, names, given, scores.dtype.name)
    edit.keep_only(proto.graph.value_info, lambda info: info.name not in names)
    return Previous(head, f"the {kind} node is replaced", _settings(kind, given, classes), outputs)


def _settings(kind: str, given: dict[str, Any], classes: int) -> Settings:
    def value(*names: str) -> Any:
        found = [given[name] for name in names if name in given]
        if not found:
            raise InputError(f"{kind} lacks its attribute {names[0]}: export the model again")
        # Attributes are float32, whose 0.45 would print as 0.449999988.
        return float(f"{found[0]:.7g}") if isinstance(found[0], float) else found[0]

    keys = ("background_class", "backgroundLabelId", "background_label_id")
    background = next((given[key] for key in keys if key in given), -1)
    background = background[0] if isinstance(background, list) else background
    return Settings(
        score=max(value("score_threshold", "scoreThreshold"), 0),
        iou=value("iou_threshold", "iouThreshold"),
        max_det=value("max_output_boxes", "keepTopK", "keep_topk"),
        multi_label=True,
        agnostic=bool(given.get("class_agnostic")),
        plus_one=not given.get("isNormalized", True),
        classes=[c for c in range(classes) if c != background] if background >= 0 else None,
    )


def _with_anchors(proto: onnx.ModelProto, head: Head, anchors: str, values: Any) -> Head:
    if head.layout.coding == "center":
        if (values != values[:1]).any():
            raise InputError("the plugin's anchors differ between images: decode before the NMS")
        return replace(head, layout=replace(head.layout, coding="exponent"), anchors=Field(anchors))
    if head.layout.per_class_boxes:
        raise InputError("corner deltas for each class are not supported: decode before the NMS")
    [level], moved = head.layout.levels, edit.unused_name(proto, "decoded_boxes")
    proto.graph.node.append(onnx.helper.make_node("Add", [level.boxes.tensor, anchors], [moved]))
    return replace(head, layout=replace(head.layout, levels=(replace(level, boxes=Field(moved)),)))


def _outputs(
    proto: onnx.ModelProto, kind: str, names: list[str], given: dict[str, Any], floats: str
) -> tuple[Output, ...]:
    declared = {i.name for i in proto.graph.output if i.type.tensor_type.elem_type}
    types = {name: tensor for name, tensor in outputs_of(proto).items() if name in declared}
    count: Content = (
        "flat_count" if names[0] in types and len(types[names[0]].shape) == 1 else "count"
    )
    plan: list[tuple[Content, str]]
    if kind == "EfficientNMS_TRT":
        plan = [(count, "int32"), ("boxes", floats), ("scores", floats), ("classes", "int32")]
    elif kind == "TRTBatchedNMS":
        plan = [
            ("boxes_and_scores", floats),
            ("classes_or_minus_one", "int32"),
            ("indices", "int32"),
        ]
    else:
        boxes: Content = "unit_boxes" if given.get("clipBoxes", True) else "boxes"
        plan = [
            (count, "int32"),
            (boxes, floats),
            ("scores", floats),
            ("classes_or_minus_one", floats),
        ]
    if len(names) > len(plan):
        raise InputError(f"{kind} has {len(names)} outputs, and should have {len(plan)}")
    return tuple(
        Output(name, content, types[name].dtype if name in types else dtype)
        for name, (content, dtype) in zip(names, plan, strict=False)
        if name
    )
