"""The list functions under PyTorch's tracers, compilers and exporters."""

import io
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision

import nmsfuse
from benchmarks.scenes import crowd
from nmsfuse import NMS
from tests.support.scenes import CHAIN, hard_scene

pytestmark = pytest.mark.slow

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class AxisAligned(torch.nn.Module):
    """The last call has an input whose length depends on the data, as in a real detector."""

    def forward(self, boxes, scores, groups):
        confident = scores > 0.5
        return (
            nmsfuse.nms(boxes, scores, 0.5),
            nmsfuse.batched_nms(boxes, scores, groups, iou_threshold=0.25),
            nmsfuse.batched_nms(boxes[confident], scores[confident], groups[confident], 0.5)[:9],
        )


class Rotated(torch.nn.Module):
    def forward(self, boxes, scores, groups):
        sizes = boxes[:, 2:] - boxes[:, :2]
        rotated = torch.cat([boxes[:, :2] + sizes / 2, sizes, sizes[:, :1] * 0], dim=1)
        return (
            nmsfuse.nms_rotated(rotated, scores, 0.5),
            nmsfuse.nms_rotated(rotated, scores, 0.25, groups),
        )


def inputs(size):
    boxes, scores = map(torch.from_numpy, crowd(size, size))
    return boxes, scores, torch.arange(size) % 3


def in_torchvision(boxes, scores, groups):
    confident, ops = scores > 0.5, torchvision.ops
    return (
        ops.nms(boxes, scores, 0.5),
        ops.batched_nms(boxes, scores, groups, 0.25),
        ops.batched_nms(boxes[confident], scores[confident], groups[confident], 0.5)[:9],
    )


def as_lists(results):
    return [result.tolist() for result in results]


def reloaded(scripted):
    return torch.jit.load(io.BytesIO(scripted.save_to_buffer()))


def exported(module, example):
    shapes = ({0: torch.export.Dim.DYNAMIC},) * 3
    return torch.export.export(module, example, dynamic_shapes=shapes)


CAPTURES = {
    "trace": lambda module: reloaded(torch.jit.trace(module, inputs(50))),
    "script": lambda module: reloaded(torch.jit.script(module)),
    "export": lambda module: exported(module, inputs(50)).module(),
    "compile": lambda module: torch.compile(module, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("module", [AxisAligned, Rotated])
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_captured_call_computes_other_inputs(capture, module):
    run = CAPTURES[capture](module())
    for size in (50, 300, 7):
        found = as_lists(run(*inputs(size)))
        assert len(found) >= 2
        assert found == as_lists(in_torchvision(*inputs(size)))[: len(found)]


def test_inductor_compiles_a_call():
    run, (boxes, scores, _) = torch.compile(nmsfuse.nms, fullgraph=True), inputs(200)
    for given in (scores, -scores):
        assert run(boxes, given, 0.5).equal(torchvision.ops.nms(boxes, given, 0.5))


def test_a_called_nms_refuses_to_be_traced():
    with pytest.raises(nmsfuse.InputError, match="as a constant: use NMSModule"):
        torch.jit.trace(lambda boxes, scores: NMS()(boxes, scores).indices, inputs(9)[:2])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_with_constant_boxes_follows_the_scores():
    boxes = np.float32(CHAIN[0])
    run = torch.jit.trace(lambda scores: nmsfuse.nms(boxes, scores, 0.5), torch.tensor(CHAIN[1]))
    assert run(torch.tensor([0.0, 1, 0])).tolist() == [1]


def in_onnxruntime(module, example, route):
    names, file = ["boxes", "scores", "groups"], io.BytesIO()
    if route in ("dynamo", "exported program"):
        shapes = ({0: torch.export.Dim.DYNAMIC},) * 3
        source = module.eval() if route == "dynamo" else exported(module, example)
        program = torch.onnx.export(source, example, dynamic_shapes=shapes, verbose=False)
        file.write(program.model_proto.SerializeToString())
    else:
        torch.onnx.export(
            torch.jit.script(module) if route == "scripted" else module,
            example,
            file,
            dynamo=False,
            opset_version=11 if route == "traced, opset 11" else None,
            input_names=names,
            dynamic_axes={name: {0: "boxes"} for name in names},
        )
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda *given: session.run(
        None, {name: tensor.numpy() for name, tensor in zip(names, given, strict=True)}
    )


@pytest.mark.parametrize(
    "route", ["dynamo", "exported program", "traced", "traced, opset 11", "scripted"]
)
def test_onnx_follows_the_contract(route):
    run = in_onnxruntime(AxisAligned(), inputs(50), route)
    for size in (300, 1, 0):
        assert as_lists(run(*inputs(size))) == as_lists(in_torchvision(*inputs(size)))
    # torchvision specifies neither ties nor junk, so here the eager call is the oracle.
    for seed in range(6):
        scene = hard_scene(NMS().recipe(1), seed, 400, classes=1)
        boxes, scores = (torch.from_numpy(values[0]) for values in scene.values())
        groups = torch.tensor([-5, 2**40, 2**40 + 1])[torch.arange(400) % 3]
        given = boxes, scores[:, 0] * 2 - 1, groups
        assert as_lists(run(*given)) == as_lists(AxisAligned()(*given))


@pytest.mark.parametrize("route", ["dynamo", "traced"])
def test_onnx_takes_half_boxes_float64_scores_and_float_groups(route):
    def converted(boxes, scores, groups):
        return boxes.half(), 1 + scores.double() * 1e-9, groups / 2

    run, given = in_onnxruntime(AxisAligned(), converted(*inputs(50)), route), inputs(200)
    assert as_lists(run(*converted(*given))) == as_lists(AxisAligned()(*converted(*given)))


@pytest.mark.parametrize("route", ["dynamo", "traced", "scripted"])
def test_what_onnx_cannot_compute_is_refused_with_the_remedy(route):
    errors = (nmsfuse.InputError, torch.onnx.OnnxExporterError)
    boxes, *rest = inputs(50)
    with pytest.raises(errors, match=r"no operator for nms_rotated: export nmsfuse\.NMSModule"):
        in_onnxruntime(Rotated(), (boxes, *rest), route)
    with pytest.raises(errors, match=r"would round these torch\.float64 boxes"):
        in_onnxruntime(AxisAligned(), (boxes.double(), *rest), route)


@pytest.mark.parametrize(
    ("first", "capture"),
    [
        ("nmsfuse.nms([[0, 0, 1, 1]], [1], 0.5)", "torch.jit.trace(run, (boxes, scores))"),
        ("nmsfuse.nms([[0, 0, 1, 1]], [1], 0.5)", "torch.jit.script(run)"),
        ("nmsfuse.nms", "torch.compile(run, fullgraph=True, backend='eager')"),
        ("", "torch.compile(run, fullgraph=True, backend='eager')"),
        ("import torch; nmsfuse.nms", "lambda b, s: torch.ops.nmsfuse.nms(b, s, 0.5)"),
    ],
)
def test_torch_may_be_imported_before_or_after(first, capture, tmp_path):
    script = f"""
import nmsfuse
{first}
import torch
def run(boxes, scores):
    return nmsfuse.nms(boxes, scores, 0.5)
boxes, scores = torch.tensor({CHAIN[0]}).float(), torch.tensor({CHAIN[1]})
captured = {capture}
print(captured(boxes, scores).tolist(), captured(boxes, scores.roll(1)).tolist())"""
    (tmp_path / "user.py").write_text(script)
    result = subprocess.run(
        [sys.executable, tmp_path / "user.py"], capture_output=True, text=True, check=False
    )
    assert result.stdout == "[0, 2] [1]\n", result.stderr
