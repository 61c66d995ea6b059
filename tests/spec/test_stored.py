"""What users stored with a release opens in this one. tests/formats has the files of each."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

import nmsfuse
from nmsfuse.exporters.fused import load_fused
from nmsfuse.spec import Settings, stored
from nmsfuse.spec.settings import settings_of
from tests.support import toys
from tests.support.graphs import altered
from tests.support.paths import ROOT, SAMPLE_IMAGE
from tests.support.yolo import yolo

VERSION_1 = ROOT / "tests" / "formats" / "v1"
MODELS = (
    "detect-plugin", "head-file-plugin", "migrated-plugin", "obb-plugin", "pose-onnx",
    "segment-plugin", "softer-plugin", "ssd-plugin",
)  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_a_fused_model_of_version_1_verifies_detects_and_attaches_again(name, cli):
    path = VERSION_1 / f"{name}.onnx"
    old = load_fused(path)
    assert json.loads(old.model.metadata["nmsfuse"])["format_version"] == 1
    assert cli("verify", path, SAMPLE_IMAGE, "--save", "check.zip").status == 0
    assert cli("verify", path, "--replay", "check.zip").status == 0
    [(_, before)] = nmsfuse.detect(path, SAMPLE_IMAGE)
    assert len(before.scores) >= 2

    options = {"variances": "extra", "log_variances": True} if "softer" in name else {}
    nms = settings_of(old.record.method, old.record.recipe)
    again = nmsfuse.attach(path, nms, target="plugin", **options)
    assert (again.record.recipe, again.record.class_names) == (
        old.record.recipe,
        old.record.class_names,
    )
    [(_, after)] = nmsfuse.detect(again, SAMPLE_IMAGE)
    np.testing.assert_allclose(after.boxes, before.boxes, atol=1e-3)
    np.testing.assert_allclose(after.scores, before.scores, atol=1e-6)


@pytest.mark.parametrize("name", ["pose-onnx", "segment-plugin"])
def test_a_saved_check_of_version_1_replays_and_can_fail(name):
    path, saved = VERSION_1 / f"{name}.onnx", VERSION_1 / f"{name}.zip"
    report = nmsfuse.replay(path, saved)
    assert (report.problem, report.detections > 40) == (None, True)
    wrong = altered(path, "nmsfuse/nms_boxes", lambda builder, x: builder.op("Mul", x, 1.001))
    assert "in its boxes" in nmsfuse.replay(wrong, saved).problem


def test_a_head_file_of_version_1_means_what_it_did():
    fused = nmsfuse.attach(toys.yolov8(), head=VERSION_1 / "head.toml", target="plugin")
    assert fused.record == load_fused(VERSION_1 / "head-file-plugin.onnx").record
    toys.assert_finds_the_objects(toys.run(fused, Image.open(SAMPLE_IMAGE)))


@pytest.mark.parametrize("kind", [kind for kind in stored.SCHEMA if kind is not Settings])
def test_the_schema_stores_every_attribute(kind):
    assert set(stored.SCHEMA[kind].values()) == {field.name for field in dataclasses.fields(kind)}


def test_the_keys_of_the_current_format_do_not_change():
    text = (ROOT / "tests" / "formats" / f"v{stored.FORMAT_VERSION}-record.json").read_text()
    assert json.loads(stored.to_json(stored.from_json(text))) == json.loads(text)


def test_a_record_comes_back_whole():
    record = nmsfuse.attach(yolo("pose"), target="plugin", runtime_thresholds=True).record
    assert stored.from_json(stored.to_json(record)) == record
