"""`verify` has to fail on every planted fault, and to pass every right file."""

import copy
import logging
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import nmsfuse
from nmsfuse import NMS
from nmsfuse.exporters import plan, rewrite
from nmsfuse.graph import query
from nmsfuse.graph.model import Model
from nmsfuse.graph.precision import in_half
from nmsfuse.parity import runs
from nmsfuse.parity import verify as module
from nmsfuse.spec import METHODS
from tests.heads.test_heads import RECOGNISED
from tests.support.graphs import altered
from tests.support.optimisers import by_onnxruntime, by_onnxslim
from tests.support.paths import SAMPLE, SAMPLE_IMAGE
from tests.support.toys import toy
from tests.support.yolo import yolo


def at_row(row, value, dtype):
    return (np.arange(300) == row).astype(dtype) * dtype(value)


def scale(tensor, factor):
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(values * values.dtype.type(factor), tensor.name))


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
    fused = nmsfuse.export(NMS(iou=0.4375), anchors=500, classes=2, batch=1)
    constants = [t for graph in query.all_graphs(fused.proto.graph) for t in graph.initializer]
    thresholds = [
        t for t in constants if set(numpy_helper.to_array(t).ravel().tolist()) == {0.4375}
    ]
    assert thresholds
    for tensor in thresholds:
        scale(tensor, 0.4385 / 0.4375)
    assert "is kept, and the reference does not keep it" in nmsfuse.verify(fused).problem


@pytest.mark.parametrize(
    ("tensor", "operator", "operand", "message"),
    [
        ("num_dets", "Sub", np.int32([1]), "the padding of det_boxes is not clean"),
        ("det_classes", "BitwiseXor", at_row(2, 1, np.int32), "row 2: "),
        ("det_scores", "Add", at_row(299, 1e-6, np.float32), "row 299: the padding of det_scores"),
        ("det_scores", "Add", at_row(1, 1e-4, np.float32), "in its scores"),
        ("det_boxes", "Add", at_row(1, 0.05, np.float32)[:, None], "in its boxes"),
    ],
)
def test_a_fault_in_an_output(fused_sample, tensor, operator, operand, message, cli):
    wrong = altered(fused_sample, tensor, lambda builder, x: builder.op(operator, x, operand))
    onnx.save(wrong, "bad.onnx")
    result = cli("verify", "bad.onnx", SAMPLE_IMAGE)
    assert result.status == 1
    assert any(
        line.startswith(f"{SAMPLE_IMAGE}: ") and message in line
        for line in nmsfuse.verify("bad.onnx", SAMPLE_IMAGE).faults
    )


@pytest.mark.parametrize("late_decode", [True, False])
def test_any_constant_of_the_anchor_grid_scaled(late_decode):
    """A late head's grid is compared with the model's own, and another with its description."""
    model = SAMPLE if late_decode else toy(RECOGNISED["yolox"][0])
    fused = nmsfuse.attach(model, target="plugin")
    positions = [
        position
        for position, tensor in enumerate(fused.proto.graph.initializer)
        if tensor.name.startswith("nmsfuse/before/") and tensor.data_type == onnx.TensorProto.FLOAT
    ]
    assert len(positions) == 9
    for position in positions:
        wrong = copy.deepcopy(fused.proto)
        scale(wrong.graph.initializer[position], 1.1)
        assert not nmsfuse.verify(wrong, fail_fast=True).ok


def test_a_grid_that_is_shifted_in_the_graph_and_in_its_record_alike(monkeypatch):
    find = plan.find_late_head

    def shifted(*arguments):
        late = find(*arguments)
        grids = tuple(replace(grid, offset=0.49) for grid in late.head.grids)
        return late._replace(head=replace(late.head, grids=grids))

    monkeypatch.setattr(plan, "find_late_head", shifted)
    with pytest.raises(nmsfuse.ParityError, match="in its boxes"):
        nmsfuse.attach(SAMPLE, target="plugin")


