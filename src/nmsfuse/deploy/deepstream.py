"""The model, inference config and labels for DeepStream's nvinfer, with an existing parser."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from nmsfuse import files
from nmsfuse.backends.libraries import library_path
from nmsfuse.deploy.setup import Setup
from nmsfuse.errors import InputError
from nmsfuse.exporters.fused import Fused, ModelSource, load_fused, write_record
from nmsfuse.graph import edit, query
from nmsfuse.graph.builder import Builder
from nmsfuse.graph.model import Model
from nmsfuse.graph.tensors import inputs_of

# For each set of outputs: the parser's function, a name for its library, and where it comes from.
_PARSERS = {
    ("packed",): (
        "NvDsInferParseYolo",
        "libnvdsinfer_custom_impl_Yolo.so",
        "marcoslucianops/DeepStream-Yolo",
    ),
    ("count", "boxes", "scores", "classes"): (
        "NvDsInferParseCustomEfficientNMS",
        "libnvds_parser_efficientnms.so",
        "a project that deploys EfficientNMS",
    ),
}


def write_deepstream(
    fused: ModelSource, folder: files.PathLike, *, batch: int = 1, parser_library: str | None = None
) -> Setup:
    """`folder` must be new or empty. `parser_library` is where the parser will be on the device."""
    loaded, path = load_fused(fused), Path(folder)
    record = loaded.record
    function, library, publisher = _parser_for(loaded)
    labels = [record.name_of(label) for label in range(record.layout.classes)]
    for text in (*labels, parser_library or library):
        if re.search(r"[;\x00-\x1f]", text) or not text.strip():
            raise InputError(f"DeepStream's files cannot hold {text!r}: attach with other --names")
    plugin = Path(library_path("tensorrt")) if record.target == "plugin" else None
    properties = {
        "onnx-file": "model.onnx",
        "labelfile-path": "labels.txt",
        "num-detected-classes": len(labels),
        "gie-unique-id": 1,
        "network-type": 0,
        "network-mode": 0,
        **_input_properties(loaded, batch),
        "cluster-mode": 4,
        "parse-bbox-func-name": function,
        "custom-lib-path": (parser_library or library).replace("\\", "\\\\"),
    }
    lines = ["[property]", *(f"{key}={value}" for key, value in properties.items())]
    # The graph has applied every threshold. This one only drops the padding.
    lines += ["", "[class-attrs-all]", "pre-cluster-threshold=1e-9"]

    with files.new_folder(path) as draft:
        _with_one_scale(loaded).save(draft / "model.onnx")
        files.write(draft / "config_infer_primary.txt", "\n".join(lines) + "\n")
        files.write(draft / "labels.txt", "\n".join(labels) + "\n")
        if plugin:
            files.write(draft / plugin.name, plugin.read_bytes())

    notes = [f"build the parser {function} from {publisher}, as {parser_library or library}"]
    preprocess = record.head.preprocess
    if preprocess.fit != "stretch" and preprocess.pad:
        notes.append(
            f"DeepStream pads with black, and this family is trained with {preprocess.pad}"
        )
    preload = ["env", f"LD_PRELOAD={path / plugin.name}"] if plugin else []
    return Setup.of(path, [[*preload, "deepstream-app", "-c", "YOUR_APP_CONFIG"]], notes)


def _parser_for(fused: Fused) -> tuple[str, str, str]:
    record, graph = fused.record, fused.proto.graph
    if record.head.geometry != "box" or list(inputs_of(fused.proto)) != [record.input_spec.image]:
        raise InputError(
            "DeepStream needs axis-aligned boxes, and an image as the model's only input"
        )
    contents = tuple(output.content for output in record.outputs)
    types = {output.dtype for output in record.outputs}
    is_plain = record.head.task == "detect" and len(graph.output) == len(contents)
    if contents not in _PARSERS or not is_plain or not types <= {"float32", "int32"}:
        raise InputError(
            "DeepStream's parsers read exactly the four float32 and int32 outputs of a plain "
            "detector, or one packed output: attach again with no further outputs"
        )
    return _PARSERS[contents]


def _input_properties(fused: Fused, batch: int) -> dict[str, object]:
    spec, how = fused.record.input_spec, fused.record.head.preprocess
    assert spec.image
    assert spec.size
    dtype, shape = inputs_of(fused.proto)[spec.image]
    if batch < 1 or (isinstance(shape[0], int) and batch not in (1, shape[0])):
        raise InputError(f"the model's batch is {shape[0]}, so it cannot be {batch}")
    if dtype != "float32":
        raise InputError(f"DeepStream is set up for a float32 input, not {dtype}: export it so")
    channels = _channels(fused)
    return {
        "batch-size": shape[0] if isinstance(shape[0], int) else batch,
        "infer-dims": f"{channels};{spec.size[0]};{spec.size[1]}",
        "network-input-order": int(spec.channels_last),
        "model-color-format": 2 if channels == 1 else int(how.color == "bgr"),
        "net-scale-factor": 1 / how.std[0],
        "offsets": ";".join(map(str, how.mean[:channels])),
        "maintain-aspect-ratio": int(how.fit != "stretch"),
        "symmetric-padding": int(how.fit == "center"),
    }


def _channels(fused: Fused) -> int:
    spec = fused.record.input_spec
    shape = inputs_of(fused.proto)[str(spec.image)].shape
    return 1 if shape[3 if spec.channels_last else 1] == 1 else 3


def _with_one_scale(fused: Fused) -> Model:
    """nvinfer has one scale for all channels, so the deployed copy makes up the difference."""
    record, how = fused.record, fused.record.head.preprocess
    if len(set(how.std[: _channels(fused)])) == 1:
        return fused.model
    spec, factors = record.input_spec, np.array(how.std[0] / np.array(how.std), np.float32)
    builder = Builder(query.unused_name(fused.proto, "channel_scale/"))
    factors = factors if spec.channels_last else factors[:, None, None]
    scaled, graph = builder.op("Mul", str(spec.image), factors), fused.model.graph()
    edit.redirect(graph.inputs[0], builder.tensor(scaled))
    edit.splice(graph, builder.graph, first=True)
    model, how = fused.model.with_graph(graph), replace(how, std=(how.std[0],) * 3)
    original = replace(record.original, head=replace(record.original.head, preprocess=how))
    write_record(
        model, replace(record, head=replace(record.head, preprocess=how), original=original)
    )
    return model
