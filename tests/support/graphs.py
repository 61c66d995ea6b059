"""Edits that make a test's model."""

import numpy as np
import onnx

from nmsfuse.graph import edit, query
from nmsfuse.graph.builder import Builder
from nmsfuse.graph.model import Model


def value_info(name, tensor):
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    return onnx.helper.make_tensor_value_info(name, element, tensor.shape)


def renamed(proto, names):
    model = Model.load(proto)
    graph = model.graph()
    edit.rename(graph, lambda name: names.get(name, name))
    return model.with_graph(graph).proto


def extended(proto, builder):
    model = Model.load(proto)
    graph = model.graph()
    edit.splice(graph, builder.graph)
    return model.with_graph(graph.toposort(recurse_subgraphs=False)).proto


def altered(source, tensor, change):
    """The model, with `change(builder, tensor)` between that tensor and its readers."""
    model, builder = Model.load(source).proto, Builder("fault/")
    producer = query.producers(model)[tensor]
    producer.output[list(producer.output).index(tensor)] = "before_fault"
    builder.op("Identity", change(builder, "before_fault"), name=tensor)
    return extended(model, builder)