def test_class_channels_that_are_permuted_before_the_nms(fused_sample):
    scores = nmsfuse.attach(SAMPLE, target="plugin").record.layout.levels[2].scores.tensor
    wrong = altered(
        fused_sample, scores, lambda builder, x: builder.op("Gather", x, [0, 2, 1], axis=1)
    )
    assert not nmsfuse.verify(wrong).ok


def test_a_change_to_the_detector_shows_against_the_bare_one(fused_sample):
    wrong = onnx.load(fused_sample)
    scale(next(tensor for tensor in wrong.graph.initializer if len(tensor.dims) == 4), 1.01)
    assert nmsfuse.verify(fused_sample, SAMPLE_IMAGE, original=SAMPLE).ok
    for original in (SAMPLE, fused_sample):
        assert not nmsfuse.verify(wrong, SAMPLE_IMAGE, original=original).ok


def test_the_bare_detector_serves_where_an_output_took_the_name_of_its_own():
    fused = nmsfuse.attach(yolo("segment"), target="plugin", format="packed")
    assert nmsfuse.verify(fused, SAMPLE_IMAGE, original=yolo("segment")).ok


def test_attach_writes_nothing_when_its_check_fails(monkeypatch, cli, tmp_path):
    make = rewrite.plugin_model
    monkeypatch.setattr(
        rewrite, "plugin_model", lambda recipe, *rest: make(replace(recipe, iou=0.701), *rest)
    )
    result = cli("attach", SAMPLE, "-o", "out.onnx", "--target", "plugin")
    assert (result.status, list(tmp_path.iterdir())) == (1, [])
    assert "differs from the reference" in result.err


@pytest.mark.parametrize(
    "optimise", [by_onnxruntime("ORT_ENABLE_BASIC"), by_onnxruntime("ORT_ENABLE_ALL"), by_onnxslim]
)
@pytest.mark.parametrize("target", ["onnx", "plugin"])
def test_a_file_that_has_been_through_an_optimiser(optimise, target, cli):
    nmsfuse.attach(SAMPLE, output="fused.onnx", target=target)
    optimise("fused.onnx", "optimised.onnx")
    assert len(onnx.load("optimised.onnx").graph.node) != len(onnx.load("fused.onnx").graph.node)
    assert cli("verify", "optimised.onnx", SAMPLE_IMAGE).out.startswith("passed")
    [(_, found)], [(_, wanted)] = (
        nmsfuse.detect(f"{n}.onnx", SAMPLE_IMAGE) for n in ("optimised", "fused")
    )
    np.testing.assert_allclose(found.boxes, wanted.boxes, atol=1e-2)
    wrong = altered("optimised.onnx", "det_boxes", lambda builder, x: builder.op("Mul", x, 1.001))
    assert not nmsfuse.verify(wrong, SAMPLE_IMAGE).ok


def test_a_file_that_has_lost_its_inner_names_and_its_record(fused_sample, cli):
    model = Model.load(fused_sample)
    graph = model.graph()
    for number, tensor in enumerate(graph.tensors().values()):
        tensor.name = tensor.name if tensor in graph.inputs + graph.outputs else str(number)
    renamed = model.with_graph(graph).proto
    onnx.save(renamed, "renamed.onnx")
    del renamed.metadata_props[:]
    onnx.save(renamed, "bare.onnx")
    assert cli("detect", "renamed.onnx", SAMPLE_IMAGE, "-o", "out").status == 0
    for name in ("renamed.onnx", "bare.onnx"):
        assert cli("verify", name, SAMPLE_IMAGE).is_refusal("--original")
        result = cli("verify", name, SAMPLE_IMAGE, "--original", fused_sample)
        assert (result.status, "there was no exact replay" in result.out) == (0, True)


