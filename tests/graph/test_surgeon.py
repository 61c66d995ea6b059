"""Raw protobuf is used only for what onnx-graphsurgeon's own round trip loses."""

import onnx
import onnx_graphsurgeon as gs
import pytest
from onnx import AttributeProto, helper

from nmsfuse.graph import query, surgeon

TEXT = """
<ir_version: 10, opset_import: ["" : 18, "mine" : 1], doc_string: "a detector", model_version: 7,
 metadata_props: ["author" : "someone"]>
main (float[2] x, bool flag, float[2] optional) => (float[2] y)
<float[2] weights = {1, 2}, float[2] optional = {3, 4}, float[1] unread = {0}>
{
    a = Add(x, weights)
    b = mine.Scale(a, optional)
    y = If(flag) <
        then_branch = one () => (float[2] c) { c = Mul(b, weights) },
        else_branch = other () => (float[2] d) <float[2] optional = {5, 6}> { d = Sub(b, optional) }
    >
}
<domain: "mine", opset_import: ["" : 18]>
Scale (p, q) => (r) { r = Mul(p, q) }
"""


def model(attribute=None):
    proto = onnx.parser.parse_model(TEXT)
    proto.functions[0].value_info.append(helper.make_tensor_value_info("r", 1, [2]))
    proto.graph.node[1].attribute.extend([attribute] if attribute else [])
    return proto


def attributes(proto):
    return list(proto.graph.node[1].attribute)


LOSSES = {
    "metadata": (None, lambda proto: list(proto.metadata_props)),
    "the description": (None, lambda proto: (proto.doc_string, proto.model_version)),
    "a function's types": (None, lambda proto: list(proto.functions)),
    "an optional input": (None, lambda proto: list(proto.graph.input)),
    "one copy of the weights": (
        None,
        lambda proto: sorted(t.name for g in query.all_graphs(proto.graph) for t in g.initializer),
    ),
    "a subgraph's own constant": (
        None,
        lambda proto: [*proto.graph.node[2].attribute[1].g.initializer],
    ),
    "an unread constant": (None, lambda proto: "unread" in query.tensor_names(proto)),
    "an empty list": (AttributeProto(name="axes", type=AttributeProto.INTS), attributes),
    "a type": (helper.make_attribute("type", helper.make_tensor_type_proto(1, [2])), attributes),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_what_graphsurgeon_alone_would_lose_is_kept(loss):
    attribute, part_of = LOSSES[loss]
    original = model(attribute)
    assert part_of(surgeon.to_proto(surgeon.to_graph(original), original)) == part_of(original)
    try:
        alone = part_of(gs.export_onnx(gs.import_onnx(model(attribute))))
    except ValueError:
        alone = None
    assert alone != part_of(original), "graphsurgeon keeps this now, so leave it to it"
