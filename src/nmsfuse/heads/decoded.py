"""What a head makes of a run, at every anchor of its first image."""

from typing import NamedTuple

import torch

from nmsfuse.arrays import Array, Arrays
from nmsfuse.reference.pre_nms import nms_inputs
from nmsfuse.reference.reader import ImageReader
from nmsfuse.spec.head import Head
from nmsfuse.spec.inputs import Size


class Decoded(NamedTuple):
    reader: ImageReader
    boxes: Array  # of class 0, where each class has its own
    scores: Array  # [N,C]
    priors: Array | None


def decode_all(head: Head, tensors: Arrays, size: Size | None) -> Decoded:
    inputs = nms_inputs(head, tensors, size)
    reader = inputs.reader(0)
    anchors = torch.arange(reader.anchors)
    boxes = reader.boxes(anchors, torch.zeros_like(anchors), head.geometry)
    return Decoded(reader, boxes.numpy(), reader.all_scores().numpy(), inputs.priors)
