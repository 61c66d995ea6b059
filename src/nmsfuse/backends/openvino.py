"""OpenVINO on the CPU, for which Polygraphy has no runner."""

import importlib.util
from typing import Any

import numpy as np
from polygraphy.backend.base import BaseRunner

from nmsfuse.arrays import Arrays
from nmsfuse.backends.libraries import uses_plugin
from nmsfuse.errors import InputError, MissingPartError
from nmsfuse.graph.model import Model


class OpenVinoRunner(BaseRunner):  # type: ignore[misc]
    """Compiles the model for each set of input shapes. With dynamic shapes, OpenVINO frees buffers
    that a Loop still has to read, whenever a call needs more memory than those before it."""

    def __init__(self, model: Model, threads: int) -> None:
        super().__init__(prefix="openvino-runner")
        if uses_plugin(model.proto):
            raise InputError("OpenVINO cannot run the plugin: attach with the onnx target")
        if importlib.util.find_spec("openvino") is None:
            raise MissingPartError("openvino is not installed: run pip install openvino")
        self._core = importlib.import_module("openvino").Core()
        self._network = self._core.read_model(model.proto.SerializeToString())
        # It would otherwise compute in bfloat16 or float16 wherever the processor can.
        self._settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        self._compiled: dict[tuple[tuple[int, ...], ...], Any] = {}
        self._outputs = [info.name for info in model.proto.graph.output]

    def infer_impl(self, feed_dict: Arrays) -> Arrays:
        """By position, since OpenVINO may give a tensor the name of one that it merged it with."""
        shapes = tuple(array.shape for array in feed_dict.values())
        if shapes not in self._compiled:
            network = self._network.clone()
            network.reshape({position: list(shape) for position, shape in enumerate(shapes)})
            self._compiled[shapes] = self._core.compile_model(network, "CPU", self._settings)
        results = self._compiled[shapes](list(feed_dict.values())).to_tuple()
        return dict(zip(self._outputs, map(np.array, results), strict=True))
