"""The settings as a callable, straight onto the kernels."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nmsfuse.errors import InputError, require
from nmsfuse.ops.kernels import CpuKernel
from nmsfuse.ops.lists import is_tensor
from nmsfuse.spec import Detections, Layout, Recipe, Settings
from nmsfuse.spec.plain import plain_inputs, plain_layout

_READ_IN_PLACE = (np.dtype(np.float32), np.dtype(np.float16))


@dataclass(frozen=True)
class NMS(Settings):
    """An NMS: give it to `attach` or `export`, or call it on boxes and scores.

    None means the detector family's or the method's own value. Where neither has one: method
    "cluster", score 0.25, iou 0.45, max_det 300, and every switch off. docs/methods.md explains
    each setting.
    """

    def __call__(
        self,
        boxes: Any,
        scores: Any,
        *,
        quality: Any = None,
        density: Any = None,
        variances: Any = None,
    ) -> Detections[Any]:
        """Detections from corner `boxes` [B,N,4] or [B,N,C,4] and `scores` [B,N,C].

        NumPy arrays give arrays, and CPU or CUDA tensors give tensors. float32 and float16 are
        read in place; other types are computed as float32. For one image, leave B out, and C too
        if it is 1: the results then have no batch axis and no spare rows.
        """
        given = plain_inputs(boxes, scores, quality, density, variances)
        as_tensors = is_tensor(scores)
        inputs = {name: _readable(value, scores, as_tensors) for name, value in given.items()}
        rank = inputs["scores"].ndim
        if rank not in (1, 2, 3):
            raise InputError(
                f"scores must be [B,N,C], [N,C] or [N], not {list(inputs['scores'].shape)}"
            )
        if rank < 3:
            inputs = {name: values[None] for name, values in inputs.items()}
            inputs["scores"] = inputs["scores"][..., None] if rank == 1 else inputs["scores"]
        found = self._plan(inputs).run(list(inputs.values()), as_tensors)
        if rank == 3:
            return found
        count = found.count[0, 0]
        rows = 0, slice(int(count))
        return Detections(
            count, found.boxes[rows], found.scores[rows], found.classes[rows], found.indices[rows]
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plans"}

    @cached_property
    def _plans(self) -> "dict[Any, _Plan]":
        return {}

    def _plan(self, inputs: dict[str, Any]) -> "_Plan":
        shapes = {name: values.shape for name, values in inputs.items()}
        # Only the kernel checks the batch and the anchors again, so they may vary freely.
        key = tuple([(name, len(shape), shape[2:]) for name, shape in shapes.items()])
        plan = self._plans.get(key)
        if plan is None or len({shape[:2] for shape in shapes.values()}) > 1:
            recipe = self.recipe(shapes["scores"][2])
            plan = self._plans[key] = _Plan(recipe, plain_layout(recipe, shapes))
        return plan


class _Plan:
    def __init__(self, recipe: Recipe, layout: Layout) -> None:
        self._recipe, self._layout = recipe, layout
        self._on_devices: dict[Any, Any] = {}

    @cached_property
    def _kernel(self) -> CpuKernel:
        return CpuKernel(self._recipe, self._layout)

    def run(self, inputs: list[Any], as_tensors: bool) -> Detections[Any]:
        if self._recipe.geometry == "mask":
            return self._on_masks(inputs, as_tensors)
        if not as_tensors:
            return self._kernel.run(inputs)
        device = inputs[0].device
        if device.type == "cuda":
            return self._on_cuda(inputs, device)
        found = self._kernel.run([tensor.cpu().numpy() for tensor in inputs])
        return Detections(
            *(sys.modules["torch"].from_numpy(a).to(device) for a in vars(found).values())
        )

    def _on_cuda(self, inputs: list[Any], device: Any) -> Detections[Any]:
        if device not in self._on_devices:
            from nmsfuse.ops import cuda

            self._on_devices[device] = cuda.CudaKernel(
                cuda.kernels(), self._recipe, self._layout, device
            )
        return self._on_devices[device].run(inputs)

    def _on_masks(self, inputs: list[Any], as_tensors: bool) -> Detections[Any]:
        """The work is a matrix product, so the tensor-only form serves."""
        torch = require("torch", extra="cpu")
        from nmsfuse.exporters.traced import TracedNMS

        tensors = [torch.as_tensor(values) for values in inputs]
        count, masks, *rest = TracedNMS(self._recipe, self._layout).to(tensors[0].device)(*tensors)
        results = (count, masks.unflatten(2, tensors[0].shape[2:]), *rest)
        return Detections(*(result if as_tensors else result.numpy() for result in results))


def _readable(values: Any, scores: Any, as_tensor: bool) -> Any:
    """As the kernels take it. Three axes may have any strides; a fourth has to follow the third."""
    if as_tensor:
        torch = sys.modules["torch"]
        tensor = torch.as_tensor(values, device=scores.device).detach()
        tensor = tensor if tensor.dtype in (torch.float32, torch.float16) else tensor.float()
        return tensor.contiguous() if tensor.ndim > max(scores.ndim, 2) else tensor
    array = np.asarray(values)
    if array.dtype not in _READ_IN_PLACE or not array.flags.aligned:
        array = array.astype(np.float32)
    return np.ascontiguousarray(array) if array.ndim > 2 and array.ndim > np.ndim(scores) else array
