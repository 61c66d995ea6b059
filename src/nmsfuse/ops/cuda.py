"""The CUDA kernels on torch tensors, through the C library, on torch's current stream."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

from nmsfuse.backends.libraries import library_path
from nmsfuse.errors import InputError
from nmsfuse.spec import BOX_WIDTH, Detections, Layout, Recipe
from nmsfuse.spec.node import describe_node

NativeAttributes = Mapping[str, str | Sequence[float]]

_TYPES = {torch.float32: 0, torch.float16: 1, torch.int32: 2}


# These mirror plugins/include/nmsfuse.h and plugins/cuda/c_api.cpp.
class _Attribute(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("text", c_char_p),
        ("numbers", POINTER(c_double)),
        ("count", c_int32),
    )


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p), ("type", c_int32), ("rank", c_int32),
        ("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)),
    )  # fmt: skip


class _List(ctypes.Structure):
    _fields_ = (
        ("boxes", c_void_p), ("groups", c_void_p), ("iou", c_double),
        ("size", c_int32), ("width", c_int32), ("is_double", c_int32),
    )  # fmt: skip


def c_array(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)


def c_attributes(attributes: NativeAttributes) -> Any:
    listed = [
        _Attribute(name.encode(), value.encode())
        if isinstance(value, str)
        else _Attribute(name.encode(), None, c_array(c_double, value), len(value))
        for name, value in attributes.items()
    ]
    return c_array(_Attribute, listed)


def c_tensors(tensors: Sequence[Tensor]) -> Any:
    listed = [
        _Tensor(
            t.data_ptr(),
            _TYPES[t.dtype],
            t.ndim,
            c_array(c_int64, t.shape),
            c_array(c_int64, t.stride()),
        )
        for t in tensors
    ]
    return c_array(_Tensor, listed)


class Kernels:
    """The loaded C library. A build of it for the emulator takes CPU tensors instead."""

    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)
        for name in ("create", "workspace_size", "enqueue", "list_place_keys", "list_keep"):
            getattr(self.library, f"nmsfuse_{name}").restype = c_char_p

    def call(self, name: str, *arguments: Any) -> None:
        pointers = [c_void_p(a.data_ptr()) if isinstance(a, Tensor) else a for a in arguments]
        if message := getattr(self.library, f"nmsfuse_{name}")(*pointers):
            raise InputError(message.decode())

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return like.new_empty(shape, dtype=dtype)

    def outputs(self, like: Tensor, recipe: Recipe) -> Detections[Tensor]:
        rows = (len(like), recipe.max_det)
        return Detections(
            self.empty(like, (len(like), 1), torch.int32),
            self.empty(like, (*rows, BOX_WIDTH[recipe.geometry]), torch.float32),
            self.empty(like, rows, torch.float32),
            self.empty(like, rows, torch.int32),
            self.empty(like, rows, torch.int32),
        )

    def keep(self, boxes: Tensor, scores: Tensor, groups: Tensor | None, iou: float) -> Tensor:
        """Greedy NMS with no limit. Only sizing the result waits for the device."""
        order = scores.argsort(descending=True, stable=True)
        # The kernel skips boxes that are not finite, so that is how such scores are dropped.
        ranked = torch.where(scores.isfinite()[:, None], boxes, torch.nan)[order].contiguous()
        groups = None if groups is None else groups[order]
        size, width = ranked.shape
        where = None if groups is None else groups.data_ptr()
        listed = _List(ranked.data_ptr(), where, iou, size, width, ranked.dtype == torch.float64)
        keys, needed = self.empty(boxes, (size,), torch.int64), c_size_t()
        with on_device_of(boxes) as stream:
            self.call("list_place_keys", byref(listed), keys, byref(needed), stream)
            kept = self.empty(boxes, (size,), torch.bool)
            workspace = self.empty(boxes, (needed.value,), torch.uint8)
            self.call(
                "list_keep", byref(listed), keys.argsort(stable=True), kept, workspace, stream
            )
        return order[kept]


class CudaKernel:
    """A recipe and a layout on the CUDA kernel. `CpuKernel` is its counterpart."""

    def __init__(self, kernels: Kernels, recipe: Recipe, layout: Layout, device: Any) -> None:
        self._kernels, self._recipe, self._handle = kernels, recipe, c_void_p()
        node = describe_node(recipe, layout)
        self.attributes = attributes = node.listed
        self.tables = [
            torch.tensor(table.values, dtype=getattr(torch, table.dtype), device=device)
            for table in node.tables.values()
        ]
        kernels.call("create", c_attributes(attributes), len(attributes), byref(self._handle))
        weakref.finalize(self, kernels.library.nmsfuse_destroy, self._handle)

    def run(self, inputs: Sequence[Tensor]) -> Detections[Tensor]:
        """`inputs` are the tensors of `layout.inputs`, which are read in place."""
        inputs = [*inputs, *self.tables]
        kernels, tensors, needed = self._kernels, c_tensors(inputs), c_size_t()
        kernels.call("workspace_size", self._handle, tensors, len(inputs), byref(needed))
        workspace = kernels.empty(inputs[0], (needed.value,), torch.uint8)
        outputs = kernels.outputs(inputs[0], self._recipe)
        pointers = c_array(c_void_p, [tensor.data_ptr() for tensor in vars(outputs).values()])
        with on_device_of(inputs[0]) as stream:
            kernels.call(
                "enqueue", self._handle, tensors, len(inputs), pointers, workspace, needed, stream
            )
        return outputs


@functools.cache
def kernels() -> Kernels:
    return Kernels(library_path("cuda"))


@contextlib.contextmanager
def on_device_of(tensor: Tensor) -> Iterator[c_void_p]:
    """Make the tensor's device the current one, and yield its current stream."""
    with torch.cuda.device_of(tensor):
        yield c_void_p(torch.cuda.current_stream().cuda_stream if tensor.is_cuda else None)
