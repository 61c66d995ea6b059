"""A detector, or the decoding of one, given as a PyTorch module."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from nmsfuse.backends.engines import open_engine
from nmsfuse.errors import InputError, ParityError, require
from nmsfuse.graph import edit
from nmsfuse.graph.model import Model
from nmsfuse.graph.tensors import inputs_of, outputs_of
from nmsfuse.heads.probe import probe
from nmsfuse.images.feeds import find_frame
from nmsfuse.spec.head import Preprocess

# Of a tensor's largest value: convolutions add in another order in each library.
_TOLERANCE = {"float16": 1e-2, "float32": 1e-4}


def export_detector(module: nn.Module, examples: tuple[Any, ...] | None) -> Model:
    if examples is None:
        raise InputError("a PyTorch detector needs example_inputs")
    return _exported(module, examples if isinstance(examples, tuple) else (examples,), [])


def append_decoder(model: Model, decoder: nn.Module, size: tuple[int, int] | None) -> None:
    """The decoder's two results become the model's outputs."""
    host = model.proto
    frame, outputs = find_frame(inputs_of(host), size, None), outputs_of(host)
    examples = tuple(map(torch.from_numpy, probe(model, frame, outputs, Preprocess()).values()))
    open_axes = [
        [axis for axis, length in enumerate(tensor.shape) if isinstance(length, str)]
        for tensor in outputs.values()
    ]
    piece = _exported(decoder, examples, open_axes).proto
    if len(piece.graph.output) != 2:
        raise InputError("a head module must return two tensors, boxes and scores")
    edit.raise_opset(host, edit.opset_of(piece))
    edit.raise_opset(piece, edit.opset_of(host))
    edit.isolate(
        piece, edit.unused_name(host, "decoder/"), dict(zip(inputs_of(piece), outputs, strict=True))
    )
    edit.splice(host, piece)
    edit.set_outputs(host, piece.graph.output)


def _exported(module: nn.Module, examples: tuple[Any, ...], open_axes: list[list[int]]) -> Model:
    """Exported with an open batch where the module allows, and compared with the eager module."""
    require("onnxscript", extra="cpu")
    from nmsfuse.exporters.standard import export_module

    module = copy.deepcopy(module).cpu().eval()
    examples = tuple(example.cpu() for example in examples)
    open_axes = open_axes or [[0]] * len(examples)
    # PyTorch takes an axis of length 1 to be fixed.
    traced = tuple(
        torch.cat([x, x]) if 0 in axes and x.shape[:1] == (1,) else x
        for x, axes in zip(examples, open_axes, strict=True)
    )
    shapes = torch.export.ShapesCollection()
    for example, axes in zip(traced, open_axes, strict=True):
        shapes[example] = dict.fromkeys(axes[: example.ndim], torch.export.Dim.AUTO)
    try:
        model = Model(
            export_module(module, traced, dynamic_shapes=shapes.dynamic_shapes(module, traced))
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"PyTorch cannot export {type(module).__name__}: {cause}") from error

    feeds = dict(zip(inputs_of(model.proto), (x.numpy() for x in traced), strict=True))
    with torch.no_grad():
        eager = pytree.tree_leaves(module(*traced))
    for (name, got), wanted in zip(open_engine(model)(feeds).items(), eager, strict=True):
        expected = wanted.numpy()
        allowed = _TOLERANCE.get(got.dtype.name, 0) * np.abs(expected).max(initial=1)
        if got.shape != expected.shape or not np.allclose(
            got, expected, 0, allowed, equal_nan=True
        ):
            raise ParityError(f"the exported {name} differs from what the module itself computes")
    return model
