"""Each writes an optimised copy of a model's file."""

import subprocess

import onnx
import onnxruntime

from nmsfuse.backends.onnxruntime import session_options
from tests.support.paths import built


def by_onnxruntime(level):
    def optimise(source, result):
        options = session_options(onnx.load(source))
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.optimized_model_filepath = result
        onnxruntime.InferenceSession(source, options)

    return optimise


def by_onnxslim(source, result):
    script = f"import onnxslim; onnxslim.slim({source!r}, {result!r})"
    subprocess.run([built("ultralytics/bin/python"), "-c", script], check=True, capture_output=True)
