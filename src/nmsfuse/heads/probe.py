"""Runs a detector once, on a generated image, for all that recognising and planning need."""

from collections.abc import Collection

import numpy as np

from nmsfuse.arrays import Arrays
from nmsfuse.backends.engines import open_engine
from nmsfuse.errors import EngineError, InputError
from nmsfuse.graph import query
from nmsfuse.graph.model import Model
from nmsfuse.graph.tail import Tail, tail_inputs, tail_of
from nmsfuse.graph.tensors import inputs_of
from nmsfuse.heads.evidence import Decoding, Evidence, square_size
from nmsfuse.images.feeds import feeds_for
from nmsfuse.images.files import generated_image
from nmsfuse.spec import TensorType
from nmsfuse.spec.inputs import InputSpec, Preprocess


def probe(
    model: Model, input_spec: InputSpec, outputs: Collection[str], named: Collection[str] = ()
) -> Evidence:
    """`outputs` may hold the head. `named` are tensors that the user or an existing NMS reads."""
    proto = model.proto
    if unknown := set(named) - query.tensor_names(proto):
        raise InputError(f"the model has no tensor {min(unknown)!r}: check the name")
    tail = tail_of(proto, [*outputs, *named])
    # YOLO's decoding has both: a sigmoid for the scores, and a product with the strides.
    tails = {name: tail_of(proto, [name]) for name in (*outputs, *named) if input_spec.image}
    decoded = {name: each for name, each in tails.items() if {"Sigmoid", "Mul"} <= each.operators}
    fed = {name: tail_inputs(proto, name, each) for name, each in decoded.items()}

    wanted = [*outputs, *named, *tail.raw_outputs, *(n for names in fed.values() for n in names)]
    feeds, _ = feeds_for(generated_image(), inputs_of(proto), input_spec, Preprocess())
    results = open_engine(model.section(wanted))(feeds)
    tensors = {name: array for name, array in results.items() if isinstance(array, np.ndarray)}

    decodings = {
        name: _decoding(model, name, decoded[name], {n: tensors[n] for n in fed[name]})
        for name in decoded
        if tensors[name].ndim == 3
    }
    found = {name: tensors[name] for name in outputs if name in tensors}
    lengths = [length for array in found.values() for length in array.shape]
    return Evidence(
        found,
        tensors,
        size=input_spec.size or square_size(max(lengths, default=0)),
        metadata=model.metadata,
        operators=tail.operators,
        producer=proto.producer_name,
        feature_maps=tuple(name for name in tail.raw_outputs if tensors[name].ndim == 4),
        decodings={name: decoding for name, decoding in decodings.items() if decoding},
    )


def _decoding(model: Model, output: str, tail: Tail, inputs: Arrays) -> Decoding | None:
    """An untrained or idle head is nearly constant, and would let a wrong decoding pass. So the
    few nodes of the decoding also run on random values."""
    raw_outputs = tuple(name for name in tail.raw_outputs if inputs[name].ndim == 4)
    if not raw_outputs:
        return None
    # Feature maps of one level share the names of their axes.
    types = {}
    for name, array in inputs.items():
        axes: list[int | str] = [f"{name}_{axis}" for axis in range(array.ndim)]
        if array.ndim == 4 and name not in inputs_of(model.proto):
            level = "x".join(map(str, array.shape[2:]))
            axes = ["batch", array.shape[1], f"rows_{level}", f"columns_{level}"]
        types[name] = TensorType(array.dtype.name, tuple(axes))
    decoder = model.section([output], types)
    del decoder.proto.metadata_props[:]
    if decoder.weights_folder:
        return None
    rng = np.random.default_rng(0)
    for name in raw_outputs:
        values = 2 * rng.standard_normal(inputs[name].shape, np.float32)
        inputs[name] = values.astype(inputs[name].dtype)
    try:
        return Decoding(decoder, raw_outputs, inputs | open_engine(decoder)(inputs))
    except EngineError:
        return None
