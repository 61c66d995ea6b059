"""The part of a fused model that `attach` added, as a model that is fed raw head outputs."""

from collections.abc import Sequence

from nmsfuse.arrays import Arrays
from nmsfuse.backends.engines import Runner, open_engine
from nmsfuse.choices import Engine
from nmsfuse.exporters.fused import Fused
from nmsfuse.graph import query
from nmsfuse.spec import TensorType


def open_from_raw(fused: Fused, examples: Sequence[Arrays], engine: Engine) -> Runner:
    """An axis is dynamic if it differs among the examples. Besides the public outputs, the runner
    gives the priors, if the graph still computes them."""
    types = {}
    for name, array in examples[0].items():
        axes = zip(*(example[name].shape for example in examples), strict=True)
        shape = (n[0] if len(set(n)) == 1 else f"{name}_{axis}" for axis, n in enumerate(axes))
        types[name] = TensorType(array.dtype.name, tuple(shape))
    priors = {fused.record.layout.priors or ""} & set(query.producers(fused.proto)) - set(types)
    outputs = [*(output.name for output in fused.record.outputs), *priors]
    return open_engine(fused.model.section(outputs, types), engine)
