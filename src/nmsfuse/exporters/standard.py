"""The `onnx` target: the traced form, exported to standard operators."""

import contextlib
import gc
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import torch
import torch.fx.config

from nmsfuse.exporters.signature import IS_EXACT, OUTPUTS
from nmsfuse.exporters.traced import TracedNMS
from nmsfuse.graph import edit
from nmsfuse.spec import Layout, Recipe, TensorType

OPSET = 18


def standard_model(
    recipe: Recipe, layout: Layout, inputs: Mapping[str, TensorType], unroll: int | None = None
) -> onnx.ModelProto:
    types = [inputs[name] for name in layout.inputs]
    examples = tuple(
        torch.zeros([_example(size) for size in tensor.shape], dtype=getattr(torch, tensor.dtype))
        for tensor in types
    )
    dynamic = tuple(
        {
            axis: torch.export.Dim.DYNAMIC
            for axis, n in enumerate(tensor.shape)
            if isinstance(n, str)
        }
        for tensor in types
    )
    model = export_module(
        TracedNMS(recipe, layout, unroll).eval(),
        examples,
        input_names=list(layout.inputs),
        output_names=[*OUTPUTS, IS_EXACT] if unroll else list(OUTPUTS),
        dynamic_shapes=(dynamic,),
    )
    _relay_inputs(model)
    return model


def _relay_inputs(model: onnx.ModelProto) -> None:
    """OpenVINO fails on a branch that reads an output of the model, which a head may also be."""
    relayed = {info.name: f"{info.name}_relayed" for info in model.graph.input}
    edit.redirect(model, relayed)
    for name, relay in relayed.items():
        model.graph.node.insert(0, onnx.helper.make_node("Identity", [name], [relay]))


def _example(size: int | str) -> int:
    """A dynamic axis is traced at a size that PyTorch takes for no special case.

    An axis that spans several levels is named after theirs, joined by "+".
    """
    return size if isinstance(size, int) else 7 if size == "batch" else 101 * len(size.split("+"))


def export_module(
    module: torch.nn.Module, examples: tuple[Any, ...], **options: Any
) -> onnx.ModelProto:
    with _quiet_and_quick():
        program = torch.onnx.export(module, examples, opset_version=OPSET, verbose=False, **options)
    assert program is not None
    # The exporter's notes are stack traces, with the paths of this machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
    program.model.graph.metadata_props.clear()
    return program.model_proto


@contextlib.contextmanager
def _quiet_and_quick() -> Iterator[None]:
    """The exporter warns about its own internals, which users can do nothing about. It also
    spends time on stack traces that we drop, and on looking for garbage among its many objects."""
    with contextlib.ExitStack() as restore, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        restore.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        switch = "do_not_emit_stack_traces"
        restore.callback(setattr, torch.fx.config, switch, getattr(torch.fx.config, switch, False))
        setattr(torch.fx.config, switch, True)
        if gc.isenabled():
            restore.callback(gc.enable)
            gc.disable()
        yield
