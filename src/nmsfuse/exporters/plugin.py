"""The `plugin` target: one node that the native kernels run."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nmsfuse.exporters.signature import OUTPUTS, output_types
from nmsfuse.graph.builder import new_model
from nmsfuse.graph.tensors import value_info
from nmsfuse.spec import BOX_WIDTH, Layout, Recipe, TensorType
from nmsfuse.spec.node import DOMAIN, OP_TYPE, VERSION, describe_node


def plugin_model(
    recipe: Recipe, layout: Layout, inputs: Mapping[str, TensorType]
) -> onnx.ModelProto:
    attributes, tables = describe_node(recipe, layout)
    constants = [
        numpy_helper.from_array(np.array(table.values, table.dtype), f"nms_{name}")
        for name, table in tables.items()
    ]
    node = helper.make_node(
        OP_TYPE,
        [*layout.inputs, *(constant.name for constant in constants)],
        OUTPUTS,
        name=OP_TYPE,
        domain=DOMAIN,
        # TensorRT finds a plugin by these two; it reads the domain only from 10.10 on.
        plugin_version=str(VERSION),
        plugin_namespace=DOMAIN,
    )
    node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    batch = inputs[layout.inputs[0]].shape[0]
    outputs = output_types(batch, recipe.max_det, BOX_WIDTH[recipe.geometry])
    graph = helper.make_graph(
        [node],
        "nms",
        [value_info(name, inputs[name]) for name in layout.inputs],
        [value_info(*output) for output in outputs.items()],
        constants,
    )
    model = new_model(graph)
    model.opset_import.append(helper.make_opsetid(DOMAIN, VERSION))
    return model
