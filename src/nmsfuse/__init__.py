"""Any non-maximum suppression in a detector's ONNX graph, proved equal to a PyTorch reference."""

import importlib
from typing import TYPE_CHECKING, Any

from nmsfuse.errors import InputError, MissingPartError, NmsfuseError, ParityError, require

if TYPE_CHECKING:
    from nmsfuse.accuracy.evaluation import evaluate
    from nmsfuse.accuracy.tuning import tune
    from nmsfuse.exporters.modules import NMSModule
    from nmsfuse.runtime.attach import attach
    from nmsfuse.runtime.build import build
    from nmsfuse.runtime.detect import detect
    from nmsfuse.runtime.direct import NMS
    from nmsfuse.runtime.export import export
    from nmsfuse.runtime.libraries import library_path
    from nmsfuse.runtime.lists import batched_nms, nms, nms_rotated
    from nmsfuse.runtime.replay import replay
    from nmsfuse.runtime.verify import verify
    from nmsfuse.spec import Detections

__all__ = [
    "NMS", "Detections", "InputError", "MissingPartError", "NMSModule", "NmsfuseError",
    "ParityError", "attach", "batched_nms", "build", "detect", "evaluate", "export",
    "library_path", "nms", "nms_rotated", "replay", "tune", "verify",
]  # fmt: skip

# Each loads on first use, so that arrays need no torch and `nmsfuse --help` is instant.
_HOMES = {
    "NMS": "runtime.direct",
    "Detections": "spec",
    "evaluate": "accuracy.evaluation",
    "tune": "accuracy.tuning",
    "NMSModule": "exporters.modules",
    "library_path": "runtime.libraries",
    **dict.fromkeys(("nms", "batched_nms", "nms_rotated"), "runtime.lists"),
    **{
        name: f"runtime.{name}"
        for name in ("attach", "build", "detect", "export", "replay", "verify")
    },
}
_NEED_TORCH = ("NMSModule", "attach", "evaluate", "export", "tune", "verify")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nmsfuse' has no attribute {name!r}")
    if name in _NEED_TORCH:
        require("torch", extra="cpu")
    value = globals()[name] = getattr(importlib.import_module(f"nmsfuse.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
