"""nmsfuse.nms and nmsfuse.nms_rotated on plain lists of boxes, called from Python."""

import math
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import cv2
import lsnms
import numpy as np
import powerboxes
import torch
import torchvision
from openvino import opset13

import nmsfuse
from benchmarks.common import Contenders, Table, in_openvino, micros, race, race_through, times
from benchmarks.scenes import SCENES, crowd

IOU = 0.5
# Past these sizes the peers that compare every pair take minutes, and are far from the fastest.
QUADRATIC_LIMIT = 30_000


def axis_aligned_peers(size: int) -> Contenders:
    peers = {
        "lsnms": lambda s: lsnms.nms(s["boxes64"], s["scores64"], IOU, score_threshold=0),
        "powerboxes": lambda s: powerboxes.rtree_nms(s["boxes"], s["scores64"], IOU, 0),
    }
    if size <= QUADRATIC_LIMIT:
        peers["powerboxes, no tree"] = lambda s: powerboxes.nms(s["boxes"], s["scores64"], IOU, 0)
        peers["torchvision"] = lambda s: torchvision.ops.nms(*s["tensors"], IOU)
        peers["OpenCV"] = lambda s: cv2.dnn.NMSBoxes(s["rects"], s["scores"], 0, IOU)
    return peers


def in_every_form(boxes: Any, scores: Any) -> dict[str, Any]:
    """Each peer gets its input ready in the form that it takes."""
    return {
        "boxes": boxes,
        "scores": scores,
        "boxes64": boxes.astype(float),
        "scores64": scores.astype(float),
        "tensors": (torch.from_numpy(boxes), torch.from_numpy(scores)),
        "rects": np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(float),
    }


def row(
    label: Any,
    own: Any,
    peers: Contenders,
    scenes: list[Any],
    inexact: tuple[str, ...] = (),
    timer: Any = race,
) -> list[Any]:
    kept = set(np.asarray(own(scenes[0])).tolist())
    for name, peer in peers.items():
        # Some compute in float64, and differ on a pair within rounding of the threshold.
        differing = kept ^ set(np.ravel(peer(scenes[0])).tolist())
        if name not in inexact and len(differing) > len(kept) // 2000:
            raise SystemExit(f"{name} differs in {len(differing)} of {len(kept)} boxes on {label}")
    result = timer({"ours": own, **peers}, scenes)
    mine, fastest = result.pop("ours"), min(result, key=result.__getitem__)
    return [
        label,
        f"{len(kept):,}",
        micros(mine),
        fastest,
        micros(result[fastest]),
        times(result[fastest] / mine),
    ]


def on_arrays(scene: dict[str, Any]) -> Any:
    return nmsfuse.nms(scene["boxes"], scene["scores"], IOU)


def small_rows() -> Iterator[list[Any]]:
    for size in (10, 100):
        scenes = [in_every_form(*crowd(size, seed)) for seed in range(9)]
        peer = {"torchvision": axis_aligned_peers(size)["torchvision"]}
        yield row(f"{size}, tensors", lambda s: nmsfuse.nms(*s["tensors"], IOU), peer, scenes)


def unseen_row(size: int = 1000) -> list[Any]:
    """A processor learns the branches of a short call that is repeated. These are too many."""
    scenes = [in_every_form(*crowd(size, seed)) for seed in range(300)]
    return row(
        f"{size:,}, new at each call",
        on_arrays,
        axis_aligned_peers(size),
        scenes,
        timer=race_through,
    )


def other_form_rows(size: int = 10_000) -> Iterator[list[Any]]:
    """Only contiguous float32 goes into the index as it is."""
    scenes = [in_every_form(*crowd(size, seed)) for seed in range(5)]
    for scene in scenes:
        scene["rows"] = np.column_stack([scene["boxes"], scene["scores"]])
    calls = {
        "columns of one array": lambda s: nmsfuse.nms(s["rows"][:, :4], s["rows"][:, 4], IOU),
        "float64": lambda s: nmsfuse.nms(s["boxes64"], s["scores64"], IOU),
    }
    for form, call in calls.items():
        yield row(f"{size:,}, {form}", call, axis_aligned_peers(size), scenes)


def survives(peer: Any, scenes: list[Any]) -> bool:
    try:
        for scene in scenes:
            peer(scene)
    except KeyboardInterrupt:
        raise
    except BaseException:  # a panic in Rust is no Exception
        return False
    return True


def rotated_rows() -> Iterator[list[Any]]:
    for size in (1000, 30_000):
        scenes = []
        for seed in range(3 if size < 10_000 else 1):
            boxes, scores = crowd(size, seed, rotated=True)
            degrees = np.hstack([boxes[:, :4], np.degrees(boxes[:, 4:])]).astype(float)
            rects = [((x, y), (w, h), a) for x, y, w, h, a in degrees.tolist()]
            scenes.append({"boxes": boxes, "scores": scores, "degrees": degrees, "rects": rects})
        inputs = [opset13.parameter(shape, np.float32) for shape in ([1, size, 5], [1, 1, size])]
        node = opset13.nms_rotated(*inputs, np.int64(size), np.float32(IOU), np.float32(0))
        compiled = in_openvino([node.output(0)], inputs)
        peers = {
            "OpenCV": lambda s: cv2.dnn.NMSBoxesRotated(s["rects"], s["scores"], 0, IOU),
            "OpenVINO": lambda s, run=compiled: run([s["boxes"][None], s["scores"][None, None]])[0][
                :, 2
            ],
            "powerboxes": lambda s: powerboxes.rtree_rotated_nms(
                s["degrees"], s["scores"].astype(float), IOU, 0
            ),
        }
        if not survives(peers["powerboxes"], scenes):
            print(f"powerboxes crashes on {size:,} rotated boxes, and is left out")
            del peers["powerboxes"]
        own = lambda s: nmsfuse.nms_rotated(s["boxes"], s["scores"], IOU)  # noqa: E731
        # OpenCV takes a box inside another for a full overlap.
        yield row(f"{size:,}, rotated", own, peers, scenes, inexact=("OpenCV",))


def bytes_for_each_box(size: int, scene: str) -> int:
    """The growth of a new process's peak memory during one call."""
    script = f"""
import re, pathlib, nmsfuse
from benchmarks.scenes import SCENES
boxes, scores = SCENES[{scene!r}]({size}, 0)
nmsfuse.nms(boxes[:9], scores[:9], {IOU})
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = peak()
nmsfuse.nms(boxes, scores, {IOU})
print((peak() - before) * 1024)"""
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    return math.ceil(
        int(subprocess.check_output([sys.executable, "-c", script], env=environment)) / size
    )


def tables() -> Iterator[Table]:
    header = ["Boxes", "Kept", "Ours", "Fastest peer", "Its time", "Gain"]
    rows = [*small_rows()]
    for size in (1000, 10_000, 100_000, 1_000_000):
        scenes = [in_every_form(*crowd(size, seed)) for seed in range(5 if size < 10**6 else 2)]
        rows.append(row(f"{size:,}", on_arrays, axis_aligned_peers(size), scenes))
    yield Table("lists", header, [*rows, unseen_row(), *other_form_rows(), *rotated_rows()])

    rows = []
    for name, scene in SCENES.items():
        inputs = [in_every_form(*scene(100_000, seed)) for seed in range(2)]
        rows.append(
            [
                *row(name, on_arrays, axis_aligned_peers(100_000), inputs),
                bytes_for_each_box(10**6, name),
            ]
        )
    yield Table("scenes", ["100,000 boxes", *header[1:], "Bytes a box, of 1,000,000"], rows)
