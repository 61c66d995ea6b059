"""An NMS alone, as a model whose inputs are boxes and scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nmsfuse import files
from nmsfuse.choices import Format, Target
from nmsfuse.errors import InputError
from nmsfuse.exporters.fused import Fused
from nmsfuse.exporters.plan import GraphOptions, Plan
from nmsfuse.exporters.rewrite import rewrite
from nmsfuse.files import PathLike
from nmsfuse.graph.builder import Builder
from nmsfuse.graph.model import Model
from nmsfuse.runtime.attach import checked
from nmsfuse.spec import BOX_WIDTH, Field, Layout, Level, Settings, TensorType, limits
from nmsfuse.spec.head import Head
from nmsfuse.spec.inputs import InputSpec


def export(
    nms: Settings | None = None,
    output: PathLike | None = None,
    *,
    anchors: int | None,
    classes: int,
    batch: int | None = None,
    per_class_boxes: bool = False,
    mask_size: tuple[int, int] | None = None,
    half: bool = False,
    class_names: Sequence[str] = (),
    target: Target = "onnx",
    format: Format = "tensors",
    indices: bool = False,
    runtime_thresholds: bool = False,
    unroll: int | None = None,
) -> Fused:
    """Return the NMS as a model of its own, and write it to `output` if that is given.

    Its inputs are `boxes` [B,N,4] as corners and `scores` [B,N,C], then any of `quality` [B,N],
    `density` [B,N] and `variances` [B,N,4] that the method reads. Geometry "rotated" has 5 values
    a box and "box3d" has 7; "mask" takes `masks` [B,N,H,W]. None makes an axis dynamic.
    """
    options = GraphOptions(target, format, indices, False, runtime_thresholds, unroll)
    if output is not None:
        files.check_output(Path(output), "a model")
    limits.check_sizes(1 if batch is None else batch, 1 if anchors is None else anchors, classes)
    settings = (nms or Settings()).over(Settings("cluster"))
    recipe = settings.recipe(classes, class_names)
    of_masks = recipe.geometry == "mask"
    if of_masks != (mask_size is not None) or (of_masks and per_class_boxes):
        raise InputError(
            "geometry 'mask' needs a mask_size and shared masks; the others need neither"
        )

    shapes = "masks" if of_masks else "boxes"
    rows = (batch or "batch", anchors or "anchors")
    sizes = {
        shapes: mask_size or (*(classes,) * per_class_boxes, BOX_WIDTH[recipe.geometry]),
        "scores": (classes,),
        **{name: (4,) * (name == "variances") for name in recipe.predictions},
    }
    inputs = {
        n: TensorType("float16" if half else "float32", rows + size) for n, size in sizes.items()
    }
    predictions: dict[str, Any] = {name: Field(name) for name in recipe.predictions}
    levels = (Level(Field("scores"), Field(shapes)),)
    layout = Layout(levels, classes, per_class_boxes=per_class_boxes, **predictions)
    head = Head("boxes-scores", layout, recipe.geometry)
    spec = InputSpec(None, dynamic_batch=batch is None, dynamic_size=anchors is None)
    types = {n: TensorType(inputs[n].dtype, shape) for n, shape in spec.shapes(inputs).items()}
    plan = Plan(
        str(settings.method), recipe, options, head, head, spec, types, options.outputs(head),
        tuple(class_names),
    )  # fmt: skip
    # The "detector" passes its inputs straight on.
    return checked(rewrite(Model(Builder("").model(inputs, list(inputs))), plan), output)
