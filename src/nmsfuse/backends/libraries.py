"""Where the native libraries are."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from nmsfuse.choices import Library, check_choice
from nmsfuse.errors import MissingPartError
from nmsfuse.spec.node import DOMAIN

if TYPE_CHECKING:
    import onnx

_NEEDS = {
    "onnxruntime": "a C++ compiler",
    "cuda": "nvcc on PATH",
    "tensorrt": "nvcc on PATH and TensorRT's headers installed, or TENSORRT_ROOT set to them",
}


def uses_plugin(model: "onnx.ModelProto") -> bool:
    return any(entry.domain == DOMAIN for entry in model.opset_import)


def library_path(part: Library) -> str:
    """The plugin library for an engine, or with "cuda" the C library."""
    check_choice("library", part, Library)
    pattern = {"win32": "{}.dll", "darwin": "lib{}.dylib"}.get(sys.platform, "lib{}.so")
    from nmsfuse import _native

    path = Path(_native.__file__).with_name(pattern.format(f"nmsfuse_{part}"))
    if not path.exists():
        raise MissingPartError(
            f"the {part} library was not built: install nmsfuse again with {_NEEDS[part]}"
        )
    return str(path)
