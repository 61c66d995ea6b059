"""`verify` on a built engine. No TensorRT here can run one, so ONNX Runtime stands in for it."""

import shutil
from pathlib import Path

import pytest

import nmsfuse
from nmsfuse.backends.engines import open_engine
from nmsfuse.exporters.fused import load_fused
from nmsfuse.graph.model import Model
from nmsfuse.graph.precision import in_half
from nmsfuse.parity import shipped
from tests.support.graphs import altered
from tests.support.paths import SAMPLE, SAMPLE_IMAGE
from tests.support.tensorrt_rtx import assert_builds, python_with_rtx

PROFILE = {"images": tuple((batch, 3, 320, 320) for batch in (2, 3, 5))}


@pytest.fixture
def batches(monkeypatch):
    """An "engine" is now an ONNX file under another name. Gives the batches that it was run at."""
    seen = []

    def stand_in(path, *_, **__):
        run = open_engine(Model.load(path))
        return (lambda feeds: seen.append(len(feeds["images"])) or run(feeds)), PROFILE

    monkeypatch.setattr(shipped, "open_engine_file", stand_in)
    return seen


def test_an_engine_is_compared_end_to_end_within_its_profile(cli, fused_sample, batches):
    half = in_half(Model.load(fused_sample), skips=lambda node: node.name.startswith("nmsfuse/"))
    Path("right.plan").write_bytes(half.proto.SerializeToString())
    result = cli("verify", "right.plan", SAMPLE_IMAGE, "--original", fused_sample)
    assert result.out.startswith("passed on tensorrt")
    assert "there was no exact replay" in result.out
    assert set(batches) == {2, 3, 5}

    wrong = altered(fused_sample, "det_boxes", lambda builder, x: builder.op("Mul", x, 1.05))
    Path("wrong.plan").write_bytes(wrong.SerializeToString())
    assert cli("verify", "wrong.plan", SAMPLE_IMAGE, "--original", fused_sample).status == 1


@pytest.mark.usefixtures("batches")
def test_an_engine_needs_its_model_and_images_with_objects(cli):
    nmsfuse.attach(SAMPLE, nmsfuse.NMS(score=0.999), "fused.onnx", target="plugin")
    shutil.copy("fused.onnx", "model.plan")
    assert cli("verify", "model.plan").is_refusal("--original")
    assert cli("verify", "model.plan", "--original", SAMPLE).is_refusal("fused model")
    result = cli("verify", "model.plan", "--original", "fused.onnx")
    assert (result.status, "no detection was compared" in result.out) == (1, True)


def test_a_real_engine_with_no_gpu_is_an_engine_failure(fused_sample, tmp_path):
    assert_builds(load_fused(fused_sample), tmp_path)
    arguments = "verify", tmp_path / "model.plan", SAMPLE_IMAGE, "--original", fused_sample
    result = python_with_rtx("-m", "nmsfuse", *arguments)
    # Where there is a GPU, it runs.
    assert result.returncode == (0 if "passed on" in result.stdout else 3), result.stderr
    assert "Traceback" not in result.stderr
