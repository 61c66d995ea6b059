"""Whose fault it is when an engine fails."""

import onnx
import onnxruntime
import pytest

from tests.support import toys
from tests.support.paths import SAMPLE, SAMPLE_IMAGE


@pytest.mark.parametrize("step", ["__init__", "run"])
@pytest.mark.parametrize("command", [["verify"], ["detect", SAMPLE_IMAGE, "-o", "out"]])
def test_an_engines_own_failure_is_not_bad_input(cli, fused_sample, monkeypatch, step, command):
    def fail(*_, **__):
        raise RuntimeError("Failed to allocate memory\nfor the requested buffer")

    monkeypatch.setattr(onnxruntime.InferenceSession, step, fail)
    result = cli(command[0], fused_sample, *command[1:])
    assert (result.status, result.err.count("\n")) == (3, 1)
    assert "the cpu engine failed: Failed to allocate memory for the" in result.err


def test_a_model_that_is_not_valid_is_bad_input(cli):
    model = toys.yolov8()
    model.graph.node[2].attribute[0].i = onnx.TensorProto.INT32
    onnx.save(model, "bad.onnx")
    assert cli("inspect", "bad.onnx").is_refusal("bad.onnx is not valid ONNX")


def test_attach_opens_and_runs_the_detector_once_before_its_check(monkeypatch):
    import nmsfuse.runtime.attach as module

    opened, create = [], onnxruntime.InferenceSession.__init__

    def counted(session, content, *arguments, **options):
        opened.append([node.op_type for node in onnx.load_from_string(content).graph.node])
        create(session, content, *arguments, **options)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", counted)
    monkeypatch.setattr(module, "checked", lambda fused, _: fused)
    fused = module.attach(SAMPLE, target="plugin")
    module.attach(fused, target="plugin")
    assert fused.record.original.decoder is not None
    assert sum(operators.count("Conv") > 1 for operators in opened) == 2
