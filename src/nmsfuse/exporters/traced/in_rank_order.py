"""The methods whose ranking is fixed. Until the results are final, take the best tile of what is
left, judge it by the suppressors so far, and settle it within itself by Cluster-NMS."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nmsfuse.exporters.traced import effects
from nmsfuse.exporters.traced.by_selection import over_all_if
from nmsfuse.exporters.traced.candidates import Candidates, Head
from nmsfuse.exporters.traced.control import repeat
from nmsfuse.exporters.traced.judging import Verdicts, overlaps_of, settle, tallied
from nmsfuse.exporters.traced.numbers import DEAD, count_of, pick, sigmoid
from nmsfuse.exporters.traced.ordering import Ranking, precedes
from nmsfuse.exporters.traced.shelf import Actors, Shelf
from nmsfuse.exporters.traced.tiles import Waiting

# A tile's cost grows with its square, and most images have few candidates.
TILE = 64
_FREE_TILES = 8
_FEW_ANCHORS = 2**15


class _Progress(NamedTuple):
    waiting: Waiting
    shelf: Shelf
    spent: Tensor  # the candidates admitted under a top_k, and otherwise the tiles taken
    results: Ranking | None  # unless the shelf holds them
    tally: Tensor | None  # for each slot, its votes or the best score that it has taken over
    settled: Tensor | None = None  # false if Cluster-NMS ran out of unrolled rounds


class InRankOrder:
    def __init__(self, head: Head, rounds: int | None) -> None:
        self.head, self.recipe, self.rounds = head, head.recipe, rounds
        recipe = self.recipe
        self.size = TILE if rounds is None else recipe.top_k
        self.once = None if rounds is None else 1
        # A few huge clusters would take a tile for every 64 boxes, each with a pass over all ranks.
        # With few anchors those passes are cheap, and the way out is not worth its nodes.
        is_small = statically_known_true(head.read.anchors <= _FEW_ANCHORS)
        only_removes = recipe.is_greedy and recipe.vote == "none"
        self.may_give_up = only_removes and not recipe.top_k and not is_small

    def run(self) -> tuple[Ranking, Tensor | None]:
        """The results, and if unrolled, whether each image's are those of a loop with no limits."""
        end = repeat(self._goes_on, self._next_tile, self._start(), self.once)
        results = self._results(end)
        if self.may_give_up:
            results = over_all_if(self.head, self._is_open(end), results)
        return results, None if end.settled is None else end.settled & ~self._is_open(end)

    def _start(self) -> _Progress:
        head, recipe = self.head, self.recipe
        most = head.read.anchors * (head.layout.classes if head.every_class else 1)
        capacity = (recipe.max_det if recipe.is_greedy else recipe.top_k or most) + 2 * self.size
        shelf, tally = Shelf.empty(head, capacity), None
        if recipe.vote != "none" or recipe.rank == "quality":
            rows = 1 if recipe.rank == "quality" else 8
            tally = shelf.floats.new_zeros((head.like.shape[0], rows, capacity))
        results = None
        if not recipe.is_greedy and recipe.rank == "score":
            results = Ranking.empty(head.like, head.width, recipe.max_det, recipe.vote != "none")
        return _Progress(Waiting.of(head, self.size), shelf, shelf.length, results, tally)

    def _is_open(self, now: _Progress) -> Tensor:
        """Whether what is left could still change an image's results."""
        best = now.waiting.best()
        if now.tally is not None:
            return best > DEAD
        if now.results is None:
            return (best > DEAD) & (now.shelf.length < self.recipe.max_det)
        last = now.results.scores[:, :, -1:]
        if self.recipe.keeps_order:
            return (best > DEAD) & ~(last > DEAD)
        # Scores only fall.
        return (best > DEAD) & ~(last > (sigmoid(best) if self.head.ranks_logits else best))

    def _goes_on(self, now: _Progress) -> Tensor:
        if self.recipe.top_k:
            return self._is_open(now) & (now.spent < self.recipe.top_k)
        if self.may_give_up:
            # One selection costs about as much as this many tiles.
            cost = self.head.layout.classes if self.head.every_class else 1
            return self._is_open(now) & (now.spent < now.shelf.length * cost + _FREE_TILES)
        return self._is_open(now)

    def _next_tile(self, now: _Progress) -> _Progress:
        recipe = self.recipe
        tile, waiting = now.waiting.take(self.head, self.size)
        above, spent = precedes(tile.ranks, tile.ids, tile.ranks, tile.ids), now.spent + 1
        if recipe.top_k:
            within = now.spent + count_of(above, 1) < recipe.top_k
            tile = tile._replace(ranks=torch.where(within, tile.ranks, DEAD))
            spent = now.spent + count_of(tile.ranks > DEAD)

        def judged(so_far: Verdicts, by: Actors) -> Verdicts:
            return so_far.added(by, tile, overlaps_of(by, tile, recipe), recipe)

        verdicts = Verdicts.none(tile, recipe)
        if self.rounds is None:
            verdicts = now.shelf.fold(judged, verdicts, self.size, None)
        actors, verdicts, settled = settle(
            tile, above, verdicts, now.shelf.length, recipe, self.rounds
        )
        shelf, results, tally = now.shelf.extended(actors), now.results, now.tally

        if verdicts.factor is not None:
            tile = tile._replace(scores=tile.scores * verdicts.factor)
        if results is not None:
            results = results.merged(self._survivors(tile, actors, verdicts))
        if tally is not None:
            tally = shelf.fold(
                lambda so_far, by: tallied(so_far, by, tile, verdicts, recipe),
                tally,
                self.size,
                self.once,
            )
        return _Progress(waiting, shelf, spent, results, tally, settled)

    def _survivors(self, tile: Candidates, actors: Actors, verdicts: Verdicts) -> Ranking:
        if self.recipe.keeps_order:
            scores = torch.where(verdicts.stands(), tile.ranks, DEAD)
        else:
            scores = torch.where(
                (tile.ranks > DEAD) & (tile.scores > tile.floors), tile.scores, DEAD
            )
        slots = (
            torch.where(actors.ranks > DEAD, actors.slots, -1)
            if self.recipe.vote != "none"
            else None
        )
        return Ranking(scores, tile.ids, tile.boxes, slots)

    def _results(self, end: _Progress) -> Ranking:
        results, tally = end.results, end.tally
        if self.recipe.rank == "quality" and tally is not None:
            return self._by_best_scores(end.shelf, tally)
        if results is None:
            kept = end.shelf.at(self.head.steps(self.recipe.max_det))
            scores = torch.where(kept.ranks > DEAD, kept.scores, DEAD)
            results = Ranking(scores, kept.ids, kept.boxes, None if tally is None else kept.slots)
        elif self.recipe.keeps_order and self.head.ranks_logits:
            scores = torch.where(results.scores > DEAD, sigmoid(results.scores), DEAD)
            results = results._replace(scores=scores)
        if tally is None or results.slots is None:
            return results
        votes = torch.where(results.slots < 0, 0, pick(tally, results.slots.clamp(min=0)))
        return results._replace(boxes=effects.moved(results.boxes, results.scores, votes))

    def _by_best_scores(self, shelf: Shelf, tally: Tensor) -> Ranking:
        """Each kept box with the best score of those that it has suppressed, ranked by that."""

        def with_best_scores(so_far: Ranking, kept: Actors) -> Ranking:
            scores = torch.maximum(kept.scores, pick(tally, kept.slots))
            return so_far.merged(
                Ranking(torch.where(kept.ranks > DEAD, scores, DEAD), kept.ids, kept.boxes)
            )

        # TensorRT fails on a loop whose condition reads another loop's output directly.
        shelf = shelf._replace(length=shelf.length.abs())
        empty = Ranking.empty(self.head.like, self.head.width, self.recipe.max_det)
        return shelf.fold(with_best_scores, empty, self.size, self.once)
