"""From a head's raw tensors to one image's candidates."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from nmsfuse.reference.reader import ImageReader
from nmsfuse.reference.referee import Referee
from nmsfuse.spec import Layout, Recipe
from nmsfuse.spec.recipe import MIN_VARIANCE


@dataclass(frozen=True)
class Candidates:
    """One row for each candidate."""

    ids: Tensor  # anchor * classes + class
    groups: Tensor  # only candidates of one group interact
    boxes: Tensor
    scores: Tensor
    raw_scores: Tensor  # [n,2]: the class value and the objectness, as the head gave them
    ranks: Tensor  # the score, its logit, or a predicted quality
    min_scores: Tensor  # a decayed score has to stay above this
    thresholds: Tensor  # the overlap above which this box suppresses another
    variances: Tensor

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Tensor) -> "Candidates":
        return Candidates(*(getattr(self, column.name)[rows] for column in fields(self)))


def find_candidates(
    recipe: Recipe, layout: Layout, tensors: Mapping[str, Tensor], index: int, referee: Referee
) -> Candidates:
    """The candidates of image `index`, in order of anchor and then class."""
    image = ImageReader(layout, tensors, index)
    limits = image.threshold(layout.score_threshold, recipe.score).expand(layout.classes)
    if recipe.class_scores:
        own = torch.tensor(recipe.class_scores)
        limits = torch.where(own < 0, limits, own)

    anchors, classes, values = _class_values(image, recipe, layout, referee)
    ids = anchors * layout.classes + classes
    has_objectness = layout.levels[0].objectness is not None
    objectness = image.objectness()[anchors, 0]
    scores = image.scores(values, objectness)
    if layout.logits and not has_objectness:
        ranks, rank_limits = values, limits.double().clamp(0, 1).logit().float()
    else:
        ranks, rank_limits = scores, limits
    passed = referee.above("score", ranks, rank_limits[classes], ids)
    rows = (passed & values.isfinite() & objectness.isfinite()).nonzero()[:, 0]
    anchors, classes = anchors[rows], classes[rows]

    boxes = image.boxes(anchors, classes, recipe.geometry)
    quality = image.of_head(layout.quality)[anchors]
    density = image.of_head(layout.density)[anchors]
    variances = image.of_head(layout.variances, 4)[anchors]
    iou = image.threshold(layout.iou_threshold, recipe.iou).expand(len(rows))
    min_scores = limits if recipe.min_score < 0 else torch.full_like(limits, recipe.min_score)
    groups = torch.tensor(recipe.class_groups or range(layout.classes))
    candidates = Candidates(
        ids=ids[rows],
        groups=torch.zeros_like(classes) if recipe.agnostic else groups[classes],
        boxes=boxes,
        scores=scores[rows],
        raw_scores=torch.stack([values[rows], objectness[rows]], dim=1),
        ranks=quality[:, 0] if recipe.rank == "quality" else ranks[rows],
        min_scores=min_scores[classes],
        thresholds=torch.maximum(iou, density[:, 0]) if recipe.adaptive else iou,
        variances=variances.clamp(min=MIN_VARIANCE),
    )
    return candidates[torch.cat([boxes, quality, density, variances], dim=1).isfinite().all(dim=1)]


def _class_values(
    image: ImageReader, recipe: Recipe, layout: Layout, referee: Referee
) -> tuple[Tensor, Tensor, Tensor]:
    """The (anchor, class) pairs that may become candidates, with the head's value for each."""
    values = image.of_levels("scores", layout.score_channels)
    anchors = torch.arange(image.anchors)
    if layout.labels:
        labels = image.of_head(layout.labels)[:, 0]
        known = (labels >= 0) & (labels < layout.classes)
        return anchors[known], labels[known].long(), values[known, 0]
    if recipe.multi_label:
        classes = torch.arange(layout.classes).repeat(image.anchors)
        return anchors.repeat_interleave(layout.classes), classes, values.flatten()
    values = values.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    classes = referee.best_classes(values)
    return anchors, classes, values[anchors, classes]
