"""Yields a head's candidates a tile at a time, best first, and decodes only those."""

from typing import NamedTuple

import torch
from torch import Tensor

from nmsfuse.exporters.traced.candidates import CandidateColumns, HeadDecoder
from nmsfuse.exporters.traced.numbers import NO_RANK, pick, put
from nmsfuse.exporters.traced.ordering import best_positions


class RemainingRanks(NamedTuple):
    """The ranks of the remaining candidates, padded by one tile so that no tile is short."""

    of_anchors: Tensor  # [B,1,N]: each anchor's best rank
    of_pairs: Tensor | None  # [B,C,N], where each class of an anchor is a candidate

    @classmethod
    def of(cls, head: HeadDecoder, size: int) -> "RemainingRanks":
        ranks = torch.nn.functional.pad(head.rough_ranks(), (0, size), value=NO_RANK)
        if head.every_class:
            return cls(ranks.amax(dim=1, keepdim=True), ranks)
        return cls(ranks, None)

    def best(self) -> Tensor:
        return self.of_anchors.amax(dim=2, keepdim=True)

    def take(self, head: HeadDecoder, size: int) -> tuple[CandidateColumns, "RemainingRanks"]:
        length = self.of_anchors.shape[2]
        anchors = best_positions(self.of_anchors, size, head.steps(length), length)
        if self.of_pairs is not None:
            # The best pairs lie among the best anchors.
            classes = head.layout.classes
            rows = pick(self.of_pairs, anchors).flatten(1)[:, None]
            ids = (anchors * classes + head.steps(classes).mT).flatten(1)[:, None]
            chosen = best_positions(rows, size, ids, length * classes)
            ranks, channels = pick(rows, chosen), chosen // size
            rows = put(rows, chosen, torch.full_like(ranks, NO_RANK))[:, 0].unflatten(
                1, (classes, size)
            )
            rest = RemainingRanks(
                put(self.of_anchors, anchors, rows.amax(dim=1, keepdim=True)),
                put(self.of_pairs, anchors, rows),
            )
            anchors = pick(anchors, chosen - channels * size)
        else:
            ranks, channels = pick(self.of_anchors, anchors), None
            rest = RemainingRanks(
                put(self.of_anchors, anchors, torch.full_like(ranks, NO_RANK)), self.of_pairs
            )
        is_real = ranks > NO_RANK
        tile = head.load(torch.where(is_real, anchors, 0), channels)
        return tile._replace(ranks=torch.where(is_real, tile.ranks, NO_RANK)), rest
