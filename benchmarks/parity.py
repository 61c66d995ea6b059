"""`verify` on every image of the real data."""

from collections.abc import Iterator
from typing import Any

import nmsfuse
from benchmarks.common import Table, data, dataset

ENGINES = {"plugin": ("cpu",), "onnx": ("cpu", "openvino")}


def outcomes(model: str, score: float) -> Iterator[str]:
    for target, engines in ENGINES.items():
        fused = nmsfuse.attach(
            data("models", f"{model}.onnx"), nmsfuse.NMS(score=score), target=target
        )
        for engine in engines:
            report: Any = nmsfuse.verify(fused, dataset(model) / "images", engine=engine)
            yield f"{report.detections:,} / {report.close_calls} / {len(report.faults)}"


def tables() -> Iterator[Table]:
    models = ("yolov8n", "yolov5n", "yolox_nano")
    rows = [[model, score, *outcomes(model, score)] for model in models for score in (0.25, 0.001)]
    header = [
        "Model",
        "Score",
        "`plugin`, ONNX Runtime",
        "`onnx`, ONNX Runtime",
        "`onnx`, OpenVINO",
    ]
    yield Table("parity", header, rows)
