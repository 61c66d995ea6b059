"""The reference from raw tensors to padded detections, for a whole batch."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nmsfuse.reference.candidates import find_candidates
from nmsfuse.reference.referee import Referee
from nmsfuse.reference.suppression import suppress
from nmsfuse.spec import Detections, Layout, Recipe


def run(recipe: Recipe, layout: Layout, tensors: Mapping[str, Tensor]) -> Detections[Tensor]:
    referee = Referee()
    images = [
        suppress(find_candidates(recipe, layout, tensors, index, referee), recipe, referee)
        for index in range(len(tensors[layout.inputs[0]]))
    ]

    def padded(columns: list[Tensor], fill: int = 0) -> Tensor:
        shape = (len(columns), recipe.max_det, *columns[0].shape[1:])
        batch = columns[0].new_full(shape, fill)
        for rows, column in zip(batch, columns, strict=True):
            rows[: len(column)] = column
        return batch

    return Detections(
        count=torch.tensor([[len(image.ids)] for image in images], dtype=torch.int32),
        boxes=padded([image.boxes for image in images]),
        scores=padded([image.scores for image in images]),
        classes=padded([image.ids % layout.classes for image in images]).int(),
        indices=padded([image.ids // layout.classes for image in images], fill=-1).int(),
    )
