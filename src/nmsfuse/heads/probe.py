"""Runs a detector on a generated image, and reads what comes out by a given head."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from nmsfuse.arrays import Array, Arrays
from nmsfuse.backends.engines import open_engine, tapping
from nmsfuse.errors import InputError
from nmsfuse.exporters.pre_nms import Frame, Prelude
from nmsfuse.graph import edit
from nmsfuse.graph.builder import Builder
from nmsfuse.graph.model import Model
from nmsfuse.graph.tensors import inputs_of, type_like
from nmsfuse.images.feeds import feeds_for
from nmsfuse.images.files import generated_image
from nmsfuse.reference.reader import ImageReader, as_tensors
from nmsfuse.spec.head import Head, Preprocess


class Decoded(NamedTuple):
    """The first image of a run, at every anchor."""

    reader: ImageReader
    boxes: Array  # of class 0, where each class has its own
    scores: Array  # [N,C]
    priors: Array | None


def probe(model: Model, frame: Frame, names: Iterable[str], preprocess: Preprocess) -> Arrays:
    wanted = list(dict.fromkeys(names))
    if unknown := set(wanted) - edit.tensor_names(model.proto):
        raise InputError(f"the model has no tensor {min(unknown)!r}: check the name")
    feeds, _ = feeds_for(generated_image(), inputs_of(model.proto), frame, preprocess)
    return open_engine(tapping(model, wanted))(feeds)


def decode_all(head: Head, tensors: Arrays, size: tuple[int, int] | None) -> Decoded:
    builder, seen = Builder("probe/"), {name: type_like(tensors[name]) for name in head.tensors}
    layout, _ = Prelude(builder, head, Frame(size), seen).prepare()
    made = [name for name in layout.inputs if name not in tensors]
    if made:
        tensors = tensors | open_engine(Model(builder.model(seen, made)), threads=1)(tensors)
    reader = ImageReader(layout, as_tensors({name: tensors[name] for name in layout.inputs}), 0)
    anchors = torch.arange(reader.anchors)
    boxes = reader.boxes(anchors, torch.zeros_like(anchors), head.geometry)
    scores = reader.scores(reader.of_levels("scores", layout.score_channels), reader.objectness())
    return Decoded(reader, boxes.numpy(), scores.numpy(), tensors.get(layout.priors or ""))
