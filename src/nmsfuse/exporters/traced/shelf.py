"""The candidates that suppress, in rank order, read and written a tile at a time."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from nmsfuse.exporters.traced.candidates import Head
from nmsfuse.exporters.traced.control import repeat
from nmsfuse.exporters.traced.numbers import DEAD, count_of, pick, put

State = TypeVar("State")


class Actors(NamedTuple):
    """Suppressors. A column whose rank is DEAD is none."""

    ranks: Tensor
    scores: Tensor
    thresholds: Tensor
    worst: Tensor  # its own largest overlap with a suppressor
    boxes: Tensor
    ids: Tensor
    groups: Tensor
    slots: Tensor


class Shelf(NamedTuple):
    """Actors packed in two tensors, since ids must stay integers if a builder lowers floats."""

    floats: Tensor
    integers: Tensor
    length: Tensor  # [B,1,1]

    @classmethod
    def empty(cls, head: Head, capacity: int) -> "Shelf":
        batch = head.like.shape[0]
        return cls(
            head.like.new_zeros((batch, 4 + head.width, capacity), dtype=torch.float32),
            head.like.new_zeros((batch, 2, capacity), dtype=torch.long),
            head.like.new_zeros((batch, 1, 1), dtype=torch.long),
        )

    def extended(self, new: Actors) -> "Shelf":
        """Columns that are no actors go to the last tile's worth of slots, which nobody reads."""
        size, acts = new.ids.shape[2], new.ranks > DEAD
        spare = self.floats.shape[2] - size + torch.arange(size, device=acts.device)
        slots = torch.where(acts, new.slots, spare)
        return Shelf(
            put(self.floats, slots, torch.cat(new[:5], dim=1)),
            put(self.integers, slots, torch.cat([new.ids, new.groups], dim=1)),
            self.length + count_of(acts),
        )

    def at(self, slots: Tensor) -> Actors:
        slots = slots.expand(self.length.shape[0], -1, -1)
        floats, integers = pick(self.floats, slots), pick(self.integers, slots)
        ranks = torch.where(slots < self.length, floats[:, :1], DEAD)
        values = floats[:, 1:2], floats[:, 2:3], floats[:, 3:4], floats[:, 4:]
        return Actors(ranks, *values, integers[:, :1], integers[:, 1:], slots)

    def fold(
        self, add: Callable[[State, Actors], State], state: State, size: int, rounds: int | None
    ) -> State:
        """Add the actors to `state`, `size` at a time."""
        slots = torch.arange(size, device=self.length.device)[None, None]
        return repeat(
            lambda now: now[0][:, :, :1] < self.length,
            lambda now: (now[0] + size, add(now[1], self.at(now[0]))),
            (slots, state),
            rounds,
        )[1]
