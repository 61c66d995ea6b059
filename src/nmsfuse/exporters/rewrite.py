"""The graph surgery: a detector's tensors, the prelude, one target's NMS, and the epilogue."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx

from nmsfuse.choices import Format, Target, check_choice
from nmsfuse.errors import InputError, require
from nmsfuse.exporters.plugin import plugin_model
from nmsfuse.exporters.post_nms import Epilogue, Output, choose_outputs
from nmsfuse.exporters.pre_nms import Prelude, Prepared
from nmsfuse.graph import edit
from nmsfuse.graph.builder import Builder
from nmsfuse.graph.tensors import inputs_of, outputs_of, value_info
from nmsfuse.heads.late_decoding import LateHead
from nmsfuse.runtime import record as records
from nmsfuse.runtime.detector import Detector
from nmsfuse.runtime.record import Fused, Original, Record
from nmsfuse.spec import Recipe, TensorType
from nmsfuse.spec.head import Head, renamed

THRESHOLD_INPUTS = SCORE_INPUT, IOU_INPUT = "score_threshold", "iou_threshold"


@dataclass(frozen=True)
class GraphOptions:
    """How the NMS is put into the graph. None of this changes which boxes are kept."""

    target: Target = "onnx"
    format: Format = "tensors"
    indices: bool = False
    masks: bool = False
    runtime_thresholds: bool = False
    unroll: int | None = None
    log_variances: bool = False

    def __post_init__(self) -> None:
        check_choice("target", self.target, Target)
        check_choice("format", self.format, Format)
        if self.unroll is not None and self.target == "plugin":
            raise InputError("the plugin has no Loop to unroll: leave unroll out")

    def outputs(self, head: Head) -> tuple[Output, ...]:
        return choose_outputs(head, self.format, self.indices, self.masks, self.unroll is not None)


def free_names(detector: Detector, options: GraphOptions) -> Detector:
    """Rename the detector's tensors whose names the new inputs and outputs need."""
    proto = detector.model.proto
    wanted = {o.name for o in options.outputs(detector.head)} if not detector.outputs else set()
    wanted |= set(THRESHOLD_INPUTS if options.runtime_thresholds else ())
    staying = {*inputs_of(proto), *_surviving_outputs(proto, detector.head, options)}
    if clash := wanted & staying:
        raise InputError(f"the model's own input or output {min(clash)!r} is in the way: rename it")
    new = {
        name: edit.unused_name(proto, f"raw_{name}") for name in wanted & edit.tensor_names(proto)
    }
    edit.rename(proto, lambda name: new.get(name, name))
    return replace(detector, head=renamed(detector.head, lambda name: new.get(name, name)))


def fuse(
    detector: Detector,
    late: LateHead | None,
    seen: Mapping[str, TensorType],
    method: str,
    recipe: Recipe,
    options: GraphOptions,
) -> Fused:
    """Edits the detector's model. `seen` has the head's tensors in one run."""
    proto, frame = detector.model.proto, detector.frame
    head = late.head if late else detector.head
    prefix = edit.unused_name(proto, "nmsfuse/")
    original = Original(
        detector.head,
        {} if detector.outputs else outputs_of(proto),
        late and records.pack(late.decoder),
        edit.metadata_of(proto).get("end2end"),
        detector.inherited,
    )

    before, read = Builder(prefix + "before/"), head
    if options.runtime_thresholds:
        layout = replace(head.layout, score_threshold=SCORE_INPUT, iou_threshold=IOU_INPUT)
        read = replace(head, layout=layout)
    prepared = Prelude(before, read, frame, seen).prepare(options.log_variances)
    outputs = _outputs(detector, options)
    after = Builder(prefix + "after/")
    epilogue = Epilogue(after, prefix, head, prepared.layout.priors, frame, seen, recipe.max_det)
    types = {output.name: epilogue.add(output) for output in outputs}
    nms = _nms_model(recipe, prepared, options)

    # The host is raised while it is still whole, since the converter infers its shapes.
    needs_nothing_new = options.target == "plugin" and before.only_casts and after.only_casts
    if not (needs_nothing_new and edit.opset_of(proto) >= 9):
        _raise_host(proto, edit.opset_of(nms), detector.outputs, types)
    if options.target == "onnx":
        edit.raise_opset(nms, edit.opset_of(proto))
    edit.isolate(nms, prefix, {name: name for name in prepared.layout.inputs})
    for piece in (before.model({}), nms, after.model({})):
        edit.splice(proto, piece)
    _declare(detector, options, prepared, types)

    record = Record(
        method, recipe, options.target, head, prepared.layout, frame, detector.class_names,
        prefix, outputs, original, options.unroll,
    )  # fmt: skip
    records.write_record(proto, record)
    if options.format == "packed":
        # Ultralytics then skips its own NMS.
        records.set_metadata(proto, "end2end", "True")
    # `verify` reads all of the NMS's results, whichever of them the outputs show.
    edit.prune(proto, also=[info.name for info in nms.graph.output])
    edit.sort_nodes(proto)
    return Fused(detector.model, record, detector.notes)


