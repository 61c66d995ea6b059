"""What Triton and DeepStream are given."""

import configparser
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from PIL import Image
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import np_to_triton_dtype

import nmsfuse
from nmsfuse.backends.engines import open_engine
from nmsfuse.graph.model import Model
from nmsfuse.graph.tensors import inputs_of, outputs_of
from tests.support import graphs, toys
from tests.support.paths import SAMPLE, SAMPLE_IMAGE, built


def served(folder="repository/detector"):
    """The config by Triton's own schema, once it is known to describe the graph."""
    config = text_format.Parse(
        Path(folder, "config.pbtxt").read_text(), model_config_pb2.ModelConfig()
    )
    model = onnx.load(Path(folder, "1", "model.onnx"))
    for listed, tensors in ((config.input, inputs_of(model)), (config.output, outputs_of(model))):
        assert [entry.name for entry in listed] == list(tensors)
        for entry, (dtype, shape) in zip(listed, tensors.values(), strict=True):
            assert model_config_pb2.DataType.Name(entry.data_type) == "TYPE_" + np_to_triton_dtype(
                np.dtype(dtype)
            )
            assert [-1] * bool(config.max_batch_size) + list(entry.dims) == [
                s if isinstance(s, int) else -1 for s in shape
            ]
    return config


def test_triton_batches_a_model_that_allows_it_and_gets_the_library(cli):
    nmsfuse.attach(SAMPLE, output="fused.onnx", target="plugin", runtime_thresholds=True)
    assert cli("triton", "fused.onnx", "-o", "repository").status == 0
    config = served()
    assert (config.backend, config.max_batch_size, config.HasField("dynamic_batching")) == (
        "onnxruntime",
        8,
        True,
    )
    [library] = config.model_operations.op_library_filename
    assert Path(library.replace("/models", "repository")).is_file()
    assert cli("triton", "fused.onnx", "-o", "repository").is_refusal("exists already")
    assert cli("triton", "fused.onnx", "-o", "repository", "--name", "../up").is_refusal(
        "cannot name"
    )


def test_triton_with_a_fixed_batch_and_an_odd_tensor_name(cli):
    model = graphs.renamed(toys.yolov8(), {"images": 'in"put\\ }\n#é'})
    nmsfuse.attach(model, output="fused.onnx", target="plugin")
    assert cli("triton", "fused.onnx", "-o", "repository").status == 0
    assert (served().max_batch_size, served().HasField("dynamic_batching")) == (0, False)


def test_triton_on_tensorrt_names_the_build_and_the_plugin(cli, fused_sample):
    built("dev/plugins/libnmsfuse_tensorrt.so")
    result = cli(
        "triton", fused_sample, "-o", "repository", "--backend", "tensorrt", "--max-batch", 4
    )
    assert served().backend == "tensorrt"
    assert "-o repository/detector/1/model.plan --batch 1,4" in result.out
    assert "--backend-config=tensorrt,plugins=/models/detector/libnmsfuse_tensorrt.so" in result.out


@pytest.mark.parametrize(
    ("format", "parser"),
    [("packed", "NvDsInferParseYolo"), ("tensors", "NvDsInferParseCustomEfficientNMS")],
)
def test_deepstreams_preprocessing_gives_the_same_detections(cli, format, parser):
    built("dev/plugins/libnmsfuse_tensorrt.so")
    preprocess = {"color": "bgr", "mean": (9, 5, 1), "std": (255, 240, 230), "fit": "top-left"}
    fused = nmsfuse.attach(
        SAMPLE, output="fused.onnx", target="plugin", format=format, preprocess=preprocess
    )
    assert parser in cli("deepstream", "fused.onnx", "-o", "out").out
    config = configparser.ConfigParser()
    config.read("out/config_infer_primary.txt")
    keys = (
        "cluster-mode",
        "parse-bbox-func-name",
        "model-color-format",
        "maintain-aspect-ratio",
        "symmetric-padding",
    )
    assert [config["property"][key] for key in keys] == ["4", parser, "1", "1", "0"]
    assert (
        Path("out", config["property"]["labelfile-path"]).read_text() == "disc\nsquare\ntriangle\n"
    )

    image = Image.open(SAMPLE_IMAGE).resize((320, 320))
    offsets = np.array(config["property"]["offsets"].split(";"), float)
    pixels = float(config["property"]["net-scale-factor"]) * (
        np.asarray(image)[..., ::-1] - offsets
    )
    run = open_engine(Model.load(Path("out", config["property"]["onnx-file"])))
    got, expected = (
        run({"images": np.float32(pixels.transpose(2, 0, 1)[None])}),
        toys.run(fused, image),
    )
    for name, values in expected.items():
        np.testing.assert_allclose(got[name], values, atol=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"indices": True}, "no further outputs"),
        ({"runtime_thresholds": True}, "only input"),
        ({"class_names": ["a", "b;c", "d"]}, "cannot hold 'b;c'"),
    ],
)
def test_what_deepstream_would_misread_is_refused(cli, options, message):
    nmsfuse.attach(SAMPLE, output="fused.onnx", target="plugin", **options)
    assert cli("deepstream", "fused.onnx", "-o", "out").is_refusal(message)
    assert not Path("out").exists()
