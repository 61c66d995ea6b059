"""What a fused file says about itself, so that later commands need only the file."""

import base64
import functools
import json
import zlib
from dataclasses import dataclass

import onnx
import pydantic

from nmsfuse import files
from nmsfuse.choices import Target
from nmsfuse.errors import InputError
from nmsfuse.exporters.post_nms import Output
from nmsfuse.exporters.pre_nms import Frame
from nmsfuse.graph import edit
from nmsfuse.graph.model import Model
from nmsfuse.spec import Layout, Recipe, Settings, TensorType
from nmsfuse.spec.head import Head

KEY = "nmsfuse"
# Raise this, and convert older records in `read_record`, when a field changes its meaning.
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Original:
    """What `attach` took away, and puts back when it attaches again."""

    head: Head
    outputs: dict[str, TensorType]  # all of the model's, in order; empty if a node was replaced
    decoder: str | None = None  # the nodes that late decoding dropped, as a packed model
    end2end: str | None = None  # that metadata entry
    settings: Settings | None = None  # those of the node that was replaced


@dataclass(frozen=True)
class Record:
    method: str
    recipe: Recipe
    target: Target
    head: Head  # the one that the NMS reads, which may lie before the original's decoding
    layout: Layout  # the NMS's own inputs
    frame: Frame
    class_names: tuple[str, ...]
    prefix: str  # of every name that was added
    outputs: tuple[Output, ...]
    original: Original
    unroll: int | None = None
    format_version: int = FORMAT_VERSION

    def name_of(self, label: int) -> str:
        return self.class_names[label] if label < len(self.class_names) else str(label)


@dataclass(frozen=True)
class Fused:
    """A model with NMS. `notes` say what was recognised and done."""

    model: Model
    record: Record
    notes: tuple[str, ...] = ()

    @property
    def proto(self) -> onnx.ModelProto:
        return self.model.proto

    def save(self, path: files.PathLike) -> None:
        """Whole or not at all, and never over the file that it was made from."""
        self.model.save(path)


ModelSource = files.PathLike | onnx.ModelProto | Fused


def load_model(source: ModelSource) -> Model:
    return Model.load(source.model if isinstance(source, Fused) else source)


def load_fused(source: ModelSource) -> Fused:
    model = load_model(source)
    record = read_record(model.proto)
    if record is None:
        name = model.sources[0] if model.sources else "this model"
        raise InputError(f"{name} has no NMS from nmsfuse: run nmsfuse attach on it first")
    return Fused(model, record)


def read_record(proto: onnx.ModelProto) -> Record | None:
    text = edit.metadata_of(proto).get(KEY)
    if text is None:
        return None
    try:
        version = json.loads(text)["format_version"]
        record = _adapter().validate_json(text) if version <= FORMAT_VERSION else None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            "the model's nmsfuse metadata is damaged: attach to the original detector again"
        ) from error
    if record is None:
        raise InputError(
            f"the model has format {version}, from a newer nmsfuse: upgrade to read it"
        )
    return record


def write_record(proto: onnx.ModelProto, record: Record) -> None:
    set_metadata(proto, KEY, _adapter().dump_json(record).decode())


def set_metadata(proto: onnx.ModelProto, key: str, value: str | None) -> None:
    edit.keep_only(proto.metadata_props, lambda entry: entry.key != key)
    if value is not None:
        proto.metadata_props.add(key=key, value=value)


def pack(proto: onnx.ModelProto) -> str:
    return base64.b64encode(zlib.compress(proto.SerializeToString())).decode()


def unpack(text: str) -> onnx.ModelProto:
    return Model.load(onnx.ModelProto.FromString(zlib.decompress(base64.b64decode(text)))).proto


@functools.cache
def _adapter() -> pydantic.TypeAdapter[Record]:
    return pydantic.TypeAdapter(Record)
