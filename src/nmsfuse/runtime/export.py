"""An NMS alone, as a model whose inputs are boxes and scores."""

from collections.abc import Sequence
from typing import Any

import onnx

from nmsfuse.choices import Format, Target
from nmsfuse.errors import InputError
from nmsfuse.exporters.pre_nms import Frame
from nmsfuse.exporters.rewrite import GraphOptions, fuse
from nmsfuse.files import PathLike
from nmsfuse.graph.builder import new_model
from nmsfuse.graph.model import Model
from nmsfuse.graph.tensors import value_info
from nmsfuse.images.feeds import input_shapes
from nmsfuse.runtime.attach import checked
from nmsfuse.runtime.detector import Detector
from nmsfuse.runtime.record import Fused
from nmsfuse.spec import BOX_WIDTH, Field, Layout, Level, Settings, TensorType, limits
from nmsfuse.spec.head import Head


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
    a box and "box3d" has 7; "mask" takes `masks` [B,N,H,W]. None leaves an axis open.
    """
    options = GraphOptions(target, format, indices, False, runtime_thresholds, unroll)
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
    infos = [value_info(*item) for item in inputs.items()]
    model = Model(new_model(onnx.helper.make_graph([], "nms", infos, infos)))
    predictions: dict[str, Any] = {name: Field(name) for name in recipe.predictions}
    levels = (Level(Field("scores"), Field(shapes)),)
    layout = Layout(levels, classes, per_class_boxes=per_class_boxes, **predictions)
    frame = Frame(None, dynamic_batch=batch is None, dynamic_size=anchors is None)
    detector = Detector(
        model, frame, Head("boxes-scores", layout, recipe.geometry), tuple(class_names)
    )
    examples = input_shapes(inputs, frame, 1, None)
    seen = {name: TensorType(inputs[name].dtype, shape) for name, shape in examples.items()}
    return checked(fuse(detector, None, seen, str(settings.method), recipe, options), output)
