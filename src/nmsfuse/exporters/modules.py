"""The tensor-only forms, for users to put at the end of their own models."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nmsfuse.errors import InputError
from nmsfuse.exporters.traced import TracedNMS
from nmsfuse.spec import Layout, Settings
from nmsfuse.spec.plain import plain_inputs, plain_layout


class NMSModule(nn.Module):
    """Any NMS as a module that `torch.onnx.export` turns into standard operators.

    With `unroll` and a `top_k` in the settings it exports with no Loop, and has a sixth result,
    `is_exact` [B,1].
    """

    def __init__(
        self,
        nms: Settings,
        classes: int,
        *,
        per_class_boxes: bool = False,
        unroll: int | None = None,
        class_names: Sequence[str] = (),
    ) -> None:
        super().__init__()
        recipe = nms.recipe(classes, class_names)
        layout = Layout.plain(classes, recipe.predictions, per_class_boxes=per_class_boxes)
        self.traced = TracedNMS(recipe, layout, unroll)

    def forward(
        self,
        boxes: Tensor,
        scores: Tensor,
        quality: Tensor | None = None,
        density: Tensor | None = None,
        variances: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Count [B,1], boxes [B,K,4], scores, classes and indices [B,K], as in `Detections`."""
        tensors = plain_inputs(boxes, scores, quality, density, variances)
        recipe, layout = self.traced.recipe, self.traced.layout
        if torch.compiler.is_compiling():
            # A loop cannot close over two views of one tensor. The copies export as none.
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        else:
            shapes = {name: tensor.shape for name, tensor in tensors.items()}
            if scores.ndim != 3 or plain_layout(recipe, shapes) != layout:
                kind = "a box for each class" if layout.per_class_boxes else "shared boxes"
                raise InputError(
                    f"this module was made for scores [B,N,{layout.classes}] and {kind}"
                )
        count, found, *rest = self.traced(*tensors.values())
        if recipe.geometry == "mask":
            found = found.unflatten(2, boxes.shape[2:])
        return count, found, *rest
