"""Every engine behind one contract: a function from named inputs to named outputs."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import onnx

from nmsfuse.arrays import Arrays
from nmsfuse.backends import onnxruntime, openvino, tensorrt
from nmsfuse.choices import Engine, check_choice
from nmsfuse.errors import EngineError, InputError, NmsfuseError
from nmsfuse.graph.model import Model
from nmsfuse.graph.tensors import inputs_of
from nmsfuse.spec.node import OP_TYPE

# It takes from its argument the inputs that the model has. The results are the caller's to keep.
Runner = Callable[[Arrays], Arrays]


def open_engine(model: Model, engine: Engine = "cpu", threads: int = 0) -> Runner:
    """0 threads means all."""
    check_choice("engine", engine, Engine)
    with _explained(engine, model):
        if engine == "tensorrt":
            runner = tensorrt.runner(model)
        elif engine == "openvino":
            runner = openvino.OpenVinoRunner(model, threads)
        else:
            runner = onnxruntime.runner(model, engine, threads)
        return _activated(runner, list(inputs_of(model.proto)), engine)


def open_engine_file(
    path: Path, inputs: Sequence[str], uses_plugin: bool
) -> tuple[Runner, tensorrt.Profile]:
    """A built TensorRT engine, and the shapes that it takes."""
    with _explained("tensorrt"):
        runner, profile = tensorrt.from_file(path, uses_plugin)
        if set(profile) != set(inputs):
            raise InputError(f"{path} has other inputs than the model: give the one it came from")
        return _activated(runner, inputs, "tensorrt"), profile


def _activated(runner: Any, inputs: Sequence[str], engine: Engine) -> Runner:
    """`runner` is one of Polygraphy's."""

    def run(feeds: Arrays) -> Arrays:
        fed = {name: feeds[name] for name in inputs}
        with _explained(engine):
            return dict(runner.infer(fed, check_inputs=False))

    runner.activate()
    weakref.finalize(run, runner.deactivate)
    return run


@contextlib.contextmanager
def _explained(engine: Engine, model: Model | None = None) -> Iterator[None]:
    """Engines raise types of their own, which do not say whose fault it is. ONNX's checker does."""
    try:
        yield
    except NmsfuseError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        if f"{OP_TYPE}: " in cause:
            raise InputError(f"the NMS node refuses its attributes or inputs: {cause}") from error
        if model and not _is_valid(model):
            raise InputError(f"{model.name} is not valid ONNX: {cause}; export it again") from error
        others = ", ".join(name for name in get_args(Engine) if name != engine)
        raise EngineError(
            f"the {engine} engine failed: {cause}; the others are {others}"
        ) from error


def _is_valid(model: Model) -> bool:
    try:
        onnx.shape_inference.infer_shapes(model.proto, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return False
    return True
