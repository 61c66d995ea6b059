"""The methods whose ranking is fixed. Until the results are final, take the best tile of what is
left, judge it by the suppressors so far, and settle it within itself by Cluster-NMS."""

from typing import NamedTuple

import torch
from torch import Tensor

from nmsfuse.exporters.traced import effects
from nmsfuse.exporters.traced.by_selection import by_selection
from nmsfuse.exporters.traced.candidates import Candidates, Head
from nmsfuse.exporters.traced.control import repeat, replace_if
from nmsfuse.exporters.traced.numbers import DEAD, count_of, pick, put
from nmsfuse.exporters.traced.ordering import Ranking, precedes
from nmsfuse.exporters.traced.overlap import overlap
from nmsfuse.exporters.traced.shelf import Actors, Shelf
from nmsfuse.exporters.traced.tiles import Waiting

# A tile's cost grows with its square, and most images have few candidates.
TILE = 64
_FREE_TILES = 8
_UNSUPPRESSED = 2**30


class _Verdicts(NamedTuple):
    first: Tensor  # the slot of the best suppressor, or _UNSUPPRESSED
    factor: Tensor
    worst: Tensor


class _Progress(NamedTuple):
    waiting: Waiting
    shelf: Shelf
    results: Ranking  # only where scores decay
    tally: Tensor  # for each slot, its votes or the best score that it has taken over
    admitted: Tensor
    tiles: Tensor
    settled: Tensor  # false if Cluster-NMS ran out of unrolled rounds


