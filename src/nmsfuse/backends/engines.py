"""Every engine behind one interface: a function from named inputs to named outputs."""

import importlib.util
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx

from nmsfuse.arrays import Arrays
from nmsfuse.backends import tensorrt
from nmsfuse.backends.libraries import library_path
from nmsfuse.choices import Engine, check_choice
from nmsfuse.errors import InputError, MissingPartError, require
from nmsfuse.graph import edit
from nmsfuse.graph.model import Model
from nmsfuse.graph.tensors import inputs_of
from nmsfuse.spec.node import DOMAIN

Runner = Callable[[Arrays], Arrays]


def open_engine(model: Model, engine: Engine = "cpu", threads: int = 0) -> Runner:
    """The runner takes from its argument the inputs that the model has. 0 threads means all."""
    check_choice("engine", engine, Engine)
    if engine == "tensorrt":
        infer = tensorrt.runner(model)
    elif engine == "openvino":
        infer = _explained(_openvino, engine)(model, threads)
    else:
        infer = _explained(_onnxruntime, engine)(model, engine, threads)
    inputs, run = list(inputs_of(model.proto)), _explained(infer, engine)
    outputs = [info.name for info in model.proto.graph.output]
    return lambda feeds: dict(
        zip(outputs, run({name: feeds[name] for name in inputs}), strict=True)
    )


def tapping(model: Model, names: Iterable[str]) -> Model:
    """A copy whose outputs are these tensors, wherever they lie in the graph."""
    return model.with_proto(edit.section(model.proto, {}, names))


def _explained(call: Callable[..., Any], engine: str) -> Callable[..., Any]:
    """Engines raise types of their own, with no common base."""

    def explained(*arguments: Any) -> Any:
        try:
            return call(*arguments)
        except (InputError, MissingPartError):
            raise
        except Exception as error:
            cause = " ".join(str(error).split())
            raise InputError(f"the {engine} engine cannot run this model: {cause}") from error

    return explained


def session_options(proto: onnx.ModelProto, threads: int = 0) -> Any:
    options = require("onnxruntime", extra="cpu").SessionOptions()
    options.log_severity_level = 4  # errors arrive as exceptions
    options.intra_op_num_threads = threads
    # Idle threads would spin against the reference, which runs between two inferences.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if any(entry.domain == DOMAIN for entry in proto.opset_import):
        options.register_custom_ops_library(library_path("onnxruntime"))
    return options


def _onnxruntime(model: Model, engine: Engine, threads: int) -> Callable[[Arrays], Any]:
    runtime = require("onnxruntime", extra="gpu" if engine == "cuda" else "cpu")
    options = session_options(model.proto, threads)
    if folder := model.weights_folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(folder.resolve()))
    provider = f"{engine.upper()}ExecutionProvider"
    lacking = MissingPartError(
        'ONNX Runtime has no CUDA here: it needs a GPU and pip install ".[gpu]"'
    )
    if provider not in runtime.get_available_providers():
        raise lacking
    # TF32 would round the votes and mask products.
    settings = {"use_tf32": "0"} if engine == "cuda" else {}
    session = runtime.InferenceSession(
        model.proto.SerializeToString(), options, [(provider, settings)]
    )
    if provider not in session.get_providers():
        raise lacking
    return lambda feeds: session.run(None, feeds)


def _openvino(model: Model, threads: int) -> Callable[[Arrays], Any]:
    if any(entry.domain == DOMAIN for entry in model.proto.opset_import):
        raise InputError("OpenVINO cannot run the plugin: attach with the onnx target")
    if importlib.util.find_spec("openvino") is None:
        raise MissingPartError("openvino is not installed: run pip install openvino")
    core = importlib.import_module("openvino").Core()
    # It would otherwise compute in bfloat16 or float16 wherever the processor can.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    compiled = core.compile_model(core.read_model(model.proto.SerializeToString()), "CPU", settings)
    order = list(inputs_of(model.proto))
    return lambda feeds: map(np.array, compiled([feeds[name] for name in order]).to_tuple())
