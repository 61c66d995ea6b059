"""The two loops that every method runs on: in a fixed rank order, or selecting one box a round."""

from typing import NamedTuple

import torch
from torch import Tensor

from nmsfuse.reference import effects
from nmsfuse.reference.candidates import Candidates
from nmsfuse.reference.overlap import overlap, proximity
from nmsfuse.reference.referee import Referee
from nmsfuse.spec import Recipe


class Survivors(NamedTuple):
    """One image's detections, best first."""

    ids: Tensor
    boxes: Tensor
    scores: Tensor


def suppress(candidates: Candidates, recipe: Recipe, referee: Referee) -> Survivors:
    ranked = candidates[referee.order("rank", candidates.ranks, candidates.ids)]
    if recipe.top_k:
        ranked = ranked[torch.arange(min(recipe.top_k, len(ranked)))]
    if recipe.suppressors == "selected":
        return _by_selection(ranked, recipe, referee)
    return _in_rank_order(ranked, recipe, referee)


def _in_rank_order(ranked: Candidates, recipe: Recipe, referee: Referee) -> Survivors:
    """Each box in turn acts on the boxes of its group that rank below it."""
    ids, boxes, scores = ranked.ids, ranked.boxes, ranked.scores.clone()
    suppressed = torch.zeros(len(ranked), dtype=torch.bool)
    worst = torch.zeros(len(ranked))
    votes_for: dict[int, tuple[Tensor, Tensor]] = {}
    kept: list[int] = []

    for i in range(len(ranked)):
        if recipe.keeps_order and len(kept) == recipe.max_det:
            break
        if i % 256 == 0 and _are_final(scores[:i], ranked, recipe):
            break
        if not suppressed[i]:
            kept.append(i)
        elif recipe.suppressors == "kept":
            continue
        below = i + 1 + (ranked.groups[i + 1 :] == ranked.groups[i]).nonzero()[:, 0]
        if not len(below):
            continue
        overlaps = overlap(boxes[i], boxes[below], recipe)
        hit = referee.above("overlap", overlaps, ranked.thresholds[i], ids[below], int(ids[i]))
        first_hit = hit & ~suppressed[below]
        suppressed[below] |= hit

        if recipe.penalty == "matrix":
            factor = effects.matrix_factor(overlaps, worst[i], recipe)
            scores[below] = torch.minimum(scores[below], ranked.scores[below] * factor)
            worst[below] = torch.maximum(worst[below], overlaps)
        elif recipe.decay != "none":
            scores[below] *= effects.decay_factor(overlaps, hit, boxes[i], boxes[below], recipe)
        if recipe.rank == "quality":
            scores[i] = torch.cat([scores[i, None], scores[below[first_hit]]]).max()
        if recipe.vote != "none":
            votes = first_hit if recipe.vote == "weighted-first" else hit
            if recipe.vote_iou >= 0:
                votes = referee.above("vote", overlaps, recipe.vote_iou, ids[below], int(ids[i]))
            votes_for[i] = below[votes], overlaps[votes]

    moved = boxes.clone()
    for i, (voters, overlaps) in votes_for.items():
        weights = (scores[voters] * overlaps)[:, None]
        moved[i] = effects.weighted_mean(boxes[i], scores[i], boxes[voters], weights)

    rows = torch.tensor(kept, dtype=torch.long)
    if recipe.decay != "none":
        rows = referee.above("decayed score", scores, ranked.min_scores, ids).nonzero()[:, 0]
    if not recipe.keeps_order:
        rows = rows[ids[rows].argsort()]
        rows = rows[referee.order("final score", scores[rows], ids[rows])][: recipe.max_det]
    return Survivors(ids[rows], moved[rows], scores[rows])


def _are_final(visited: Tensor, ranked: Candidates, recipe: Recipe) -> bool:
    """Scores only fall, so nothing can change once enough results are clearly above the rest."""
    if recipe.decay == "none" or recipe.vote != "none":
        return False
    bar = torch.maximum(ranked.min_scores[: len(visited)], ranked.scores[len(visited)])
    return int((visited > 1.01 * bar).sum()) >= recipe.max_det


def _by_selection(ranked: Candidates, recipe: Recipe, referee: Referee) -> Survivors:
    """The best live box is selected, and acts on the live boxes of its group."""
    pool = ranked if recipe.decay == "none" else ranked[ranked.ids.argsort()]
    ids, boxes, scores = pool.ids, pool.boxes.clone(), pool.scores.clone()
    live = torch.ones(len(pool), dtype=torch.bool)
    if recipe.decay != "none":
        live = referee.above("decayed score", scores, pool.min_scores, ids)
    selected: list[int] = []

    while len(selected) < recipe.max_det and live.any():
        rows = live.nonzero()[:, 0]
        best = 0 if recipe.decay == "none" else referee.best("final score", scores[rows], ids[rows])
        i = int(rows[best])
        selected.append(i)
        live[i] = False
        peers = (live & (pool.groups == pool.groups[i])).nonzero()[:, 0]
        box, others, by = pool.boxes[i], pool.boxes[peers], int(ids[i])

        if recipe.vote == "relocation":
            near = referee.above(
                "proximity", -proximity(box, others), -recipe.proximity, ids[peers], by
            )
            own_weight, weights = torch.tensor(float(recipe.include_top)), near[:, None].float()
            box = boxes[i] = effects.weighted_mean(box, own_weight, others[near], weights[near])
        overlaps = overlap(box, others, recipe)
        if recipe.vote == "variance":
            limit = pool.thresholds[i] if recipe.vote_iou < 0 else recipe.vote_iou
            votes = referee.above("vote", overlaps, limit, ids[peers], by)
            weights = effects.variance_weights(overlaps, pool.variances[peers], recipe)[votes]
            boxes[i] = effects.weighted_mean(box, 1 / pool.variances[i], others[votes], weights)

        hit = referee.above("overlap", overlaps, pool.thresholds[i], ids[peers], by)
        if recipe.decay == "none":
            live[peers] = ~hit
        else:
            scores[peers] *= effects.decay_factor(overlaps, hit, box, others, recipe)
            min_scores = pool.min_scores[peers]
            live[peers] = referee.above("decayed score", scores[peers], min_scores, ids[peers])

    rows = torch.tensor(selected, dtype=torch.long)
    return Survivors(ids[rows], boxes[rows], scores[rows])
