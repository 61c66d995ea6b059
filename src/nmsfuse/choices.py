"""Names that users choose from, here so that the command line knows them with no heavy import."""

from typing import Any, Literal, get_args

from nmsfuse.errors import InputError

Target = Literal["onnx", "plugin"]
Format = Literal["tensors", "packed"]
Engine = Literal["cpu", "cuda", "openvino", "tensorrt"]
Library = Literal["onnxruntime", "tensorrt", "cuda"]
Backend = Literal["onnxruntime", "tensorrt"]
Precision = Literal["float32", "float16", "int8"]
Objective = Literal["ap", "f1"]


def targets_for(engine: Engine) -> list[Target]:
    """Those that the engine can run, with the fastest last."""
    return ["onnx"] if engine == "openvino" else ["onnx", "plugin"]


def check_choice(name: str, value: object, choices: Any) -> None:
    """`choices` is a Literal."""
    if value not in get_args(choices):
        raise InputError(f"unknown {name} {value!r}: choose from {', '.join(get_args(choices))}")