class InRankOrder:
    def __init__(self, head: Head, rounds: int | None) -> None:
        self.head, self.recipe, self.rounds = head, head.recipe, rounds
        recipe = self.recipe
        self.size = TILE if rounds is None else recipe.top_k
        self.once = None if rounds is None else 1
        self.only_kept_act = recipe.suppressors == "kept"
        self.tallies = recipe.vote != "none" or recipe.rank == "quality"
        self.keeps_order = recipe.decay == "none" and recipe.rank == "score"
        self.bounded = self.only_kept_act and self.keeps_order
        # A few huge clusters would take a tile for every 64 boxes, each with a pass over all ranks.
        self.may_give_up = self.bounded and not self.tallies and not recipe.top_k

    def run(self) -> tuple[Ranking, Tensor]:
        """The results, and whether each image's are those of unlimited rounds and candidates."""
        end = repeat(self._goes_on, self._next_tile, self._start(), self.once)
        results = self._results(end)
        if self.may_give_up:
            results = replace_if(
                self._is_open(end), lambda: by_selection(self.head, None)[0], results
            )
        return results, end.settled & ~self._is_open(end)

    def _start(self) -> _Progress:
        head, recipe = self.head, self.recipe
        most = head.read.anchors * (head.layout.classes if head.every_class else 1)
        most = recipe.max_det if self.bounded else recipe.top_k or most
        shelf = Shelf.empty(head, most + 2 * self.size)
        batch, zero = head.like.shape[0], shelf.count
        tally_shape = (
            8 if recipe.vote != "none" else 1,
            shelf.floats.shape[2] if self.tallies else 1,
        )
        lists = not self.bounded
        return _Progress(
            waiting=Waiting.of(head, self.size),
            shelf=shelf,
            results=Ranking.empty(head.like, head.width, recipe.max_det if lists else 1),
            tally=shelf.floats.new_zeros((batch, *tally_shape)),
            admitted=zero,
            tiles=zero,
            settled=zero == 0,
        )

    def _is_open(self, now: _Progress) -> Tensor:
        """Whether what is left could still change an image's results."""
        best = now.waiting.best()
        if self.tallies:
            return best > DEAD
        if self.bounded:
            return (best > DEAD) & (now.shelf.count < self.recipe.max_det)
        last = now.results.scores[:, :, -1:]
        if self.keeps_order:
            return (best > DEAD) & ~(last > DEAD)
        # Scores only fall.
        return (best > DEAD) & ~(last > (best.sigmoid() if self.head.ranks_logits else best))

    def _goes_on(self, now: _Progress) -> Tensor:
        if self.recipe.top_k:
            return self._is_open(now) & (now.admitted < self.recipe.top_k)
        if self.may_give_up:
            cost = self.head.layout.classes if self.head.every_class else 1
            return self._is_open(now) & (now.tiles < now.shelf.count * cost + _FREE_TILES)
        return self._is_open(now)

    def _next_tile(self, now: _Progress) -> _Progress:
        recipe = self.recipe
        tile, waiting = now.waiting.take(self.head, self.size)
        above = precedes(tile.ranks, tile.ids, tile.ranks, tile.ids)
        admitted = now.admitted
        if recipe.top_k:
            within = admitted + count_of(above, 1) < recipe.top_k
            tile = tile._replace(ranks=torch.where(within, tile.ranks, DEAD))
            admitted = admitted + count_of(tile.ranks > DEAD)

        zeros = torch.zeros_like(tile.scores)
        verdicts = _Verdicts(torch.full_like(tile.ids, _UNSUPPRESSED), zeros + 1, zeros)
        if self.rounds is None:
            verdicts = now.shelf.fold(
                lambda so_far, by: self._judged(so_far, by, tile), verdicts, self.size, None
            )
        actors, verdicts, settled = self._settle(tile, above, verdicts, now.shelf.count)
        shelf, results, tally = now.shelf.extended(actors), now.results, now.tally

        scores = tile.scores * verdicts.factor
        if not self.bounded and recipe.rank == "score":
            results = results.merged(self._survivors(tile, actors, verdicts, scores))
        if self.tallies:
            voters = tile._replace(scores=torch.where(tile.ranks > DEAD, scores, 0))
            tally = shelf.fold(
                lambda so_far, by: self._tallied(so_far, by, voters, verdicts.first),
                tally,
                self.size,
                self.once,
            )
        return _Progress(waiting, shelf, results, tally, admitted, now.tiles + 1, settled)

    def _overlaps(self, by: Actors, tile: Candidates, pairs: Tensor | None = None) -> Tensor:
        """0 for the pairs that are not in `pairs`, and for those that cannot interact."""
        overlaps = overlap(by.boxes, tile.boxes, self.recipe)
        acts = (by.ranks.mT > DEAD) & (by.groups.mT == tile.groups) & (overlaps > 0)
        return torch.where(acts if pairs is None else acts & pairs, overlaps, 0)

    def _judged(
        self, so_far: _Verdicts, by: Actors, tile: Candidates, overlaps: Tensor | None = None
    ) -> _Verdicts:
        recipe = self.recipe
        overlaps = self._overlaps(by, tile) if overlaps is None else overlaps
        first, factor, worst = so_far
        slots = torch.where(overlaps > by.thresholds.mT, by.slots.mT, _UNSUPPRESSED)
        first = torch.minimum(first, slots.amin(dim=1, keepdim=True))
        if recipe.penalty == "matrix":
            factors = effects.matrix_factors(overlaps, by.worst.mT, recipe)
            factor = torch.minimum(factor, factors.amin(dim=1, keepdim=True))
            worst = torch.maximum(worst, overlaps.amax(dim=1, keepdim=True))
        elif recipe.decay != "none":
            factors = effects.decay_factors(
                overlaps, by.thresholds.mT, by.boxes, tile.boxes, recipe
            )
            factor = factor * factors.prod(dim=1, keepdim=True)
        return _Verdicts(first, factor, worst)

    def _settle(
        self, tile: Candidates, above: Tensor, verdicts: _Verdicts, shelved: Tensor
    ) -> tuple[Actors, _Verdicts, Tensor]:
        """Find which of a tile's candidates suppress, and what they do to the others."""
        thresholds = tile.thresholds.expand_as(tile.scores)
        own = Actors(
            tile.ranks, tile.scores, thresholds, verdicts.worst,
            tile.boxes, tile.ids, tile.groups, tile.ids,
        )  # fmt: skip
        overlaps = self._overlaps(own, tile, above)
        acts, settled = tile.ranks > DEAD, shelved >= 0
        if self.only_kept_act:
            standing = acts & (verdicts.first == _UNSUPPRESSED)
            acts, settled = _cluster_nms(standing, overlaps > thresholds.mT, self.rounds)
        slots = shelved + count_of(above & acts.mT, 1)
        if self.bounded:
            acts = acts & (slots < self.recipe.max_det)
        own = own._replace(ranks=torch.where(acts, tile.ranks, DEAD), slots=slots)
        if self.bounded and not self.tallies:
            return own, verdicts, settled
        overlaps = torch.where(acts.mT, overlaps, 0)
        own = own._replace(worst=torch.maximum(own.worst, overlaps.amax(dim=1, keepdim=True)))
        return own, self._judged(verdicts, own, tile, overlaps), settled

    def _survivors(
        self, tile: Candidates, actors: Actors, verdicts: _Verdicts, scores: Tensor
    ) -> Ranking:
        if self.keeps_order:
            scores = torch.where(verdicts.first == _UNSUPPRESSED, tile.ranks, DEAD)
        else:
            scores = torch.where((tile.ranks > DEAD) & (scores > tile.floors), scores, DEAD)
        return Ranking(
            scores, tile.ids, tile.boxes, torch.where(actors.ranks > DEAD, actors.slots, -1)
        )

    def _tallied(self, tally: Tensor, by: Actors, voters: Candidates, first: Tensor) -> Tensor:
        so_far, is_first = pick(tally, by.slots), by.slots.mT == first
        if self.recipe.rank == "quality":
            taken_over = torch.where(is_first, voters.scores, 0).amax(dim=2)[:, None]
            return put(tally, by.slots, torch.maximum(so_far, taken_over))
        pairs = is_first
        if self.recipe.vote == "weighted":
            pairs = precedes(by.ranks, by.ids, voters.ranks, voters.ids)
        overlaps = self._overlaps(by, voters, pairs)
        votes = effects.may_vote(overlaps, by.thresholds.mT, self.recipe)
        weights = torch.where(votes, overlaps * voters.scores, 0)[:, None]
        return put(tally, by.slots, so_far + effects.ballots(by.boxes, voters.boxes, weights))

    def _results(self, end: _Progress) -> Ranking:
        def listed(kept: Actors, scores: Tensor) -> Ranking:
            scores = torch.where(kept.ranks > DEAD, scores, DEAD)
            return Ranking(scores, kept.ids, kept.boxes, kept.slots)

        def with_best_scores(results: Ranking, kept: Actors) -> Ranking:
            scores = torch.maximum(kept.scores, pick(end.tally, kept.slots))
            return results.merged(listed(kept, scores))

        results = end.results
        if self.recipe.rank == "quality":
            return end.shelf.fold(with_best_scores, results, self.size, self.once)
        if self.bounded:
            kept = end.shelf.at(self.head.steps(self.recipe.max_det))
            results = listed(kept, kept.scores)
        elif self.keeps_order and self.head.ranks_logits:
            scores = torch.where(results.scores > DEAD, results.scores.sigmoid(), DEAD)
            results = results._replace(scores=scores)
        if self.tallies:
            votes = torch.where(results.slots < 0, 0, pick(end.tally, results.slots.clamp(min=0)))
            results = results._replace(boxes=effects.moved(results.boxes, results.scores, votes))
        return results


def _cluster_nms(standing: Tensor, beats: Tensor, rounds: int | None) -> tuple[Tensor, Tensor]:
    """Greedy NMS as a fixed point: a box is kept unless a kept one beats it."""
    matrix = beats.float()

    def step(now: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        kept = standing & (now[0].float() @ matrix < 0.5)
        return kept, count_of(kept ^ now[0]) == 0

    start = (standing, count_of(standing) == 0)
    kept, settled = repeat(lambda now: ~now[1], step, start, rounds)
    return kept, settled if rounds is None else step((kept, settled))[1]
