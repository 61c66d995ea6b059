"""Which head a model has: from its metadata, its last nodes and a probe run. It never guesses."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import numpy_helper

from nmsfuse.arrays import Arrays
from nmsfuse.errors import InputError
from nmsfuse.exporters.pre_nms import Frame
from nmsfuse.files import PathLike
from nmsfuse.graph import edit
from nmsfuse.graph.model import Model
from nmsfuse.graph.tail import tail_of
from nmsfuse.graph.tensors import describe, type_like
from nmsfuse.heads import catalog
from nmsfuse.heads.channels import named_tensors
from nmsfuse.heads.description import Description
from nmsfuse.heads.evidence import Evidence, MisfitError, square_size
from nmsfuse.heads.plausibility import Reading, doubt_about, nonsense_in
from nmsfuse.heads.probe import decode_all, probe
from nmsfuse.heads.resolve import read_head
from nmsfuse.spec.head import Head, Preprocess

_SELECTS_BOXES = {"NonMaxSuppression", "NMSRotated"}


@dataclass(frozen=True)
class Recognition:
    head: Head
    reason: str
    # Why each other family whose shapes fit was ruled out.
    ruled_out: Mapping[str, str]


def gather_evidence(model: Model, frame: Frame, skipped: Collection[str] = ()) -> Evidence:
    """`skipped` are outputs that are known not to be the head's."""
    proto = model.proto
    names = [info.name for info in proto.graph.output if info.name not in skipped]
    outputs = probe(model, frame, names, Preprocess())
    outputs = {name: array for name, array in outputs.items() if isinstance(array, np.ndarray)}
    lengths = [length for array in outputs.values() for length in array.shape]
    return Evidence(
        outputs,
        size=frame.size or square_size(max(lengths, default=0)),
        metadata=edit.metadata_of(proto),
        operators=tail_of(proto, names).operators,
        producer=proto.producer_name,
    )


def has_standard_nms(model: Model) -> bool:
    return any(node.op_type in _SELECTS_BOXES for node in edit.all_nodes(model.proto))


def declared_head(
    model: Model, frame: Frame, evidence: Evidence, head: PathLike, changes: Mapping[str, Any]
) -> Recognition:
    name, description = catalog.find(head)
    description = _with_anchors(model, catalog.changed(description, changes, "head"))
    inner = [n for n in [*named_tensors(description), description.anchors] if n]
    inner = [n for n in inner if n not in evidence.outputs]
    others = probe(model, frame, inner, Preprocess()) if inner else {}
    try:
        found = read_head(name, description, evidence, others)
        # With no image to look at, the values of a run say nothing.
        if frame.input and frame.size:
            reading = _reading(found, evidence.outputs | others, frame.size)
            if objection := nonsense_in(found, reading, frame.size):
                raise MisfitError(objection)
    except MisfitError as error:
        raise InputError(
            f"this model's head is not {name}: {error}. Run nmsfuse inspect to see what fits"
        ) from error
    return Recognition(found, "as declared", {})


def recognised_head(frame: Frame, evidence: Evidence, changes: Mapping[str, Any]) -> Recognition:
    shapes = ", ".join(f"{n} {describe(type_like(a))}" for n, a in evidence.outputs.items())
    if not (frame.input and frame.size):
        raise InputError(
            f"the model takes no image, so no run can show what {shapes} is: give --head"
        )
    fitting: dict[str, Head] = {}
    ruled_out: dict[str, str] = {}
    for name, description in catalog.families().items():
        if description.signs.declared_only:
            continue
        try:
            head = read_head(name, catalog.changed(description, changes, "head"), evidence, {})
        except MisfitError:
            continue
        reading = _reading(head, evidence.outputs, frame.size)
        objection = nonsense_in(head, reading, frame.size)
        if objection := objection or doubt_about(head, description.signs, reading, evidence):
            ruled_out[name] = objection
        elif not any(replace(other, name=name) == head for other in fitting.values()):
            fitting[name] = head

    producer = evidence.producer.lower()
    by_producer = [n for n in fitting if (catalog.families()[n].signs.producer or "?") in producer]
    names = by_producer or list(fitting)
    if len(names) > 1:
        choices = " or ".join(f"--head {name}" for name in names)
        raise InputError(f"{shapes} can be read in {len(names)} ways: settle it with {choices}")
    if not names:
        tried = "".join(f"; not {name}, as {why}" for name, why in ruled_out.items())
        raise InputError(f"no known head fits {shapes}{tried}. Give --head a name or a TOML file")
    ruled_out |= {
        name: f"{evidence.producer} made the file" for name in fitting if name not in names
    }
    reason = "the only family whose shapes fit and whose scores and boxes make sense in a probe run"
    return Recognition(fitting[names[0]], reason, ruled_out)


def _reading(head: Head, tensors: Arrays, size: tuple[int, int]) -> Reading:
    reader, boxes, _, _ = decode_all(head, tensors, size)
    centers, sizes = boxes[:, :2], boxes[:, 2:4]
    if head.geometry == "box":
        with np.errstate(all="ignore"):
            centers, sizes = (centers + sizes) / 2, sizes - centers
    objectness = (
        reader.objectness() if head.layout.levels[0].objectness else reader.objectness()[:0]
    )
    return Reading(
        raw_boxes=reader.of_levels("boxes", 4).numpy(),
        class_values=reader.of_levels("scores", head.layout.score_channels).numpy(),
        objectness=objectness.numpy(),
        labels=reader.of_head(reader.layout.labels).numpy(),
        centers=centers,
        sizes=sizes,
    )


def _with_anchors(model: Model, description: Description) -> Description:
    """Anchors in a file become a constant of the model."""
    if not str(description.anchors).endswith(".npy"):
        return description
    path = Path(str(description.anchors))
    try:
        anchors = np.load(path, allow_pickle=False).astype(np.float32)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read anchors from {path}: {error}") from error
    name = edit.unused_name(model.proto, "anchors")
    model.proto.graph.initializer.append(numpy_helper.from_array(anchors, name))
    return description.model_copy(update={"anchors": name})
