"""Faults that show only from one tile to the next, each with the scene that is there to find it."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import nmsfuse
from nmsfuse import NMS
from nmsfuse.exporters.traced import TracedNMS, in_rank_order, suppressors, tiles
from nmsfuse.exporters.traced.numbers import NO_RANK, put
from nmsfuse.exporters.traced.ordering import best_of
from nmsfuse.exporters.traced.suppression import Pairs
from nmsfuse.parity import exact_replay
from nmsfuse.parity.synthetic import Encoder
from nmsfuse.reference.pre_nms import nms_inputs
from tests.support.yolo import SIZE, yolo

SCENES = Encoder.scenes


def with_later_ties(values, count, ids, id_limit):
    return best_of(values, count, id_limit - 1 - ids, id_limit)


def with_larger_overlaps(*arguments):
    pairs = Pairs.of(*arguments)
    return pairs._replace(overlaps=pairs.overlaps + 0.003)


def with_padding_over_the_first(values, slots, columns):
    padding = values.shape[2] - slots.shape[2]
    return put(values, torch.where(slots < padding, slots, slots - padding), columns)


def with_an_early_end(remaining):
    best = remaining.bounds.amax(dim=2, keepdim=True)
    return torch.where(best > -0.39, best, NO_RANK)  # the logit of a score of 0.404


def with_turned_suppressors(by, tile, recipe):
    return Pairs.of(by._replace(boxes=by.boxes * torch.tensor([[1, 1, 1, 1, 1.1]]).T), tile, recipe)


FAULTS = {
    "shifted and turned": (in_rank_order, "Pairs", SimpleNamespace(of=with_turned_suppressors)),
    "barely pass": (tiles.RemainingRanks, "best", with_an_early_end),
    "most with one score": (tiles, "best_of", with_later_ties),
    "one large cluster": (in_rank_order, "Pairs", SimpleNamespace(of=with_larger_overlaps)),
    "between the classes' thresholds": (suppressors, "put", with_padding_over_the_first),
}


@pytest.fixture(scope="module")
def fused():
    nms = NMS(iou=0.5, score=0.5, max_det=100, class_scores={1: 0.4})
    return nmsfuse.attach(yolo("obb", batch=1), nms, target="plugin")


def in_pytorch(record):
    """The traced form stands in for the file's NMS, so that a fault needs no tracing."""

    def run(arrays):
        layout, tensors = nms_inputs(record.head, arrays, SIZE)
        results = TracedNMS(record.recipe, layout)(*(tensors[name] for name in layout.inputs))
        return {o.name: r.numpy() for o, r in zip(record.outputs, results, strict=False)}

    return run


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_each_scene_finds_its_fault_at_other_seeds_too(fused, seed, monkeypatch):
    monkeypatch.setattr(exact_replay, "open_from_raw", lambda *_: in_pytorch(fused.record))
    monkeypatch.setattr(Encoder, "scenes", lambda self, recipe, _: SCENES(self, recipe, seed))
    assert nmsfuse.verify(fused).ok
    for scene, fault in FAULTS.items():
        with mock.patch.object(*fault):
            assert any(scene in each for each in nmsfuse.verify(fused).faults), scene
