"""A fused model as a TensorRT engine."""

from collections.abc import Sequence
from pathlib import Path

import onnx

from nmsfuse import files
from nmsfuse.backends import tensorrt
from nmsfuse.errors import InputError
from nmsfuse.graph.precision import lower_to_half
from nmsfuse.graph.tensors import inputs_of
from nmsfuse.images.feeds import input_shapes
from nmsfuse.runtime.record import Fused, ModelSource, load_fused


def build(
    fused: ModelSource,
    output: files.PathLike,
    *,
    batches: Sequence[int] = (),
    sizes: Sequence[tuple[int, int]] = (),
    half: bool = False,
    embed_plugin: bool = True,
    timing_cache: files.PathLike | None = None,
) -> None:
    """Write a TensorRT engine for this machine's GPU.

    `batches` and `sizes` (height, width) bound the axes that the model leaves open: one value, or
    the smallest and the largest, or the smallest, the usual and the largest. With `half` the
    detector computes in float16 and the NMS stays in float32.
    """
    loaded, path = load_fused(fused), Path(output)
    files.refuse_overwrite(path, *loaded.model.sources)
    profile = _profile(loaded, batches, sizes)
    if half:
        lower_to_half(loaded.proto, spares=lambda node: _is_ours(node, loaded))
    cache = Path(timing_cache) if timing_cache else None
    with files.replacing(path) as file:
        file.write(tensorrt.serialized_engine(loaded.model, profile, embed_plugin, cache))


def _is_ours(node: onnx.NodeProto, fused: Fused) -> bool:
    return node.name.startswith(fused.record.prefix)


def _profile(
    fused: Fused, batches: Sequence[int], sizes: Sequence[tuple[int, int]]
) -> tensorrt.Profile:
    frame = fused.record.frame
    for name, given, is_open in (
        ("batch", batches, frame.dynamic_batch),
        ("size", sizes, frame.dynamic_size),
    ):
        if given and not is_open:
            raise InputError(
                f"the model's {name} is fixed: leave it out, or export a dynamic model"
            )
        if len(given) > 3 or list(given) != sorted(given):
            raise InputError(f"give up to three values of {name}, from the smallest to the largest")
    if min(batches, default=1) < 1:
        raise InputError("a batch must be at least 1")
    picks = {1: (0, 0, 0), 2: (0, 1, 1), 3: (0, 1, 2)}
    every_batch, every_size = list(batches or [1]), [*sizes] or [frame.size or (1, 1)]
    inputs = inputs_of(fused.proto)
    low, usual, high = (
        input_shapes(inputs, frame, every_batch[b], every_size[s])
        for b, s in zip(picks[len(every_batch)], picks[len(every_size)], strict=True)
    )
    return {name: (low[name], usual[name], high[name]) for name in inputs}
