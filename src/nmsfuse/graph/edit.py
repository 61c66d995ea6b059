"""Edits of an onnx-graphsurgeon graph, in place."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from nmsfuse.spec import TensorType


def declare(tensor: gs.Variable, kind: TensorType) -> gs.Variable:
    tensor.dtype, tensor.shape = np.dtype(kind.dtype), list(kind.shape)
    return tensor


def redirect(old: gs.Tensor, new: gs.Tensor) -> None:
    """Every node that reads `old` reads `new` instead, in subgraphs too."""
    for node in list(old.outputs):
        node.inputs = [new if tensor is old else tensor for tensor in node.inputs]


def detach(tensor: gs.Tensor) -> None:
    """The tensor loses its producer, whose other outputs keep their positions."""
    for node in list(tensor.inputs):
        unused = gs.Variable(f"{tensor.name}/unused")
        node.outputs = [unused if output is tensor else output for output in node.outputs]


def rename(graph: gs.Graph, new_name: Callable[[str], str]) -> None:
    parts = (graph, *graph.subgraphs(recursive=True))
    for tensor in {id(t): t for part in parts for t in part.tensors().values()}.values():
        tensor.name = new_name(tensor.name)


def isolate(piece: gs.Graph, prefix: str, shared: Mapping[str, str]) -> None:
    """Give a piece names that clash with nothing, except those that `shared` maps."""
    rename(piece, lambda name: shared.get(name, prefix + name))
    nodes = [node for part in (piece, *piece.subgraphs(recursive=True)) for node in part.nodes]
    for position, node in enumerate(nodes):
        node.name = f"{prefix}{node.op}_{position}"


def splice(host: gs.Graph, piece: gs.Graph, first: bool = False) -> None:
    """Add the piece's nodes, which meet the host's by tensor name and are valid in its opset."""
    known = host.tensors()
    for node in piece.nodes:
        node.outputs = [known.get(tensor.name, tensor) for tensor in node.outputs]
    for part in (piece, *piece.subgraphs(recursive=True)):
        for node in part.nodes:
            node.inputs = [known.get(tensor.name, tensor) for tensor in node.inputs]
    host.nodes = [*piece.nodes, *host.nodes] if first else [*host.nodes, *piece.nodes]


def prune(graph: gs.Graph, keep: Iterable[str] = ()) -> None:
    """Drop what neither the outputs nor the tensors in `keep` depend on. Inputs stay."""
    outputs, tensors = graph.outputs, graph.tensors()
    graph.outputs = [*outputs, *(tensors[name] for name in keep)]
    graph.cleanup(recurse_subgraphs=False)
    graph.outputs = outputs


def cut(graph: gs.Graph, inputs: Mapping[str, TensorType], outputs: Iterable[str]) -> None:
    """The graph is fed `inputs` in place of computing them, and computes only `outputs`."""
    tensors = graph.tensors()
    for tensor in tensors.values():
        if isinstance(tensor, gs.Variable) and tensor.inputs:
            # The declared shapes may not hold for other inputs.
            tensor.dtype = tensor.shape = None
    for name in inputs.keys() & tensors.keys():
        fed = declare(gs.Variable(name), inputs[name])
        detach(tensors[name])
        redirect(tensors[name], fed)
        tensors[name] = fed
    graph.inputs = [
        tensors[name]
        for name in dict.fromkeys([*(tensor.name for tensor in graph.inputs), *inputs])
        if name in tensors
    ]
    graph.outputs = [tensors[name] for name in dict.fromkeys(outputs)]
    graph.cleanup(recurse_subgraphs=False, remove_unused_graph_inputs=True)


def drop_unused_domains(graph: gs.Graph, keep: Iterable[str] = ()) -> None:
    parts = (graph, *graph.subgraphs(recursive=True))
    used = {node.domain for part in parts for node in part.nodes} | {"", "ai.onnx", *keep}
    graph.import_domains = [entry for entry in graph.import_domains if entry.domain in used]


def hold(graph: gs.Graph, tensors: Iterable[gs.Tensor]) -> None:
    """A graph has only the constants that a node reads, so these get a reader until pruning."""
    for tensor in tensors:
        if isinstance(tensor, gs.Constant):
            unused = gs.Variable(f"{tensor.name}/unused")
            graph.nodes.append(gs.Node("Identity", inputs=[tensor], outputs=[unused]))
