"""Edits of a model in place. They see into subgraphs, and touch nothing that they need not."""

import graphlib
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter

from nmsfuse.errors import InputError
from nmsfuse.graph.tensors import value_info
from nmsfuse.spec import TensorType


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for graph in all_graphs(model.graph):
        yield from graph.node
    for function in model.functions:
        yield from function.node


def tensor_names(model: onnx.ModelProto) -> set[str]:
    return {name for graph in all_graphs(model.graph) for name in _defined_in(graph)}


def unused_name(model: onnx.ModelProto, wish: str) -> str:
    """A name with which no tensor's or node's begins, so that it also serves as a prefix."""
    taken = tensor_names(model) | {node.name for node in all_nodes(model)}
    names = (str(number or "") + wish for number in itertools.count())
    return next(name for name in names if not any(other.startswith(name) for other in taken))


def producers(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in model.graph.node for name in node.output if name}


def reads(node: onnx.NodeProto) -> set[str]:
    """A node's inputs, with what its subgraphs take from outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        inner = {info.name for info in graph.output}.union(*map(reads, graph.node))
        names |= inner - _defined_in(graph)
    return names - {""}


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def rename(model: onnx.ModelProto, new_name: Callable[[str], str]) -> None:
    for graph in all_graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = new_name(value.name)
        for weights in graph.initializer:
            weights.name = new_name(weights.name)
        for node in graph.node:
            node.input[:] = [name and new_name(name) for name in node.input]
            node.output[:] = [name and new_name(name) for name in node.output]


def redirect(model: onnx.ModelProto, sources: Mapping[str, str]) -> None:
    """Nodes that read one of these tensors read the other instead."""
    for node in all_nodes(model):
        node.input[:] = [sources.get(name, name) for name in node.input]


def keep_only(items: Any, wanted: Callable[[Any], bool]) -> None:
    """Filter a protobuf list without copying what stays."""
    for position in reversed(range(len(items))):
        if not wanted(items[position]):
            del items[position]


def set_outputs(model: onnx.ModelProto, outputs: Iterable[onnx.ValueInfoProto]) -> None:
    listed = [onnx.ValueInfoProto.FromString(info.SerializeToString()) for info in outputs]
    del model.graph.output[:]
    model.graph.output.extend(listed)


def ancestors(model: onnx.ModelProto, names: Iterable[str]) -> set[str]:
    """These tensors, and all that they are computed from."""
    made_by = producers(model)
    found: set[str] = set()
    open_names = list(names)
    while open_names:
        name = open_names.pop()
        if name not in found:
            found.add(name)
            open_names.extend(reads(made_by[name]) if name in made_by else ())
    return found


def prune(model: onnx.ModelProto, also: Iterable[str] = ()) -> None:
    """Drop what neither the outputs nor the tensors in `also` depend on. Inputs stay."""
    graph = model.graph
    needed = ancestors(model, [*(info.name for info in graph.output), *also])
    unused_weights = {tensor.name for tensor in graph.initializer} - needed
    keep_only(graph.node, lambda node: not needed.isdisjoint(node.output))
    keep_only(graph.initializer, lambda tensor: tensor.name in needed)
    keep_only(graph.input, lambda info: info.name not in unused_weights)
    keep_only(graph.value_info, lambda info: info.name in needed)


def sort_nodes(model: onnx.ModelProto) -> None:
    """Topologically, and otherwise in the order that they have."""
    nodes = list(model.graph.node)
    position_of = {name: i for i, node in enumerate(nodes) for name in node.output}
    sorter = graphlib.TopologicalSorter(
        {
            i: [position_of[n] for n in reads(node) if n in position_of]
            for i, node in enumerate(nodes)
        }
    )
    sorter.prepare()
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        position = heapq.heappop(ready)
        ordered.append(nodes[position])
        sorter.done(position)
    del model.graph.node[:]
    model.graph.node.extend(ordered)


def section(
    model: onnx.ModelProto, inputs: Mapping[str, TensorType], outputs: Iterable[str]
) -> onnx.ModelProto:
    """A copy that is fed `inputs` in place of computing them, and computes only `outputs`."""
    part = copy_of(model)
    graph = part.graph
    for node in graph.node:
        node.output[:] = [f"{name}/unused" if name in inputs else name for name in node.output]
    for listed in (graph.input, graph.initializer, graph.value_info):
        keep_only(listed, lambda named: named.name not in inputs)
    graph.input.extend(value_info(*item) for item in inputs.items())
    set_outputs(part, map(onnx.helper.make_empty_tensor_value_info, dict.fromkeys(outputs)))
    prune(part)
    read = {info.name for info in graph.output}.union(*map(reads, graph.node))
    keep_only(graph.input, lambda info: info.name in read)
    return part


def splice(host: onnx.ModelProto, piece: onnx.ModelProto) -> None:
    """Add the piece's nodes, which meet the host's by tensor name and are valid in its opset."""
    domains = {entry.domain for entry in host.opset_import} | {"", "ai.onnx"}
    host.opset_import.extend(entry for entry in piece.opset_import if entry.domain not in domains)
    # Before version 4, each constant had to be listed as an input too.
    host.ir_version = max(host.ir_version, 4)
    host.graph.node.extend(piece.graph.node)
    host.graph.initializer.extend(piece.graph.initializer)


def isolate(piece: onnx.ModelProto, prefix: str, shared: Mapping[str, str]) -> None:
    """Give a piece names that clash with nothing, except those that `shared` maps."""
    rename(piece, lambda name: shared.get(name, prefix + name))
    for position, node in enumerate(all_nodes(piece)):
        node.name = f"{prefix}{node.op_type}_{position}"


def opset_of(model: onnx.ModelProto) -> int:
    return max((e.version for e in model.opset_import if e.domain in ("", "ai.onnx")), default=1)


def raise_opset(model: onnx.ModelProto, version: int) -> None:
    if opset_of(model) >= version:
        return
    try:
        # The converter does not look into local functions.
        flat = onnx.inliner.inline_local_functions(model) if model.functions else model
        raised = onnx.version_converter.convert_version(flat, version)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise InputError(
            f"cannot raise the model from opset {opset_of(model)} to {version} ({error}): "
            f"export it with opset {version}, or use the plugin target"
        ) from error
    # What the converter inferred would go stale, and it names unknown axes in the outputs.
    for listed in ("value_info", "output"):
        raised.graph.ClearField(listed)
        getattr(raised.graph, listed).extend(getattr(flat.graph, listed))
    needed_ir = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    raised.ir_version = max(model.ir_version, needed_ir)
    model.CopyFrom(raised)


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _defined_in(graph: onnx.GraphProto) -> set[str]:
    listed = {value.name for value in graph.input} | {w.name for w in graph.initializer}
    return listed.union(*(node.output for node in graph.node))
