"""`nmsfuse build`, with TensorRT-RTX as the builder."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto
from PIL import Image

import nmsfuse
from nmsfuse.exporters.fused import load_fused
from nmsfuse.graph.precision import in_half
from tests.support import toys
from tests.support.paths import SAMPLE, SAMPLE_IMAGE, built
from tests.support.tensorrt_rtx import assert_builds


def test_the_plugin_is_embedded_unless_asked_not_to(fused_sample, tmp_path):
    library = built("dev/plugins/libnmsfuse_tensorrt.so").stat().st_size
    options = ("--batch", "1,2,8", "--half", "--timing-cache", tmp_path / "cache")
    with_it = assert_builds(load_fused(fused_sample), tmp_path, *options)
    without = assert_builds(load_fused(fused_sample), tmp_path, *options, "--no-embed-plugin")
    assert len(with_it) - len(without) > library // 2


def test_half_lowers_every_convolution_and_none_of_the_nms():
    fused, image = (
        nmsfuse.attach(SAMPLE, target="plugin", late_decode=False),
        Image.open(SAMPLE_IMAGE),
    )
    expected = toys.run(fused, image)
    model = in_half(fused.model, skips=lambda node: node.name.startswith(fused.record.prefix))
    fused = replace(fused, model=model)
    for node in fused.proto.graph.node:
        if node.op_type in ("Conv", "Softmax", "FusedNMS"):
            assert node.input[0].endswith("/float16") == (node.op_type == "Conv")
    # Only the weights, the image and the raw head outputs are cast.
    weights = {tensor.name for tensor in fused.proto.graph.initializer}
    casts = [
        n
        for n in fused.proto.graph.node
        if n.op_type == "Cast" and n.attribute[0].i == TensorProto.FLOAT16
    ]
    assert [node.input[0] for node in casts if node.input[0] not in weights] == ["images"]
    lowered = toys.run(fused, image)
    assert abs(lowered["num_dets"] - expected["num_dets"]) <= 1
    np.testing.assert_allclose(
        np.sort(lowered["det_scores"][0, :5]), np.sort(expected["det_scores"][0, :5]), atol=0.01
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size", "640"], "size is fixed"),
        (["--batch", "8,1"], "smallest to the largest"),
        ([], 'pip install ".[tensorrt]"'),
    ],
)
def test_what_cannot_be_built_leaves_no_file(cli, fused_sample, options, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert cli("build", fused_sample, "-o", "model.plan", *options).is_refusal(message)
    assert not list(Path().iterdir())
