"""The `plugin` target: one node that the native kernels run."""

from collections.abc import Mapping

import numpy as np
import onnx

from nmsfuse.exporters.signature import OUTPUTS, output_types
from nmsfuse.graph.builder import Builder
from nmsfuse.spec import BOX_WIDTH, Layout, Recipe, TensorType
from nmsfuse.spec.node import DOMAIN, OP_TYPE, VERSION, describe_node


def plugin_model(
    recipe: Recipe, layout: Layout, inputs: Mapping[str, TensorType]
) -> onnx.ModelProto:
    attributes, tables = describe_node(recipe, layout)
    builder = Builder("nms_")
    constants = [builder.constant(np.array(t.values, t.dtype)) for t in tables.values()]
    # TensorRT finds a plugin by these two; it reads the domain only from 10.10 on.
    identity = {"plugin_version": str(VERSION), "plugin_namespace": DOMAIN}
    operands = [*layout.inputs, *constants]
    builder.node(OP_TYPE, OP_TYPE, operands, OUTPUTS, {**identity, **attributes}, DOMAIN)
    batch = inputs[layout.inputs[0]].shape[0]
    outputs = output_types(batch, recipe.max_det, BOX_WIDTH[recipe.geometry])
    return builder.model({name: inputs[name] for name in layout.inputs} | outputs, OUTPUTS)
