"""A referee that can follow an engine where rounding may have decided otherwise."""

from typing import NamedTuple

import torch
from torch import Tensor

from nmsfuse.reference.candidates import Candidates
from nmsfuse.reference.referee import Referee
from nmsfuse.spec import Layout, Recipe

ORDER = "order"


class Call(NamedTuple):
    """One decision about `subject`. For ORDER, following it puts `subject` before `other`."""

    what: str
    other: int
    subject: int


def tolerance_of(recipe: Recipe) -> float:
    return 1e-3 if recipe.overlap == "probiou" else 1e-5


def has_computed_scores(layout: Layout) -> bool:
    """Sigmoids and roots differ between libraries. A score that is read or multiplied does not."""
    return layout.logits or layout.root_score


class Follower(Referee):
    """Reverses the calls in `wanted`, but only those that really are close."""

    def __init__(self, recipe: Recipe, layout: Layout, wanted: frozenset[Call]) -> None:
        self._wanted, self._tolerance = wanted, tolerance_of(recipe)
        self._computed_scores = has_computed_scores(layout)
        has_product = layout.levels[0].objectness is not None and recipe.rank == "score"
        self._computed_ranks = self._computed_scores and has_product
        self.candidates: Candidates | None = None
        self.close: dict[Call, None] = {}
        self.followed: set[Call] = set()

    def above(
        self, what: str, values: Tensor, limit: Tensor | float, ids: Tensor, by: int = -1
    ) -> Tensor:
        verdicts = values > limit
        if what == "score" and not self._computed_scores:
            return verdicts
        tolerance = 1e-5 if what == "score" else self._tolerance
        margin = tolerance * torch.as_tensor(limit).abs()
        for position in ((values - limit).abs() < margin).nonzero()[:, 0].tolist():
            call = Call(what, by, int(ids[position]))
            self.close[call] = None
            if call in self._wanted:
                verdicts[position] = ~verdicts[position]
                self.followed.add(call)
        return verdicts

    def order(self, what: str, values: Tensor, ids: Tensor) -> Tensor:
        positions = super().order(what, values, ids)
        swaps = self._swaps(what, values, ids)
        if not swaps:
            return positions
        listed = positions.tolist()
        # Each move can undo one before it, so go over them until all have had their chance.
        for first, second in swaps * len(swaps):
            if listed.index(second) > listed.index(first):
                listed.remove(second)
                listed.insert(listed.index(first), second)
        return torch.tensor(listed)

    def best(self, what: str, values: Tensor, ids: Tensor) -> int:
        best, swaps = super().best(what, values, ids), self._swaps(what, values, ids)
        for first, second in swaps * len(swaps):
            best = second if best == first else best
        return best

    def _swaps(self, what: str, values: Tensor, ids: Tensor) -> list[tuple[int, int]]:
        swaps = []
        for call in sorted(call for call in self._wanted if call.what == ORDER):
            pair = torch.tensor([call.other, call.subject])
            positions = torch.searchsorted(ids, pair).clamp(max=max(len(ids) - 1, 0))
            if (
                len(ids)
                and ids[positions].equal(pair)
                and self._are_rivals(what, values[positions], pair)
            ):
                swaps.append((int(positions[0]), int(positions[1])))
                self.followed.add(call)
        return swaps

    def _are_rivals(self, what: str, values: Tensor, pair: Tensor) -> bool:
        assert self.candidates is not None
        both = self.candidates[torch.searchsorted(self.candidates.ids, pair)]
        is_changed = what != "rank" and not values.equal(both.scores)
        is_computed = self._computed_ranks if what == "rank" else self._computed_scores
        has_equal_inputs = both.raw_scores[0].equal(both.raw_scores[1])
        tolerance = self._tolerance if is_changed else 1e-5
        is_close = bool((values[0] - values[1]).abs() <= tolerance * values.abs().max())
        return is_close and (is_changed or (is_computed and not has_equal_inputs))
