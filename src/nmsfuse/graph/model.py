"""A model and where it came from: loading and saving, with weights that may lie beside it."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError
from onnx import external_data_helper as external

from nmsfuse import files
from nmsfuse.errors import InputError
from nmsfuse.graph import edit, query, surgeon
from nmsfuse.spec import TensorType

# Below this, weights are read into the model, which is then one file. Protobuf's limit is 2 GiB.
_EMBED_BYTES = 2**30
# Engines need small tensors, such as shapes, to be at hand.
_SMALL_BYTES = 2**12
_PAGE = 2**12


@dataclass(frozen=True)
class Model:
    proto: onnx.ModelProto
    sources: tuple[Path, ...] = ()  # the model's file, then those of its weights

    @classmethod
    def load(cls, source: "files.PathLike | onnx.ModelProto | Model") -> "Model":
        """A copy that may be edited. Loading runs no code and reads nothing outside the folder."""
        if isinstance(source, Model):
            files.note_inputs(source.sources)
            return source.with_proto(copy.deepcopy(source.proto))
        if isinstance(source, onnx.ModelProto):
            if any(_external_tensors(source)):
                raise InputError("this model's weights are in other files: pass its path")
            return cls(copy.deepcopy(source))
        path = Path(source)
        proto = _parse(path)
        tensors = list(_external_tensors(proto))
        weights = dict.fromkeys(_weights_file(tensor, path) for tensor in tensors)
        files.note_inputs([path, *weights])
        embeds_all = sum(file.stat().st_size for file in weights) < _EMBED_BYTES
        for tensor in tensors:
            if embeds_all or 0 < (external.ExternalDataInfo(tensor).length or 0) < _SMALL_BYTES:
                _embed(tensor, path)
        return cls(proto, (path, *weights))

    @property
    def name(self) -> str:
        return str(self.sources[0]) if self.sources else "this model"

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.proto.metadata_props}

    def set_metadata(self, key: str, value: str | None) -> None:
        """None removes the entry."""
        entries = self.metadata | {key: value}
        onnx.helper.set_model_props(self.proto, {k: v for k, v in entries.items() if v is not None})

    @property
    def weights_folder(self) -> Path | None:
        """Set if some weights were too large to be read into the model."""
        return self.sources[0].parent if any(_external_tensors(self.proto)) else None

    def with_proto(self, proto: onnx.ModelProto) -> "Model":
        return replace(self, proto=proto)

    def graph(self) -> gs.Graph:
        """A graph to edit, which `with_graph` turns into a new model."""
        return surgeon.to_graph(self.proto)

    def with_graph(self, graph: gs.Graph) -> "Model":
        return self.with_proto(surgeon.to_proto(graph, like=self.proto))

    def section(
        self, outputs: Iterable[str], inputs: Mapping[str, TensorType] | None = None
    ) -> "Model":
        """The part that computes these tensors, wherever they lie, from `inputs` on."""
        graph = self.graph()
        edit.cut(graph, inputs or {}, outputs)
        return self.with_graph(graph)

    @files.protecting_inputs
    def save(self, path: files.PathLike) -> None:
        """Whole or not at all. Large weights go to PATH.data."""
        path = Path(path)
        files.note_inputs(self.sources)
        if self.weights_folder is None:
            return files.write(path, self.proto.SerializeToString(), "a model")
        data_path = path.with_name(path.name + ".data")
        proto = copy.deepcopy(self.proto)
        with files.replacing(path, "a model") as model_file, files.replacing(data_path) as data:
            for tensor in _external_tensors(proto):
                loaded = onnx.TensorProto()
                loaded.CopyFrom(tensor)
                _embed(loaded, self.sources[0])
                data.write(bytes(-data.tell() % _PAGE))
                place = {"location": data_path.name, "offset": data.tell()}
                place["length"] = data.write(loaded.raw_data)
                del tensor.external_data[:]
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
            model_file.write(proto.SerializeToString())
        return None


def _parse(path: Path) -> onnx.ModelProto:
    remedy = "export the detector to ONNX, or copy the file again"
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise InputError(f"{path} is not an ONNX model, or is cut short: {remedy}") from error
    if not proto.graph.output or not proto.opset_import:
        raise InputError(f"{path} is empty or cut short: {remedy}")
    return proto


def _external_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    tensors = [tensor for graph in query.all_graphs(proto.graph) for tensor in graph.initializer]
    for node in query.all_nodes(proto):
        tensors += [tensor for entry in node.attribute for tensor in (entry.t, *entry.tensors)]
    return filter(external.uses_external_data, tensors)


def _weights_file(tensor: onnx.TensorProto, model_path: Path) -> Path:
    location = next((e.value for e in tensor.external_data if e.key == "location"), "")
    file = (model_path.parent / location).resolve()
    if not file.is_relative_to(model_path.parent.resolve()):
        raise InputError(
            f"{model_path} refers to weights outside its folder, {location!r}: "
            "save the model with its weights beside it"
        )
    if not file.is_file():
        raise InputError(f"{model_path} needs its weights file {location!r}: put it beside it")
    return file


def _embed(tensor: onnx.TensorProto, model_path: Path) -> None:
    try:
        external.load_external_data_for_tensor(tensor, str(model_path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"cannot read the weights of {model_path}: {error}") from error
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
