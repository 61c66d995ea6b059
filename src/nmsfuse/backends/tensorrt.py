"""Builds and runs TensorRT engines, through Polygraphy."""

import contextlib
import importlib
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from nmsfuse.arrays import Arrays
from nmsfuse.backends.libraries import library_path
from nmsfuse.errors import InputError, require
from nmsfuse.graph.model import Model
from nmsfuse.spec.node import DOMAIN

Shape = tuple[int, ...]
# The smallest, the usual and the largest shape of each input.
Profile = Mapping[str, tuple[Shape, Shape, Shape]]


def serialized_engine(
    model: Model, profile: Profile, embed_plugin: bool = True, timing_cache: Path | None = None
) -> bytes:
    """The network is strongly typed, so each tensor has the type that the file gives."""
    trt, backend = _tensorrt()
    uses_plugin = any(entry.domain == DOMAIN for entry in model.proto.opset_import)
    plugins = [library_path("tensorrt")] if uses_plugin else []
    with _errors_as_ours(), tempfile.TemporaryDirectory() as folder:
        builder, network = backend.create_network(strongly_typed=True)
        for plugin in plugins:
            builder.get_plugin_registry().load_library(plugin)
        parser = trt.OnnxParser(network, backend.get_trt_logger())
        weights = model.sources[0] if model.weights_folder else Path(folder)
        if not parser.parse(model.proto.SerializeToString(), str(weights)):
            cause = "; ".join(parser.get_error(i).desc() for i in range(parser.num_errors))
            raise InputError(f"TensorRT cannot read the model: {cause}")
        shapes = backend.Profile()
        for name, limits in profile.items():
            shapes.add(name, *limits)
        cache = str(timing_cache) if timing_cache else None
        known = cache if timing_cache and timing_cache.exists() else None
        config = backend.create_config(builder, network, profiles=[shapes], load_timing_cache=known)
        if embed_plugin and plugins:
            config.plugins_to_serialize = plugins
        return bytes(backend.engine_bytes_from_network((builder, network), config, cache))


def runner(model: Model) -> Callable[[Arrays], list[Any]]:
    """Builds an engine for each set of input shapes that it meets."""
    trt, backend = _tensorrt()
    runtime = trt.Runtime(backend.get_trt_logger())
    runtime.engine_host_code_allowed = True  # for the plugin that these engines embed
    runners: dict[tuple[Shape, ...], Any] = {}
    active = contextlib.ExitStack()

    def infer(feeds: Arrays) -> list[Any]:
        key = tuple(array.shape for array in feeds.values())
        if key not in runners:
            profile = {name: (a.shape, a.shape, a.shape) for name, a in feeds.items()}
            with _errors_as_ours():
                engine = backend.EngineFromBytes(serialized_engine(model, profile), runtime=runtime)
                runners[key] = active.enter_context(backend.TrtRunner(engine))
        # Polygraphy reuses its output buffers.
        results = runners[key].infer(feeds)
        return [np.array(results[info.name]) for info in model.proto.graph.output]

    weakref.finalize(infer, active.close)
    return infer


def _tensorrt() -> tuple[ModuleType, ModuleType]:
    """TensorRT, or TensorRT-RTX where Polygraphy's own switch asks for that."""
    wants_rtx = os.environ.get("POLYGRAPHY_USE_TENSORRT_RTX", "0") != "0"
    trt = require("tensorrt_rtx" if wants_rtx else "tensorrt", extra="tensorrt")
    return trt, importlib.import_module("polygraphy.backend.trt")


@contextlib.contextmanager
def _errors_as_ours() -> Iterator[None]:
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    try:
        with G_LOGGER.verbosity(G_LOGGER.WARNING):
            yield
    except PolygraphyException as error:
        raise InputError(f"TensorRT failed: {error}") from error
