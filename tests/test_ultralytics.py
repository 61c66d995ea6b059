"""Stock exports of untrained Ultralytics models, made and read back in their own environment."""

import os
import subprocess

import numpy as np
import pytest
from PIL import Image

import nmsfuse
from nmsfuse import NMS
from tests.support import toys
from tests.support.places import SAMPLE_PICTURE, built
from tests.support.tensorrt_rtx import assert_builds

pytestmark = pytest.mark.xdist_group("shares exports")

# The configuration, the options of its export, and the head and task that it has.
EXPORTS = {
    "detect": ("yolov8n", {}, "yolov8", "detect"),
    "dynamic": ("yolo11n-seg", {"dynamic": True}, "yolov8", "segment"),
    "half": ("yolo11n", {"half": True}, "yolov8", "detect"),
    "batch 4": ("yolo11n-pose", {"batch": 4}, "yolov8", "pose"),
    "segment": ("yolo26n-seg", {}, "yolov8", "segment"),
    "pose": ("yolo26n-pose", {}, "yolov8", "pose"),
    "obb": ("yolo11n-obb", {}, "yolov8", "obb"),
    "obb 26": ("yolo26n-obb", {"half": True}, "yolov8", "obb"),
    "nms-free": ("yolo26n", {"nms": False}, "rows", "detect"),
}

# Fresh weights give one constant everywhere. Statistics from a picture make them vary.
EXPORT = f"""
import pathlib, numpy, torch, ultralytics
from PIL import Image
picture = torch.tensor(numpy.array(Image.open({str(SAMPLE_PICTURE)!r}).resize((160, 160)))).permute(2, 0, 1) / 255
for name, (config, options, _, _) in {EXPORTS!r}.items():
    torch.manual_seed(0)
    model = ultralytics.YOLO(config + ".yaml")
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        model.model.train()(torch.stack([picture, picture.flip(1), picture.flip(2)]))
    pathlib.Path(model.export(format="onnx", imgsz=160, **options)).rename(name + ".onnx")
"""

PREDICT = """
import sys, numpy, ultralytics
for path in sys.argv[2:]:
    [result] = ultralytics.YOLO(path).predict(sys.argv[1], conf=0.002, max_det=20)
    parts = [result.boxes or result.obb, result.keypoints, result.masks]
    numpy.savez(path + ".npz", *(part.data.float().numpy() for part in parts if part is not None))
"""


def in_ultralytics(folder, script, *arguments):
    environment = {
        **os.environ,
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(folder),
    }
    command = [built("ultralytics/bin/python"), "-c", script, *arguments]
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    in_ultralytics(folder, EXPORT)
    return folder


@pytest.mark.parametrize(
    ("name", "target"),
    [*((name, "plugin") for name in EXPORTS), ("half", "onnx"), ("batch 4", "onnx")],
)
def test_a_stock_export_needs_no_flag(stock, name, target):
    fused = nmsfuse.attach(stock / f"{name}.onnx", NMS(score=0.002), target=target)
    head = fused.record.head
    assert (head.name, head.task) == EXPORTS[name][2:]
    assert (fused.record.original.decoder is not None) == (head.name == "yolov8")
    assert nmsfuse.verify(fused, SAMPLE_PICTURE).ok


@pytest.mark.parametrize("target", ["onnx", "plugin"])
def test_a_dynamic_model_has_max_det_rows_at_any_size(stock, target, tmp_path):
    fused = nmsfuse.attach(stock / "dynamic.onnx", NMS(score=0.002), target=target, masks=True)
    for size in ((96, 96), (480, 640)):
        pixels = (
            np.asarray(Image.open(SAMPLE_PICTURE).resize(size[::-1]), np.float32).transpose(2, 0, 1)
            / 255
        )
        outputs = toys.run(fused, images=np.stack([pixels] * 2))
        assert outputs["det_masks"].shape == (2, 300, size[0] // 4, size[1] // 4)
        early = nmsfuse.attach(
            stock / "dynamic.onnx", NMS(score=0.002), target="plugin", late_decode=False
        )
        expected = toys.run(early, images=pixels[None])
        assert expected["num_dets"] > 0
        np.testing.assert_allclose(
            outputs["det_boxes"][1, :10], expected["det_boxes"][0, :10], atol=1e-2
        )
    assert_builds(fused, tmp_path, "--size", "96,160,480x640")


def test_a_packed_file_predicts_in_ultralytics_as_the_original_did(stock):
    names = ("detect", "segment", "pose", "obb")
    for name in names:
        nmsfuse.attach(
            stock / f"{name}.onnx",
            NMS(score=0.002, max_det=20),
            stock / f"{name}-nms.onnx",
            format="packed",
        )
    in_ultralytics(
        stock,
        PREDICT,
        SAMPLE_PICTURE,
        *(f"{n}{suffix}.onnx" for n in names for suffix in ("", "-nms")),
    )
    for name in names:
        original, packed = (
            list(np.load(stock / f"{name}{suffix}.onnx.npz").values()) for suffix in ("", "-nms")
        )
        assert (len(original), len(original[0]) > 3) == (1 + (name in ("segment", "pose")), True)
        for expected, got in zip(original, packed, strict=True):
            # A mask's pixel may lie exactly on its box's edge.
            assert np.isclose(got, expected, atol=1e-2).mean() >= (
                0.9999 if name == "segment" else 1
            )
