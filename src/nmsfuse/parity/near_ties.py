"""A referee that follows an engine where rounding may have decided otherwise."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nmsfuse.parity.tolerances import Tolerance, sides
from nmsfuse.reference.candidates import Candidates
from nmsfuse.reference.referee import Referee
from nmsfuse.spec import Layout, Recipe

RANK, CLASS = "rank", "class"


class NearTie(NamedTuple):
    """One decision about the candidate `subject`. `by` is the box that it was measured against.

    Reversing a RANK puts it above its near rivals, and a CLASS leaves its anchor the best class.
    """

    what: str
    by: int
    subject: int


class Follower(Referee):
    """Decides each near-tie as the engine's detections suggest, unless it is in `reverse`. What is
    no near-tie is decided by the contract.

    `likely_ids` guess the engine's class for anchors that it did not report.
    """

    def __init__(
        self,
        recipe: Recipe,
        layout: Layout,
        tolerance: Tolerance,
        found_ids: Tensor,
        found_scores: Tensor,
        likely_ids: Tensor,
        reverse: frozenset[NearTie],
    ) -> None:
        self._recipe, self._layout, self._tolerance = recipe, layout, tolerance
        self._found_ids, self._found_rows = found_ids.sort()
        self._found_scores, self._reverse = found_scores.double(), reverse
        self._likely_ids = likely_ids
        self._ranks_logits = layout.logits and layout.levels[0].objectness is None
        self._near: list[tuple[str, int, Tensor]] = []
        self.followed = 0

    def knows(self, candidates: Candidates, have_engine_boxes: Tensor) -> None:
        """Call this between finding the candidates and suppressing them."""
        self._candidates, self._slack = candidates, torch.zeros(len(candidates))
        if self._tolerance.is_exact:
            self._same_inputs = candidates.raw_scores.unique(dim=0, return_inverse=True)[1]
        elif self._recipe.geometry != "mask":
            # The engine's own box may lie this far off, and its overlaps with it.
            boxes, geometry = candidates.boxes.numpy(), self._recipe.geometry
            moved = self._tolerance.of_boxes(boxes, geometry)[:, :1]
            slack = (moved / np.maximum(sides(boxes, geometry), 2 * moved + 1e-30)).sum(axis=1)
            self._slack = torch.where(have_engine_boxes, 0, torch.from_numpy(slack))

    def near_ties(self) -> Iterator[NearTie]:
        """Each decision against a threshold that was within the tolerance."""
        for what, by, subjects in self._near:
            yield from (NearTie(what, by, subject) for subject in subjects.tolist())

    def above(
        self, what: str, values: Tensor, limit: Tensor | float, ids: Tensor, by: int = -1
    ) -> Tensor:
        verdicts, limit = values > limit, torch.as_tensor(limit)
        margin = self._margin(what, limit, ids, by)
        if self._recipe.overlap == "probiou" and what == "overlap":
            # It is one minus a root, so float32 cannot tell its least values from 0.
            margin = margin + 2.0**-24 * (values > 0)
        near = ((values - limit).abs() < margin).nonzero()[:, 0]
        if not len(near):
            return verdicts
        subjects, guesses = ids[near], verdicts[near]
        self._near.append((what, by, subjects))
        # A box that is not reported is gone one way or the other. Only its vote shows which.
        is_found, has_votes = self._rows_of(subjects) >= 0, self._recipe.vote != "none"
        if what in ("score", "decayed score"):
            guesses = is_found | (guesses & has_votes)
        elif what == "overlap" and self._recipe.decay == "none":
            guesses = ~is_found & (guesses | (not has_votes))
        guesses = guesses ^ self._reversed(what, subjects, by)
        self.followed += int((guesses != verdicts[near]).sum())
        return verdicts.index_put((near,), guesses)

    def order(self, what: str, values: Tensor, ids: Tensor) -> Tensor:
        if what == RANK and self._ranks_are_read():
            return super().order(what, values, ids)
        shifted, rows = self._shifted(what, values, ids)
        positions = torch.from_numpy(np.lexsort((rows.numpy(), -shifted.numpy())))
        of_found = values[positions[self._rows_of(ids[positions]) >= 0]]
        self.followed += int((of_found[1:] > of_found[:-1]).sum())
        return positions

    def best(self, what: str, values: Tensor, ids: Tensor) -> int:
        shifted, rows = self._shifted(what, values, ids)
        best = int(torch.where(shifted == shifted.max(), rows, rows.max() + 1).argmin())
        self.followed += best != super().best(what, values, ids)
        return best

    def best_classes(self, values: Tensor) -> Tensor:
        classes, count = super().best_classes(values), self._layout.classes
        if self._tolerance.is_exact and (self._layout.logits or not self._tolerance.score):
            return classes
        declined = [tie.subject // count for tie in self._reverse if tie.what == CLASS]
        likely = self._likely_ids[~torch.isin(self._likely_ids // count, torch.tensor(declined))]
        ids = torch.cat([self._found_ids[self._found_ids >= 0], likely])
        anchors, wanted = ids // count, ids % count
        best = values[anchors, classes[anchors]]
        margin = 2 * self._of_scores(best, self._layout.logits)
        changes = (wanted != classes[anchors]) & (best - values[anchors, wanted] <= margin)
        self.followed += int(changes.sum())
        return classes.index_put((anchors[changes],), wanted[changes])

    def _margin(self, what: str, limit: Tensor, ids: Tensor, by: int) -> Tensor:
        if what == "score":
            return self._of_scores(limit, self._ranks_logits)
        if what == "decayed score":
            share = self._tolerance.overlap if self._tolerance.is_exact else self._tolerance.decayed
            return share * self._candidates.scores[self._positions(ids)]
        slack = self._slack[self._positions(torch.cat([ids, torch.tensor([by])]))]
        return self._tolerance.overlap * limit.abs() + slack[:-1] + slack[-1]

    def _of_scores(self, values: Tensor, are_logits: bool = False) -> Tensor:
        if are_logits:
            return torch.full_like(values, self._tolerance.score)
        return torch.as_tensor(self._tolerance.of_scores(values.numpy()))

    def _ranks_are_read(self) -> bool:
        is_read = self._ranks_logits or self._recipe.rank == "quality" or not self._tolerance.score
        return self._tolerance.is_exact and is_read

    def _shifted(self, what: str, values: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each value as close to the engine's as the tolerance allows, and what breaks its ties.

        A candidate that the engine did not report gets the lowest value, so it loses a near-tie.
        """
        positions, rows = self._positions(ids), self._rows_of(ids)
        scores = self._candidates.scores[positions].double()
        is_quality = what == RANK and self._recipe.rank == "quality"
        values = scores if what == RANK and not is_quality else values.double()
        margin = self._of_scores(values)
        is_unchanged = values == scores
        if self._recipe.decay != "none":
            margin = torch.where(is_unchanged, margin, self._tolerance.decayed * scores)
        wanted = torch.cat([self._found_scores, torch.tensor([-torch.inf])])[rows]
        rises = self._reversed(RANK, ids) | (is_quality & (rows >= 0))
        shifted = torch.where(rises, torch.inf, wanted).clamp(values - margin, values + margin)
        if not self._tolerance.is_exact:
            return shifted, torch.where(rows < 0, len(self._found_ids), rows)
        # Equal inputs give equal scores in any engine, and then the lower id has to come first.
        group = self._same_inputs[positions]
        highest = shifted.new_full((len(self._candidates),), -torch.inf)
        highest.scatter_reduce_(0, group[is_unchanged], shifted[is_unchanged], "amax")
        return torch.where(is_unchanged, highest[group], shifted), ids

    def _positions(self, ids: Tensor) -> Tensor:
        return torch.searchsorted(self._candidates.ids, ids)

    def _rows_of(self, ids: Tensor) -> Tensor:
        """Where the engine has each, or -1."""
        if not len(self._found_ids):
            return torch.full_like(ids, -1)
        at = torch.searchsorted(self._found_ids, ids).clamp(max=len(self._found_ids) - 1)
        return torch.where(self._found_ids[at] == ids, self._found_rows[at], -1)

    def _reversed(self, what: str, ids: Tensor, by: int = -1) -> Tensor:
        subjects = [tie.subject for tie in self._reverse if (tie.what, tie.by) == (what, by)]
        return torch.isin(ids, torch.tensor(subjects, dtype=torch.long))
