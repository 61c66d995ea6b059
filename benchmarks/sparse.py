"""The sparse head, beside the bare model and the dense fused file."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

import nmsfuse
from benchmarks.common import Table, data, images
from benchmarks.ultralytics_peer import with_ultralytics
from nmsfuse.arrays import Arrays
from nmsfuse.backends.engines import Runner, open_engine
from nmsfuse.exporters.fused import Fused
from nmsfuse.graph import query
from nmsfuse.graph.model import Model
from nmsfuse.graph.tensors import inputs_of
from nmsfuse.images.feeds import fused_feeds
from nmsfuse.images.files import read_image
from nmsfuse.runtime.bench import time_interleaved

MODELS = ("yolov8n", "yolov8n_seg", "yolo11n_pose", "yolov5n", "yolox_nano")
# Each file of the onnx target takes seconds to trace. This one has the most to lose.
CROWDED_ON_ONNX = ("yolov5n",)
STOCK = {"yolo26n": 16, "yolov8s": 8}  # with the images to time each on
PLANTED = 15  # candidates on each level, in the mean image
IMAGES, PASSES, MAIN_PASSES = 24, 2, 4


@functools.cache
def bare(model: str) -> Model:
    return Model.load(data("models", f"{model}.onnx"))


@functools.cache
def fused(model: str, target: str, sparse_head: bool, runtime_thresholds: bool = False) -> Fused:
    options: dict[str, Any] = {"sparse_head": sparse_head, "runtime_thresholds": runtime_thresholds}
    return nmsfuse.attach(bare(model).proto, target=target, **options)  # type: ignore[arg-type]


def feeds_of(like: Fused, count: int) -> list[Arrays]:
    inputs, paths = inputs_of(like.proto), images("coco", count)
    return [fused_feeds(read_image(path), inputs, like.record)[0] for path in paths]


def mean_seconds(
    runs: Mapping[str, Runner], feeds: Sequence[Arrays], passes: int
) -> dict[str, float]:
    """The mean over the inputs of each one's best time, so that a crowded image counts in full."""
    times = time_interleaved(runs, feeds, passes * len(feeds))
    return {name: float(own.reshape(passes, -1).min(axis=0).mean()) for name, own in times.items()}


def shares(
    models: Mapping[str, Model],
    feeds: Sequence[Arrays],
    engine: Any = "cpu",
    threads: int = 1,
    passes: int = PASSES,
) -> list[str]:
    """The first one's milliseconds, and each other one's share of that."""
    runs = {name: open_engine(model, engine, threads) for name, model in models.items()}
    counts = [run(feeds[0]).get("num_dets") for run in runs.values()]
    if len({count.tobytes() for count in counts if count is not None}) > 1:
        raise SystemExit(f"{', '.join(runs)} do not find the same number of detections")
    first, *others = mean_seconds(runs, feeds, passes).values()
    return [f"{first * 1e3:.1f}", *(f"{seconds / first:.3f}" for seconds in others)]


def three(model: str, target: str = "plugin") -> dict[str, Model]:
    dense, sparse = (fused(model, target, sparse_head).model for sparse_head in (False, True))
    return {"bare": bare(model), "dense": dense, "sparse": sparse}


def limit(model: str) -> Model:
    """What is left if the sparse towers and the NMS cost nothing."""
    sparse = fused(model, "plugin", True)
    assert sparse.record.sparse_head
    own = {tower.output: tower.objectness for tower in sparse.record.sparse_head.towers}
    return sparse.model.section(filter(None, (own.get(n, n) for n in sparse.record.head.tensors)))


def main_rows() -> Iterator[list[str]]:
    for model in MODELS:
        models = three(model) | {"onnx": fused(model, "onnx", True).model, "limit": limit(model)}
        feeds = feeds_of(fused(model, "plugin", True), IMAGES)
        yield [model, *shares(models, feeds, passes=MAIN_PASSES)]


