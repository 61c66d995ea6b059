"""What a model is, and why it is taken to be that."""

from typing import Any

from nmsfuse.files import PathLike
from nmsfuse.heads import catalog
from nmsfuse.heads.late_decoding import find_late_head
from nmsfuse.runtime.detector import examine
from nmsfuse.runtime.record import Fused, ModelSource, load_model, read_record
from nmsfuse.runtime.summary import fused_summary, head_summary, signature_summary


def inspect_model(
    source: ModelSource,
    head: PathLike | None = None,
    size: tuple[int, int] | None = None,
    **changes: Any,
) -> dict[str, Any]:
    model = load_model(source)
    if record := read_record(model.proto):
        return fused_summary(Fused(model, record))
    signature = signature_summary(model.proto)
    found = examine(model, head, size, changes)
    family = catalog.families().get(found.head.name)
    return {
        **signature,
        **head_summary(found.head, found.frame),
        "meaning": family and family.summary,
        "why": found.reason,
        "ruled_out": dict(found.ruled_out),
        "late_decoding": find_late_head(model, found.frame, found.head) is not None,
        "notes": list(found.notes),
    }
