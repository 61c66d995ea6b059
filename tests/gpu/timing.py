"""Times on the GPU, beside torchvision. Ours are in a CUDA graph, which torchvision cannot be."""

import importlib.util
import os
from dataclasses import replace

import numpy as np
import torch
import torchvision

from benchmarks.scenes import crowd
from nmsfuse.exporters.traced import TracedNMS
from nmsfuse.ops import cuda
from nmsfuse.spec import Field, Layout, Level, Settings

HEAD = Layout((Level(Field("head", True, 4), Field("head", True)),), 80, "center")


def heads():
    """[32,84,8400], and where they come from."""
    if os.environ.get("NMSFUSE_TEST_DATA") and importlib.util.find_spec("nmsfuse._native"):
        from benchmarks.common import real_heads

        return np.concatenate(
            [array for head in real_heads("yolov8n", 32)[1] for array in head.values()]
        ), "real"
    return np.stack([generated_head(seed) for seed in range(32)]), "generated"


def generated_head(seed):
    """About 100 candidates above 0.25, and 8,000 scores above 0.001."""
    rng, (corners, _) = np.random.default_rng(seed), crowd(8400, seed, each=130, sides=(30, 200))
    scores = np.zeros((80, 8400), np.float32)
    scores[rng.integers(4, size=8400), np.arange(8400)] = np.minimum(
        0.001 / rng.random(8400) ** 1.25, rng.uniform(0.3, 0.9, 8400)
    )
    return np.vstack(
        [(corners[:, :2] + corners[:, 2:]).T / 2, (corners[:, 2:] - corners[:, :2]).T, scores]
    )


def microseconds(call, repeats=30):
    times = []
    for _ in range(repeats + 3):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return float(np.median(times[3:]))


def in_graph(kernels, recipe, batches, layout=HEAD):
    """Each replay goes through all batches, so that none is timed from a warm cache alone."""
    node, graph = cuda.CudaKernel(kernels, recipe, layout, "cuda"), torch.cuda.CUDAGraph()
    node.run([batches[0]])
    with torch.cuda.graph(graph):
        for batch in batches:
            node.run([batch])
    return microseconds(graph.replay) / len(batches)


def with_torchvision(recipe, batch):
    for head in batch:
        if recipe.multi_label:
            classes, anchors = (head[4:] > recipe.score).nonzero(as_tuple=True)
        else:
            best, labels = head[4:].max(dim=0)
            anchors = (best > recipe.score).nonzero()[:, 0]
            classes = labels[anchors]
        centers, sizes = head[:4, anchors].T.chunk(2, dim=1)
        boxes = torch.cat([centers - sizes / 2, centers + sizes / 2], dim=1)
        torchvision.ops.batched_nms(boxes, head[4 + classes, anchors], classes, recipe.iou)[
            : recipe.max_det
        ]


def peak_bytes(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def rows(path):
    kernels, (arrays, origin) = cuda.Kernels(path), heads()
    on_device = torch.from_numpy(arrays).cuda()
    yield "heads", origin
    for label, settings, batch in (
        ("batch 1, score 0.25", {}, 1),
        ("batch 1, score 0.001, multi-label", {"score": 0.001, "multi_label": True}, 1),
        ("batch 32, score 0.25", {}, 32),
        *((method, {"method": method}, 1) for method in ("diou", "weighted", "fast", "matrix")),
    ):
        recipe, batches = Settings(iou=0.7, **settings).recipe(80), on_device.split(batch)
        module, is_greedy = TracedNMS(recipe, HEAD).cuda(), "method" not in settings
        peer = (
            (lambda batch, recipe=recipe: with_torchvision(recipe, batch)) if is_greedy else module
        )
        theirs = microseconds(lambda peer=peer, batches=batches: [*map(peer, batches)], 5) / len(
            batches
        )
        name = "torchvision" if is_greedy else "tensor-only form"
        yield label, f"{in_graph(kernels, recipe, batches):.1f} us; {name} {theirs:.0f} us"

    # The same candidates as one class: all that it saves should be the scan.
    one_class = torch.cat([on_device[:, :4], on_device[:, 4:].amax(dim=1, keepdim=True)], dim=1)
    time = in_graph(
        kernels, Settings(iou=0.7).recipe(1), one_class.split(1), replace(HEAD, classes=1)
    )
    yield "batch 1, score 0.25, one class", f"{time:.1f} us"

    boxes, scores = (torch.from_numpy(array).cuda() for array in crowd(100_000, 0))
    calls = (
        (lambda: kernels.keep(boxes, scores, None, 0.5)),
        (lambda: torchvision.ops.nms(boxes, scores, 0.5)),
    )
    ours, theirs = (
        f"{microseconds(call, 5):.0f} us, {peak_bytes(call) / 1e6:.0f} MB" for call in calls
    )
    yield "100,000 boxes, no limit", f"{ours}; torchvision {theirs}"
