"""What suppressors do to one tile of candidates, and what it does for them."""

from typing import NamedTuple

import torch
from torch import Tensor

from nmsfuse.exporters.traced import effects
from nmsfuse.exporters.traced.candidates import Candidates
from nmsfuse.exporters.traced.control import repeat
from nmsfuse.exporters.traced.numbers import DEAD, count_of, is_positive, pick, put
from nmsfuse.exporters.traced.ordering import precedes
from nmsfuse.exporters.traced.overlap import overlap
from nmsfuse.exporters.traced.shelf import Actors
from nmsfuse.spec import Recipe

_UNSUPPRESSED = 2**30


def overlaps_of(
    by: Actors, tile: Candidates, recipe: Recipe, pairs: Tensor | None = None
) -> Tensor:
    """0 for the pairs that are not in `pairs`, and for those that cannot interact."""
    overlaps = overlap(by.boxes, tile.boxes, recipe)
    acts = (by.ranks.mT > DEAD) & (by.groups.mT == tile.groups) & is_positive(overlaps)
    return torch.where(acts if pairs is None else acts & pairs, overlaps, 0)


class Verdicts(NamedTuple):
    first: Tensor  # the slot of the best suppressor
    factor: Tensor | None  # of the score
    worst: Tensor | None  # the largest overlap with a suppressor

    @classmethod
    def none(cls, tile: Candidates, recipe: Recipe) -> "Verdicts":
        return cls(
            torch.full_like(tile.ids, _UNSUPPRESSED),
            torch.ones_like(tile.scores) if recipe.decay != "none" else None,
            torch.zeros_like(tile.scores) if recipe.penalty == "matrix" else None,
        )

    def stands(self) -> Tensor:
        return self.first == _UNSUPPRESSED

    def added(self, by: Actors, tile: Candidates, overlaps: Tensor, recipe: Recipe) -> "Verdicts":
        slots = torch.where(overlaps > by.thresholds.mT, by.slots.mT, _UNSUPPRESSED)
        first, factor, worst = (
            torch.minimum(self.first, slots.amin(dim=1, keepdim=True)),
            None,
            None,
        )
        if self.factor is not None and self.worst is not None:
            factors = effects.matrix_factors(overlaps, by.worst.mT, recipe)
            factor = torch.minimum(self.factor, factors.amin(dim=1, keepdim=True))
            worst = torch.maximum(self.worst, overlaps.amax(dim=1, keepdim=True))
        elif self.factor is not None:
            factors = effects.decay_factors(
                overlaps, by.thresholds.mT, by.boxes, tile.boxes, recipe
            )
            factor = self.factor * factors.prod(dim=1, keepdim=True)
        return Verdicts(first, factor, worst)


def settle(
    tile: Candidates,
    above: Tensor,
    verdicts: Verdicts,
    shelved: Tensor,
    recipe: Recipe,
    rounds: int | None,
) -> tuple[Actors, Verdicts, Tensor | None]:
    """Which of a tile's candidates suppress, and the verdicts once they have. `above` is the rank
    order of each pair. With `rounds`, also whether those were enough."""
    thresholds = tile.thresholds.expand_as(tile.scores)
    # `worst` and `slots` are stand-ins until they are known.
    own = Actors(
        tile.ranks, tile.scores, thresholds, thresholds, tile.boxes, tile.ids, tile.groups, tile.ids
    )
    overlaps = overlaps_of(own, tile, recipe, above)
    acts, settled = tile.ranks > DEAD, None if rounds is None else shelved >= 0
    if recipe.suppressors == "kept":
        acts, settled = _cluster_nms(acts & verdicts.stands(), overlaps > thresholds.mT, rounds)
    slots = shelved + count_of(above & acts.mT, 1)
    if recipe.is_greedy:
        acts = acts & (slots < recipe.max_det)
    own = own._replace(ranks=torch.where(acts, tile.ranks, DEAD), slots=slots)
    if recipe.is_greedy and recipe.vote != "weighted-first":
        return own, verdicts, settled
    overlaps = torch.where(acts.mT, overlaps, 0)
    if verdicts.worst is not None:
        own = own._replace(worst=torch.maximum(verdicts.worst, overlaps.amax(dim=1, keepdim=True)))
    return own, verdicts.added(own, tile, overlaps, recipe), settled


def tallied(
    tally: Tensor, by: Actors, tile: Candidates, verdicts: Verdicts, recipe: Recipe
) -> Tensor:
    """Add a tile's votes, or the scores that it hands over, to the slots of `by`."""
    so_far, scores = pick(tally, by.slots), torch.where(tile.ranks > DEAD, tile.scores, 0)
    if recipe.vote == "weighted":
        pairs = precedes(by.ranks, by.ids, tile.ranks, tile.ids)
    else:
        pairs = by.slots.mT == verdicts.first
    if recipe.rank == "quality":
        taken_over = torch.where(pairs, scores, 0).amax(dim=2)[:, None]
        return put(tally, by.slots, torch.maximum(so_far, taken_over))
    overlaps = overlaps_of(by, tile, recipe, pairs)
    weights = torch.where(
        effects.may_vote(overlaps, by.thresholds.mT, recipe), overlaps * scores, 0
    )
    return put(tally, by.slots, so_far + effects.ballots(by.boxes, tile.boxes, weights[:, None]))


def _cluster_nms(
    standing: Tensor, beats: Tensor, rounds: int | None
) -> tuple[Tensor, Tensor | None]:
    """Greedy NMS as a fixed point: a box is kept unless a kept one beats it."""
    matrix = beats.float()

    def step(now: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        kept = standing & (now[0].float() @ matrix < 0.5)
        return kept, kept ^ now[0]

    end = repeat(lambda now: now[1], step, (standing, standing), rounds)
    return end[0], None if rounds is None else count_of(step(end)[1]) == 0
