"""Each takes a recipe and a layout, and gives a function from named arrays to detections."""

import functools
import itertools

import numpy as np

from nmsfuse import _native
from nmsfuse.backends.engines import open_engine
from nmsfuse.exporters.plugin import plugin_model
from nmsfuse.exporters.standard import standard_model
from nmsfuse.exporters.traced import TracedNMS
from nmsfuse.graph.model import Model
from nmsfuse.ops.kernels import CpuKernel
from nmsfuse.reference import pipeline
from nmsfuse.reference.reader import as_tensors
from nmsfuse.spec import Detections, Settings, TensorType
from nmsfuse.spec.plain import plain_layout
from nmsfuse.spec.tensors import type_like
from tests.support.on_cuda import CudaBuild, as_arrays
from tests.support.paths import built


def in_reference(recipe, layout):
    return lambda arrays: as_arrays(pipeline.run(recipe, layout, as_tensors(arrays)))


def traced(recipe, layout):
    module = TracedNMS(recipe, layout)
    return lambda arrays: as_arrays(
        Detections(*module(*(as_tensors(arrays)[n] for n in layout.inputs)))
    )


def on_cpu(recipe, layout):
    """Every instruction set that this processor has must give the same bits."""
    kernel = CpuKernel(recipe, layout)

    def run(arrays):
        first, *others = (
            kernel.run([arrays[n] for n in layout.inputs], name)
            for name in _native.instruction_sets()
        )
        for other in others:
            np.testing.assert_equal(vars(other), vars(first))
        return first

    return run


def plugin(recipe, layout):
    def run(arrays):
        model = plugin_model(
            recipe, layout, {name: type_like(array) for name, array in arrays.items()}
        )
        return Detections(*open_engine(Model(model), threads=2)(arrays).values())

    return run


@functools.cache
def emulator():
    return CudaBuild(built("dev/tests/native/libemulated_cuda.so").parents[2])


def in_emulator(recipe, layout):
    """Each call runs the threads in another order."""
    run, orders = emulator().library(recipe, layout), itertools.count()

    def in_next_order(arrays):
        emulator().kernels.library.emulator_set_order(next(orders))
        return run(arrays)

    return in_next_order


def in_tensorrt_plugin(recipe, layout):
    built("dev/tests/native/libtensorrt_harness.so")
    return emulator().tensorrt(recipe, layout)


def open_types(arrays):
    """With any batch and any number of anchors."""
    return tuple(
        (name, TensorType(a.dtype.name, ("batch", "anchors", *a.shape[2:])))
        for name, a in arrays.items()
    )


def exported(recipe, layout, types):
    return standard_model(recipe, layout, dict(types))


def onnx(recipe, layout, engine="cpu"):
    @functools.cache
    def runner(types):
        return open_engine(Model(exported(recipe, layout, types)), engine, threads=1)

    return lambda arrays: Detections(*runner(open_types(arrays))(arrays).values())


KERNELS = {"cpu": on_cpu, "plugin": plugin, "emulator": in_emulator, "tensorrt": in_tensorrt_plugin}
# Those that need no tracing.
QUICK = {"reference": in_reference, "traced": traced, **KERNELS}


def detections(implementation, tensors, **settings):
    """The first image's kept anchors, boxes, scores and classes, with no padding."""
    recipe = Settings(**settings).recipe(tensors["scores"].shape[2])
    layout = plain_layout(recipe, {name: array.shape for name, array in tensors.items()})
    return first_image(implementation(recipe, layout)(tensors))


def first_image(found):
    count, *columns = vars(found).values()
    return Detections(count[0, 0], *(column[0, : count[0, 0]] for column in columns))
