"""COCO AP of fused models."""

from collections.abc import Iterator
from typing import Any

import nmsfuse
from benchmarks.common import Table, data, dataset
from nmsfuse import NMS

IOU = {
    "yolov8n": 0.7, "yolov8n_seg": 0.7, "yolo11n_pose": 0.7, "yolov5n": 0.65, "yolox_nano": 0.65,
    "nanodet_m_416": 0.65, "yunet_n_640": 0.45, "ultraface_rfb320": 0.3,
}  # fmt: skip
COMPARED = ("yolov8n", "yolox_nano", "yunet_n_640")
METHODS = (
    "cluster", "diou", "fast", "matrix", "cluster-matrix", "spm", "spm-distance",
    "spm-distance-weighted", "weighted", "weighted-diou", "weighted-greedy", "soft", "rnms",
)  # fmt: skip


def measured(model: str, target: str = "plugin", **settings: Any) -> dict[str, Any]:
    folder = dataset(model)
    labels = "person_keypoints.json" if "pose" in model else "instances.json"
    nms = NMS(**{"iou": IOU[model], "max_det": 300 if folder.name == "coco" else 1000, **settings})
    return nmsfuse.evaluate(
        data("models", f"{model}.onnx"), folder / "images", folder / labels, nms, target=target
    )


def average_precision(figures: dict[str, Any]) -> str:
    kinds = {"AP": "", "mask_AP": "; masks ", "keypoint_AP": "; keypoints "}
    return "".join(f"{label}{figures[key]:.2f}" for key, label in kinds.items() if key in figures)


def tables() -> Iterator[Table]:
    rows = [
        [m, IOU[m], *(average_precision(measured(m, t)) for t in ("plugin", "onnx"))] for m in IOU
    ]
    yield Table("baselines", ["Model", "IoU", "AP, `plugin`", "AP, `onnx`"], rows)

    rows = [
        [f"`{name}`", *(average_precision(measured(m, method=name)) for m in COMPARED)]
        for name in METHODS
    ]
    without_top = (measured(model, method="rnms", include_top=False) for model in COMPARED)
    rows.append(["`rnms --no-include-top`", *map(average_precision, without_top)])
    yield Table("method-accuracy", ["Method", *COMPARED], rows)

    variants = {
        "`greedy`": {},
        "`soft`": {"method": "soft"},
        "`rnms`, top box left out": {"method": "rnms", "include_top": False},
        "`rnms`, top box counted": {"method": "rnms", "include_top": True},
    }
    models = ("yolov5n", *COMPARED)
    rows = [
        [name, *(average_precision(measured(m, score=0.2, iou=0.5, **settings)) for m in models)]
        for name, settings in variants.items()
    ]
    yield Table("rnms", ["Method", *models], rows)
