"""What overlapping does to a score or to a box."""

import torch
from torch import Tensor

from nmsfuse.reference.overlap import center_distance, ratio
from nmsfuse.spec import Recipe


def decay_factor(
    overlaps: Tensor, suppressed: Tensor, box: Tensor, others: Tensor, recipe: Recipe
) -> Tensor:
    """What `box` multiplies the scores of `others` by. `suppressed`: those over its threshold."""
    factor = _curve(overlaps, recipe)
    if recipe.decay == "linear" or recipe.adaptive:
        factor = torch.where(suppressed, factor, 1)
    if recipe.penalty == "distance":
        eased = factor + center_distance(box, others).nan_to_num(0) ** recipe.beta
        factor = eased.clamp(max=1)
    return factor


def matrix_factor(overlaps: Tensor, own_worst: Tensor, recipe: Recipe) -> Tensor:
    """Matrix NMS's decay, which forgives as much as the suppressor is overlapped itself."""
    if recipe.decay == "gaussian":
        return torch.exp((own_worst * own_worst - overlaps * overlaps) / recipe.sigma)
    # An exact duplicate has no say: the box that it duplicates gives the same penalty.
    return torch.where(own_worst < 1, (1 - overlaps) / (1 - own_worst), 1)


def weighted_mean(box: Tensor, own_weight: Tensor, voters: Tensor, weights: Tensor) -> Tensor:
    """Averages offsets, so that a box with no voters stays exactly where it is."""
    return box + ratio((weights * (voters - box)).sum(dim=0), own_weight + weights.sum(dim=0))


def variance_weights(overlaps: Tensor, variances: Tensor, recipe: Recipe) -> Tensor:
    return torch.exp(-(1 - overlaps).square() / recipe.vote_sigma)[:, None] / variances


def _curve(overlaps: Tensor, recipe: Recipe) -> Tensor:
    if recipe.decay == "gaussian":
        return torch.exp(-(overlaps * overlaps) / recipe.sigma)
    return 1 - overlaps
