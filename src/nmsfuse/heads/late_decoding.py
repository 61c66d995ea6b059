"""Reads a head before its decoding, so that only candidates are decoded and those nodes can go."""

from typing import NamedTuple

import numpy as np
import onnx

from nmsfuse.arrays import Array, Arrays
from nmsfuse.backends.engines import open_engine
from nmsfuse.exporters.pre_nms import Frame
from nmsfuse.graph import edit
from nmsfuse.graph.model import Model
from nmsfuse.graph.tail import tail_of
from nmsfuse.graph.tensors import inputs_of, type_like
from nmsfuse.heads.evidence import Evidence
from nmsfuse.heads.late import late_heads
from nmsfuse.heads.probe import decode_all, probe
from nmsfuse.reference import extras
from nmsfuse.spec import TensorType
from nmsfuse.spec.head import Head


class LateHead(NamedTuple):
    head: Head
    decoder: onnx.ModelProto  # the nodes that are no longer needed, as a model of their own


def find_late_head(model: Model, frame: Frame, head: Head) -> LateHead | None:
    output = head.layout.levels[0].scores.tensor
    taps = tail_of(model.proto, [output]).taps
    if not (frame.size and frame.input and taps and head.layout.coding == "center"):
        return None
    boundary = _boundary(model.proto, output, taps)
    tensors = probe(model, frame, [*boundary, *head.tensors], head.preprocess)
    evidence = Evidence(tensors, frame.size)
    proposals = list(late_heads(head, {name: tensors[name] for name in taps}, evidence))
    if not proposals:
        return None
    decoder = _decoder(model.proto, {name: type_like(tensors[name]) for name in boundary}, output)
    if Model(decoder, model.sources).weights_folder:
        return None

    # An untrained or idle head is nearly constant, and would let a wrong decoding pass.
    rng = np.random.default_rng(0)
    tensors |= {
        name: rng.normal(0, 2, tensors[name].shape).astype(tensors[name].dtype) for name in taps
    }
    tensors |= open_engine(Model(decoder))(tensors)
    proven = (late for late in proposals if not difference(late, head, tensors, frame.size))
    return next((LateHead(late, decoder) for late in proven), None)


def difference(late: Head, original: Head, tensors: Arrays, size: tuple[int, int]) -> str | None:
    """What two heads disagree on in a run's first image, beyond the original's own rounding."""
    is_half = tensors[late.layout.levels[0].boxes.tensor].dtype == np.float16
    rounding = 4 * 2.0**-10 if is_half else 32 * 2.0**-23
    ours, theirs = _everything(late, tensors, size), _everything(original, tensors, size)
    for name, expected in theirs.items():
        if ours[name].shape != expected.shape:
            return f"its {name} have shape {list(ours[name].shape)}, not {list(expected.shape)}"
        finite = np.isfinite(expected)
        gap = np.abs(ours[name] - expected)[finite].max(initial=0)
        if not gap <= rounding * np.abs(expected[finite]).max(initial=1):
            return f"its {name} are up to {gap:.3g} away"
    return None


def _everything(head: Head, tensors: Arrays, size: tuple[int, int]) -> dict[str, Array]:
    _, boxes, scores, priors = decode_all(head, tensors, size)
    anchors = np.arange(len(boxes))
    parts = {"boxes": boxes[:, :4], "angles": boxes[:, 4:], "scores": scores}
    if head.keypoints:
        points = extras.keypoints_at(head.keypoints, tensors, priors, 0, anchors)
        parts |= {"keypoints": points[..., :2], "visibilities": points[..., 2:]}
    if head.masks:
        parts["mask coefficients"] = extras.coefficients_at(head.masks, tensors, 0, anchors)
    return parts


def _boundary(proto: onnx.ModelProto, output: str, taps: tuple[str, ...]) -> list[str]:
    """What the decoding reads from the rest: the taps, and tensors whose shapes it takes."""
    made_by = edit.producers(proto)
    before = edit.ancestors(proto, taps)
    after = edit.ancestors(proto, [output]) - before
    read = set().union(*(edit.reads(made_by[name]) for name in after if name in made_by))
    computed = {name for name in made_by if made_by[name].op_type != "Constant"}
    return sorted(read & before & (computed | set(inputs_of(proto))))


def _decoder(
    proto: onnx.ModelProto, boundary: dict[str, TensorType], output: str
) -> onnx.ModelProto:
    types = {
        name: TensorType(dtype, tuple(f"{name}_{axis}" for axis in range(len(shape))))
        for name, (dtype, shape) in boundary.items()
    }
    decoder = edit.section(proto, types, [output])
    del decoder.metadata_props[:], decoder.graph.value_info[:]
    return decoder