def setting_rows() -> Iterator[list[str]]:
    feeds = feeds_of(fused("yolov8n", "plugin", True), 16)
    yield ["yolov8n", "OpenVINO, `onnx`", *shares(three("yolov8n", "onnx"), feeds, "openvino")]
    for model in MODELS:
        feeds = feeds_of(fused(model, "plugin", True), 8)
        yield [model, "two threads", *shares(three(model), feeds, threads=2)]
    for model in (m for m in MODELS if fused(m, "plugin", True).record.input_spec.dynamic_batch):
        feeds = feeds_of(fused(model, "plugin", True), 8)
        batch = {name: np.concatenate([each[name] for each in feeds]) for name in feeds[0]}
        yield [model, "batch 8", *shares(three(model), [batch])]


def crowded_rows() -> Iterator[list[str]]:
    for target, models in (("plugin", MODELS), ("onnx", CROWDED_ON_ONNX)):
        for model in models:
            dense, sparse = (fused(model, target, each, True) for each in (False, True))
            row, feeds = [model, f"`{target}`"], feeds_of(dense, 8)
            for score in (0.001, 0):
                threshold = {"score_threshold": np.full((1, 1), score, np.float32)}
                both = {"dense": dense.model, "sparse": sparse.model}
                row += shares(both, [each | threshold for each in feeds])
            yield row


def stock_export(name: str, folder: Path) -> onnx.ModelProto:
    """Random weights, with the statistics of real images, so that the scores follow the image."""
    import ultralytics

    torch.manual_seed(0)
    model = ultralytics.YOLO(f"{name}.yaml")
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum, layer.eps = 1, 0.02
    pixels = [each["images"] for each in feeds_of(fused("yolov8n", "plugin", True), 2)]
    with torch.no_grad():
        model.model.train()(torch.from_numpy(np.concatenate(pixels)))
        for tower in model.model.model[-1].cv2:
            # Random distances would be negative as often as not, as no trained head's are.
            tower[-1].weight *= 0.01
    model.model.pt_path = str(folder / f"{name}.pt")
    return onnx.load(model.export(format="onnx"))


def with_candidates(proto: onnx.ModelProto, count: int) -> onnx.ModelProto:
    """Raises each level's class biases until PLANTED cells pass in the mean image."""
    dense = nmsfuse.attach(proto, target="plugin")
    names, score = (
        [v.scores.tensor for v in dense.record.head.layout.levels],
        dense.record.recipe.score,
    )
    results = [*map(open_engine(dense.model.section(names)), feeds_of(dense, count))]
    weights, made_by = {w.name: w for w in proto.graph.initializer}, query.producers(proto)
    for name in names:
        best = np.sort(np.concatenate([each[name].max(axis=1).ravel() for each in results]))
        rise = np.log(score / (1 - score)) - best[-PLANTED * count - 1 :][:2].mean()
        bias = weights[made_by[name].input[2]]
        values = np.float32(onnx.numpy_helper.to_array(bias) + rise)
        bias.CopyFrom(onnx.numpy_helper.from_array(values, bias.name))
    return proto


def stock_rows(folder: Path) -> Iterator[list[str]]:
    for name, count in STOCK.items():
        proto = with_candidates(stock_export(name, folder), count)
        dense, sparse = (
            nmsfuse.attach(proto, target="plugin", sparse_head=s) for s in (False, True)
        )
        models = {"bare": Model(proto), "dense": dense.model, "sparse": sparse.model}
        yield [name, *shares(models, feeds_of(dense, count))]


def tables() -> Iterator[Table]:
    header = ["Model", "Bare, ms", "Dense, `plugin`", "Sparse, `plugin`"]
    yield Table("sparse", [*header, "Sparse, `onnx`", "Limit"], [*main_rows()])
    settings = ["Model", "Setting", "Bare, ms", "Dense", "Sparse"]
    yield Table("sparse-settings", settings, [*setting_rows()])
    crowded = ["Model", "Target", "Dense at 0.001, ms", "Sparse", "Dense at 0, ms", "Sparse"]
    yield Table("sparse-crowded", crowded, [*crowded_rows()])
    with with_ultralytics() as folder:
        yield Table("sparse-stock", header, [*stock_rows(folder)])
