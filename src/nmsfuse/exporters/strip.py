"""Strips a model down to its detector: takes out an existing NMS, of ours or a TensorRT plugin, and
the Q/DQ pairs that give boxes and scores one scale."""

from dataclasses import dataclass

import onnx
import onnx_graphsurgeon as gs

from nmsfuse.errors import InputError
from nmsfuse.exporters.fused import decoder_of, read_record, write_record
from nmsfuse.graph import edit, query, surgeon
from nmsfuse.graph.model import Model
from nmsfuse.graph.opset import opset_of, with_opset
from nmsfuse.graph.quantisation import shared_scales
from nmsfuse.graph.tensors import inputs_of, outputs_of
from nmsfuse.heads import plugins
from nmsfuse.spec.record import Record


@dataclass(frozen=True)
class Stripped:
    """Where a plugin was replaced, now or before, nothing makes the plugin's outputs."""

    model: Model
    record: Record | None = None  # of the NMS from nmsfuse that it had
    plugin: plugins.PluginNode | None = None
    notes: tuple[str, ...] = ()


def strip(model: Model) -> Stripped:
    if record := read_record(model):
        note = "the NMS that nmsfuse attached before is replaced"
        return Stripped(_without_own(model, record), record, notes=(note,))
    nodes = [node for node in model.proto.graph.node if node.op_type in plugins.KINDS]
    if len(nodes) > 1:
        raise InputError(f"the model has {len(nodes)} NMS plugins: only one can be replaced")
    if nodes:
        return _without_plugin(model, nodes[0])
    if pairs := shared_scales(model.proto):
        note = f"bypassed {len(pairs)} Q/DQ pairs that gave boxes and scores one scale"
        return Stripped(_bypassed(model, pairs), notes=(note,))
    return Stripped(model)


def _without_own(model: Model, record: Record) -> Model:
    """By what depends on what, since an optimiser may have renamed the nodes."""
    graph, original = model.graph(), record.original
    decoder, needed = decoder_of(record), {*original.head.tensors, *original.outputs}
    if decoder:
        needed = needed - set(outputs_of(decoder.proto)) | set(inputs_of(decoder.proto))
    tensors = graph.tensors()
    if lost := needed - set(tensors):
        raise InputError(
            f"{model.name} was edited, and has lost the detector's tensor {min(lost)!r}: "
            "use the file that it was made from"
        )
    for output in record.outputs:
        if output.name in tensors:
            edit.detach(tensors[output.name])
    edit.prune(graph, keep=needed)
    edit.hold(graph, (tensors[name] for name in needed))
    graph.inputs = [t for t in graph.inputs if t.name not in record.threshold_inputs]
    if decoder:
        piece = surgeon.to_graph(with_opset(decoder.proto, opset_of(model.proto)))
        present = graph.tensors()
        piece.nodes = [node for node in piece.nodes if node.outputs[0].name not in present]
        edit.splice(graph, piece)
    if original.outputs:
        tensors = graph.tensors()
        graph.outputs = [edit.declare(tensors[n], kind) for n, kind in original.outputs.items()]
    edit.drop_unused_domains(graph, keep=[function.domain for function in model.proto.functions])
    stripped = model.with_graph(graph)
    write_record(stripped, None)
    stripped.set_metadata("end2end", original.end2end)
    return stripped


def _without_plugin(model: Model, proto: onnx.NodeProto) -> Stripped:
    graph = model.graph()
    [node] = (node for node in graph.nodes if node.op == proto.op_type)
    inputs = list(node.inputs)
    # Each result needs a name, even one that the model does not use.
    unnamed = query.unused_name(model.proto, "nms_result_")
    outputs = [name or f"{unnamed}{position}" for position, name in enumerate(proto.output)]
    typed = {info.name for info in model.proto.graph.output if info.type.tensor_type.elem_type}
    declared = {n: t for n, t in outputs_of(model.proto).items() if n in typed and n in outputs}
    attributes, position = dict(node.attrs), graph.nodes.index(node)
    node.inputs, node.outputs = [], []
    del graph.nodes[position]
    edit.hold(graph, inputs)
    if len(inputs) > 2 and not attributes.get("box_coding"):
        # Corner deltas are simply added to their anchors, which is then the detector's business.
        corners = gs.Variable(query.unused_name(model.proto, "decoded_boxes"))
        graph.nodes.insert(position, gs.Node("Add", inputs=inputs[::2], outputs=[corners]))
        inputs = [corners, inputs[1]]
    edit.drop_unused_domains(graph, keep=[function.domain for function in model.proto.functions])
    names = tuple(tensor.name for tensor in inputs)
    plugin = plugins.PluginNode(node.op, attributes, names, tuple(outputs), declared)
    return Stripped(model.with_graph(graph), None, plugin, (f"the {node.op} node is replaced",))


def _bypassed(model: Model, pairs: dict[str, str]) -> Model:
    graph = model.graph()
    tensors = graph.tensors()
    for result, source in pairs.items():
        [node] = tensors[result].inputs
        node.op, node.domain, node.attrs, node.inputs = "Identity", None, {}, [tensors[source]]
    return model.with_graph(graph)