@pytest.mark.parametrize("method", [m for m, recipe in METHODS.items() if not recipe.predictions])
def test_a_detector_in_float16_passes_at_that_precision_only(method):
    fused = nmsfuse.attach(SAMPLE, NMS(method, score=0.05), target="plugin")
    half = in_half(fused.model, skips=lambda node: node.name.startswith(fused.record.prefix)).proto
    report = nmsfuse.verify(half, SAMPLE_IMAGE, original=fused)
    assert report.ok, report.problem
    assert not nmsfuse.verify(
        half, SAMPLE_IMAGE, original=fused, precision="float32", fail_fast=True
    ).ok


@pytest.mark.parametrize(("rounds", "top_k", "method"), [(8, 256, "cluster"), (2, 5, "soft")])
def test_an_unrolled_graph_is_compared_with_the_reference(rounds, top_k, method):
    fused = nmsfuse.attach(yolo(batch=1), NMS(method, top_k=top_k), unroll=rounds)
    report = nmsfuse.verify(fused)
    assert report.ok
    assert 0 < report.not_exact < report.images
    wrong = altered(fused.model, "det_boxes", lambda builder, x: builder.op("Mul", x, 1.001))
    assert "in its boxes" in nmsfuse.verify(wrong).problem
    never = altered(fused.model, "is_exact", lambda builder, x: builder.op("Xor", x, x))
    assert "no detection was compared" in nmsfuse.verify(never).problem


@pytest.mark.parametrize("target", ["onnx", "plugin"])
def test_no_check_floods_a_quadratic_method_with_candidates(target, monkeypatch):
    compare, counts = runs.compare, []

    def counting(found, recipe, inputs, image, *rest):
        counts.append(int((inputs.reader(image).all_scores() > recipe.score).sum()))
        assert counts[-1] < 2000
        return compare(found, recipe, inputs, image, *rest)

    monkeypatch.setattr(runs, "compare", counting)
    nms = NMS("matrix", multi_label=True, score=0.05)
    nmsfuse.export(nms, anchors=8400, classes=80, target=target)
    sides = [(0, 0), (1, 64), (65, 512), (513, 2000)]
    assert all(any(low <= count <= high for count in counts) for low, high in sides)


def test_synthetic_input_reaches_every_class_and_max_det(monkeypatch):
    compare, seen = runs.compare, []
    monkeypatch.setattr(runs, "compare", lambda *given: seen.append(given[0]) or compare(*given))
    nmsfuse.export(NMS(max_det=50), anchors=3000, classes=170, batch=1, target="plugin")
    assert {label for rows in seen for label in rows.classes.tolist()} == set(range(170))
    assert max(map(len, seen)) == 50


def test_a_slow_check_says_so(fused_sample, monkeypatch):
    messages = []
    monkeypatch.setattr(module, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(
        logging.getLogger("nmsfuse"),
        "warning",
        lambda text, *values: messages.append(text % values),
    )

    def until_it_has_said_so(paths):
        for _ in range(1000):
            time.sleep(0.01 * (not any("top_k" in message for message in messages)))
        return paths

    assert nmsfuse.verify(fused_sample, progress=until_it_has_said_so).ok
    assert any(text.startswith("still checking") and "top_k" in text for text in messages)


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
    assert (
        without_torch("detect", fused_sample, SAMPLE_IMAGE, "-o", "out", "--compare").returncode
        == 0
    )
    lacking = without_torch("verify", fused_sample)
    assert (lacking.returncode, 'pip install ".[cpu]"' in lacking.stderr) == (2, True)

    priors = nmsfuse.attach(SAMPLE, target="plugin").record.layout.priors
    for tensor in ("det_boxes", priors):
        onnx.save(altered(fused_sample, tensor, lambda b, x: b.op("Mul", x, 1.001)), "bad.onnx")
        assert cli("verify", "bad.onnx", "--replay", "check.zip").status == 1
    assert cli("verify", "bad.onnx", "--save", "never.zip").status == 1
    assert cli("verify", fused_sample, "--replay", "never.zip").is_refusal("cannot read")
    nmsfuse.attach(SAMPLE, NMS(iou=0.5), "other.onnx", target="plugin")
    assert cli("verify", "other.onnx", "--replay", "check.zip").is_refusal(
        "not saved for this model"
    )
