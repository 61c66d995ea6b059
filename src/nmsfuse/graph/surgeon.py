"""To and from onnx-graphsurgeon's graph. Raw protobuf carries over what its round trip loses;
tests/graph/test_surgeon.py shows each loss."""

from collections.abc import Mapping

import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto
from onnx_graphsurgeon.importers.onnx_importer import OnnxImporter
from onnx_graphsurgeon.logger import G_LOGGER

from nmsfuse.graph import edit, query

_RAW = "/raw"
_UNSUPPORTED = (
    AttributeProto.TYPE_PROTO, AttributeProto.TYPE_PROTOS, AttributeProto.SPARSE_TENSOR,
    AttributeProto.SPARSE_TENSORS, AttributeProto.TENSORS, AttributeProto.GRAPHS,
)  # fmt: skip
_LISTS = (AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS)


def to_graph(proto: onnx.ModelProto) -> gs.Graph:
    """The graph shares the weights of `proto`."""
    with G_LOGGER.suppress():
        graph = gs.import_onnx(proto)
    graph.import_domains = list(proto.opset_import)
    graph.functions = []
    _wrap_attributes(graph, proto.graph)
    # A constant that no node reads may be the anchors of a head.
    read = {name for part in (graph, *graph.subgraphs(recursive=True)) for name in part.tensors()}
    unread = (tensor for tensor in proto.graph.initializer if tensor.name not in read)
    edit.hold(graph, map(OnnxImporter.import_tensor, unread))
    return graph


def to_proto(graph: gs.Graph, like: onnx.ModelProto | None = None) -> onnx.ModelProto:
    """`like` is the model that the graph came from."""
    with G_LOGGER.suppress():
        proto = gs.export_onnx(graph, do_type_check=False)
    # Before version 4, each constant had to be listed as an input too.
    proto.ir_version = max(proto.ir_version, 4)
    _restore(proto.graph, {})
    if like is not None:
        for field, value in like.ListFields():
            if field.name in ("doc_string", "domain", "model_version"):
                setattr(proto, field.name, value)
        proto.metadata_props.extend(like.metadata_props)
        proto.functions.extend(like.functions)
        _keep_optional_inputs(proto, like)
    return proto


def _wrap_attributes(graph: gs.Graph, source: onnx.GraphProto) -> None:
    for node, original in zip(graph.nodes, source.node, strict=True):
        for entry in original.attribute:
            if entry.type == AttributeProto.GRAPH:
                _own_constants(node.attrs[entry.name], entry.g)
                _wrap_attributes(node.attrs[entry.name], entry.g)
            elif entry.type in _UNSUPPORTED or (
                entry.type in _LISTS and not node.attrs[entry.name]
            ):
                node.attrs.pop(entry.name, None)
                node.attrs[entry.name + _RAW] = entry.SerializeToString()


def _own_constants(subgraph: gs.Graph, source: onnx.GraphProto) -> None:
    """The import takes an outer tensor for a subgraph's constant of the same name."""
    own = {tensor.name: OnnxImporter.import_tensor(tensor) for tensor in source.initializer}
    for part in (subgraph, *subgraph.subgraphs(recursive=True)) if own else ():
        part.outputs = [own.get(tensor.name, tensor) for tensor in part.outputs]
        for node in part.nodes:
            if any(tensor.name in own for tensor in node.inputs):
                node.inputs = [own.get(tensor.name, tensor) for tensor in node.inputs]


def _restore(graph: onnx.GraphProto, outer: Mapping[str, onnx.TensorProto]) -> None:
    """Unwraps attributes, and drops the copy that a subgraph got of each outer constant."""
    for position in reversed(range(len(graph.initializer) if outer else 0)):
        if outer.get(graph.initializer[position].name) == graph.initializer[position]:
            del graph.initializer[position]
    for node in graph.node:
        for entry in node.attribute:
            if entry.name.endswith(_RAW):
                entry.ParseFromString(entry.s)
        for inner in query.subgraphs(node):
            _restore(inner, {**outer, **{tensor.name: tensor for tensor in graph.initializer}})


def _keep_optional_inputs(proto: onnx.ModelProto, like: onnx.ModelProto) -> None:
    """From IR version 4 on, a constant that is listed as an input may be fed."""
    if like.ir_version >= 4:
        constants = {tensor.name for tensor in proto.graph.initializer}
        proto.graph.input.extend(info for info in like.graph.input if info.name in constants)
