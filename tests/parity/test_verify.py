"""`verify` has to fail on every planted fault, and to excuse nothing but a close call."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import nmsfuse
from nmsfuse.exporters import rewrite as fusion
from nmsfuse.graph import edit
from nmsfuse.graph.builder import Builder
from nmsfuse.parity.comparator import compare
from nmsfuse.spec import Detections, Layout, Recipe
from tests.support.implementations import in_reference
from tests.support.paths import SAMPLE, SAMPLE_IMAGE
from tests.support.scenes import CHAIN, one_image, square


def altered(path, tensor, change):
    """The model, with `change(builder, tensor)` between that tensor and its readers."""
    model, builder = onnx.load(path), Builder("fault/")
    producer = edit.producers(model)[tensor]
    producer.output[list(producer.output).index(tensor)] = "before_fault"
    builder.op("Identity", change(builder, "before_fault"), name=tensor)
    edit.splice(model, builder.model({}))
    edit.sort_nodes(model)
    return model


def at_row(row, value, dtype):
    return (np.arange(300) == row).astype(dtype) * dtype(value)


@pytest.mark.parametrize("error", [0.001, -0.001])
@pytest.mark.parametrize("name", ["iou", "score"])
def test_a_threshold_that_is_off_by_a_thousandth(fused_sample, name, error):
    model = onnx.load(fused_sample)
    [attribute] = (
        a for node in model.graph.node if node.domain for a in node.attribute if a.name == name
    )
    attribute.f += error
    assert not nmsfuse.verify(model).ok


def test_the_same_in_the_onnx_target():
    fused = nmsfuse.export(nmsfuse.NMS(iou=0.4375), anchors=500, classes=2, batch=1)
    constants = [t for graph in edit.all_graphs(fused.proto.graph) for t in graph.initializer]
    thresholds = [
        t for t in constants if set(numpy_helper.to_array(t).ravel().tolist()) == {0.4375}
    ]
    assert thresholds
    for tensor in thresholds:
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor) + np.float32(0.001), tensor.name)
        )
    assert "is kept, and the reference does not keep it" in nmsfuse.verify(fused).problem


@pytest.mark.parametrize(
    ("tensor", "operator", "operand", "message"),
    [
        ("nmsfuse/nms_count", "Sub", np.int32([1]), "the padding of boxes is not clean"),
        ("num_dets", "Sub", np.int32([1]), "num_dets holds"),
        ("nmsfuse/nms_classes", "BitwiseXor", at_row(2, 1, np.int32), "row 2: "),
        ("det_classes", "BitwiseXor", at_row(2, 1, np.int32), "row 2: det_classes holds"),
        (
            "nmsfuse/nms_scores",
            "Add",
            at_row(299, 1e-6, np.float32),
            "row 299: the padding of scores",
        ),
        ("det_boxes", "Add", at_row(299, 1e-6, np.float32)[:, None], "row 299: det_boxes holds"),
        ("nmsfuse/nms_boxes", "Add", at_row(1, 0.05, np.float32)[:, None], "has box"),
    ],
)
def test_a_fault_in_an_output(fused_sample, tensor, operator, operand, message, cli):
    onnx.save(
        altered(fused_sample, tensor, lambda builder, x: builder.op(operator, x, operand)),
        "bad.onnx",
    )
    result = cli("verify", "bad.onnx", SAMPLE_IMAGE)
    assert result.status == 1
    assert any(
        line.startswith(str(SAMPLE_IMAGE)) and message in line for line in result.out.splitlines()
    )


def test_late_decoding_is_checked_against_the_models_own():
    fused = nmsfuse.attach(SAMPLE, target="plugin")
    head = fused.record.head
    shifted = replace(head, cells=tuple(replace(cells, offset=0.4) for cells in head.cells))
    nmsfuse.runtime.record.write_record(fused.proto, replace(fused.record, head=shifted))
    assert "late decoding is not the model's own" in nmsfuse.verify(fused.proto).problem


def test_attach_writes_nothing_when_its_check_fails(monkeypatch, cli, tmp_path):
    make = fusion.plugin_model
    monkeypatch.setattr(
        fusion, "plugin_model", lambda recipe, *rest: make(replace(recipe, iou=0.701), *rest)
    )
    result = cli("attach", SAMPLE, "-o", "out.onnx", "--target", "plugin")
    assert (result.status, list(tmp_path.iterdir())) == (1, [])
    assert "differs from the reference" in result.err


def outcome(tensors, engine_tensors=None, engine_iou=0.5, edit_rows=None, **parts):
    recipe, layout = Recipe(iou=0.5, max_det=4, **parts), Layout.plain(tensors["scores"].shape[2])
    found = in_reference(replace(recipe, iou=engine_iou), layout)(engine_tensors or tensors)
    if edit_rows:
        count, *columns = vars(found).values()
        found = Detections(
            count - (edit_rows[-2:] == [3, 3]), *(column[:, edit_rows] for column in columns)
        )
    return compare(recipe, layout, tensors, found, 0)


def test_each_kind_of_fault_is_named():
    chain = one_image(CHAIN[0], np.c_[CHAIN[1], [0, 0, 0]])
    assert outcome(chain) == (None, 0)
    assert (
        outcome(chain, edit_rows=[1, 2, 3, 3]).fault
        == "row 0: anchor 0, class 0, with score 0.9, is missing"
    )
    assert "comes first" in outcome(chain, edit_rows=[1, 0, 2, 3]).fault
    assert "listed twice" in outcome(chain, edit_rows=[0, 0, 2, 3]).fault
    swapped = one_image(CHAIN[0], np.c_[[0, 0, 0], CHAIN[1]])
    assert outcome(chain, swapped).fault == "row 0: anchor 0, class 1 should have class 0"


def test_a_close_call_is_followed_counted_and_all_after_it_must_match():
    boxes = [[0, 0, 10, 10], [0, 0, 10, 5.00002], [0, 0, 10, 4], square(50)]
    tensors = one_image(boxes, [0.9, 0.8, 0.7, 0.6])
    assert outcome(tensors, engine_iou=0.500003) == (None, 1)
    assert outcome(tensors, engine_iou=0.500003, edit_rows=[0, 1, 3, 3]).fault
    boxes[1][3] = 5.0002
    assert outcome(one_image(boxes, [0.9, 0.8, 0.7, 0.6]), engine_iou=0.50003).fault


@pytest.mark.parametrize("decay", ["none", "gaussian"])
def test_equal_scores_in_the_wrong_order_are_not_excused(decay):
    tensors = one_image([square(0), square(50)], [0.9, 0.9])
    assert "out of order" in outcome(tensors, edit_rows=[1, 0, 2, 3], decay=decay).fault


def test_a_saved_check_replays_with_no_torch(fused_sample, cli):
    assert cli("verify", fused_sample, SAMPLE_IMAGE, "--save", "check.zip").status == 0
    script = "import sys; sys.modules['torch'] = None; import nmsfuse.__main__"

    def without_torch(*arguments):
        return subprocess.run(
            [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=False
        )

    assert without_torch("verify", fused_sample, "--replay", "check.zip").stdout.startswith(
        "passed on cpu"
    )
    assert without_torch("detect", fused_sample, SAMPLE_IMAGE, "-o", "out").returncode == 0
    lacking = without_torch("verify", fused_sample)
    assert (lacking.returncode, 'pip install ".[cpu]"' in lacking.stderr) == (2, True)

    onnx.save(
        altered(fused_sample, "nmsfuse/nms_boxes", lambda builder, x: builder.op("Mul", x, 1.001)),
        "bad.onnx",
    )
    assert cli("verify", "bad.onnx", "--replay", "check.zip").status == 1
    assert cli("verify", "bad.onnx", "--save", "never.zip").status == 1
    assert cli("verify", fused_sample, "--replay", "never.zip").is_refusal("cannot read")
    nmsfuse.attach(SAMPLE, nmsfuse.NMS(iou=0.5), "other.onnx", target="plugin")
    assert cli("verify", "other.onnx", "--replay", "check.zip").is_refusal(
        "not saved for this model"
    )