def _outputs(detector: Detector, options: GraphOptions) -> tuple[Output, ...]:
    chosen = options.outputs(detector.head)
    if not detector.outputs:
        return chosen
    if options.format != "tensors":
        raise InputError("a replaced plugin's outputs stay as they are: leave the format out")
    kept = [o for o in detector.outputs if o.name not in ("det_indices", "is_exact")]
    return (*kept, *(o for o in chosen if o.content in ("indices", "is_exact")))


def _nms_model(recipe: Recipe, prepared: Prepared, options: GraphOptions) -> onnx.ModelProto:
    if options.target == "plugin":
        return plugin_model(recipe, *prepared)
    require("onnxscript", extra="cpu")
    from nmsfuse.exporters.standard import standard_model

    return standard_model(recipe, *prepared, options.unroll)


def _raise_host(
    proto: onnx.ModelProto, opset: int, gaps: tuple[Output, ...], types: Mapping[str, TensorType]
) -> None:
    """Where a plugin was taken out, its outputs stand in as inputs meanwhile."""
    missing = [output.name for output in gaps if output.name in types]
    proto.graph.input.extend(value_info(name, types[name]) for name in missing)
    edit.raise_opset(proto, opset)
    edit.keep_only(proto.graph.input, lambda info: info.name not in missing)


def _surviving_outputs(proto: onnx.ModelProto, head: Head, options: GraphOptions) -> list[str]:
    used_up = set(head.tensors)
    if head.masks and not options.masks:
        used_up.remove(head.masks.prototypes.tensor)
    return [info.name for info in proto.graph.output if info.name not in used_up]


def _declare(
    detector: Detector, options: GraphOptions, prepared: Prepared, types: Mapping[str, TensorType]
) -> None:
    """List the new inputs and outputs, under the model's own name for the batch."""
    proto = detector.model.proto
    firsts = (tensor.shape[0] for tensor in inputs_of(proto).values() if tensor.shape)
    batch = next((axis for axis in firsts if isinstance(axis, str)), "batch")

    def info(name: str, tensor: TensorType) -> onnx.ValueInfoProto:
        shape = tuple(batch if axis == "batch" else axis for axis in tensor.shape)
        return value_info(name, TensorType(tensor.dtype, shape))

    if options.runtime_thresholds:
        proto.graph.input.extend(info(name, prepared.types[name]) for name in THRESHOLD_INPUTS)
    old = {entry.name: entry for entry in proto.graph.output}
    if detector.outputs:
        ours = ("det_indices", "is_exact")
        order = [*(name for name in old if name not in ours), *(n for n in types if n in ours)]
    else:
        order = [*types, *_surviving_outputs(proto, detector.head, options)]
    edit.set_outputs(proto, [info(n, types[n]) if n in types else old[n] for n in order])
