"""TensorRT-RTX builds real engines with no GPU. It cannot run them."""

import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.paths import missing, not_when_quick


@functools.cache
def _environment():
    libraries = importlib.util.find_spec("tensorrt_rtx_libs")
    if libraries is None:
        missing("tensorrt-rtx is not installed")
    # Its ONNX parser opens the library by a name that the wheel does not have.
    links = tempfile.TemporaryDirectory()
    Path(links.name, "libtensorrt_rtx.so").symlink_to(
        Path(libraries.origin).with_name("libtensorrt_rtx.so.1")
    )
    return links, {**os.environ, "LD_LIBRARY_PATH": links.name, "POLYGRAPHY_USE_TENSORRT_RTX": "1"}


def python_with_rtx(*arguments):
    not_when_quick("it builds an engine")
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=_environment()[1], capture_output=True, text=True, check=False
    )


def assert_builds(fused, folder, *options):
    """Returns the engine."""
    fused.save(folder / "model.onnx")
    result = python_with_rtx(
        "-m", "nmsfuse", "build", folder / "model.onnx", "-o", folder / "model.plan", *options
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert "not found in plugin node" not in result.stdout + result.stderr
    return (folder / "model.plan").read_bytes()
