"""Proves that a fused model gives the reference's detections on an engine."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from nmsfuse.arrays import Arrays
from nmsfuse.backends.engines import open_engine, tapping
from nmsfuse.choices import Engine
from nmsfuse.errors import InputError
from nmsfuse.exporters.signature import IS_EXACT
from nmsfuse.files import PathLike
from nmsfuse.graph import edit
from nmsfuse.graph.model import Model
from nmsfuse.graph.tensors import inputs_of, type_like
from nmsfuse.heads import late_decoding
from nmsfuse.images.feeds import fused_feeds
from nmsfuse.images.files import find_images, generated_image, read_image
from nmsfuse.parity import comparator as parity
from nmsfuse.parity import expected_outputs as expected
from nmsfuse.parity.replay import Recorder, nms_inputs, open_nms
from nmsfuse.parity.report import Report
from nmsfuse.parity.synthetic import crowded
from nmsfuse.runtime.record import Fused, ModelSource, load_fused, unpack

Progress = Callable[[list[Path]], Iterable[Path]]


def verify(
    fused: ModelSource,
    images: PathLike | Iterable[PathLike] = (),
    *,
    engine: Engine = "cpu",
    save: PathLike | None = None,
    progress: Progress = iter,
) -> Report:
    """Run the model, replay the reference on the raw tensors of the same run, and compare.

    The NMS is also driven with a generated crowd, so the check never passes for want of
    detections. `save` writes inputs and results that `nmsfuse.replay` checks with no torch.
    """
    loaded = load_fused(fused)
    paths = find_images(images)
    if paths and not loaded.record.frame.input:
        raise InputError("this model takes no image: verify it with no images")
    checker, report = _Checker(loaded, engine), Report(engine)
    with Recorder(loaded, Path(save) if save else None, report) as recorder:
        for name, run, count in checker.runs(progress(paths)):
            checker.check(name, run, count, report)
            recorder.add(name, run)
    return report


class _Checker:
    def __init__(self, fused: Fused, engine: Engine) -> None:
        self._fused, self._record, self._engine = fused, fused.record, engine
        record = fused.record
        self._decoder, boundary = None, []
        if record.original.decoder:
            decoder = unpack(record.original.decoder)
            self._decoder, boundary = open_engine(Model(decoder)), list(inputs_of(decoder))
        outputs = [output.name for output in record.outputs]
        names = [*nms_inputs(record), *boundary, *expected.result_names(record), *outputs]
        if lost := set(names) - edit.tensor_names(fused.proto):
            raise InputError(f"the graph was edited, and has lost {min(lost)!r}: attach again")
        fed = inputs_of(fused.proto)
        self._whole = open_engine(tapping(fused.model, [n for n in names if n not in fed]), engine)

    def runs(self, paths: Iterable[Path]) -> Iterator[tuple[str, Arrays, int]]:
        """A name, all tensors of a run, and how many of its batch differ from each other."""
        record, inputs = self._record, inputs_of(self._fused.proto)
        feeds, _ = fused_feeds(generated_image(), inputs, record, batch=2)
        first = feeds | self._whole(feeds)
        if record.frame.input:
            yield "a generated image", first, 1

        rng = np.random.default_rng(0)
        crowd = {name: first[name] for name in nms_inputs(record)}
        for name in set(expected.extra_names(record)) - set(record.layout.inputs):
            crowd[name] = rng.normal(0, 1, crowd[name].shape).astype(crowd[name].dtype)
        crowd |= crowded(record.recipe, record.layout, first)
        nms = open_nms(self._fused, {name: type_like(a) for name, a in crowd.items()}, self._engine)
        run = crowd | nms(feeds | crowd)
        yield "a generated crowd", run, min(len(run[record.layout.inputs[0]]), 4)

        for path in paths:
            feeds, _ = fused_feeds(read_image(path), inputs, record)
            yield str(path), feeds | self._whole(feeds), 1

    def check(self, name: str, run: Arrays, count: int, report: Report) -> None:
        record = self._record
        detections = expected.detections_in(record, run)
        # Where an unrolled graph says that it is exact, top_k has cut nothing that matters.
        recipe = replace(record.recipe, top_k=0) if record.unroll else record.recipe
        for image in range(count):
            report.images += 1
            report.detections += int(detections.count[image, 0])
            fault = None
            if record.unroll and not run[record.prefix + IS_EXACT][image, 0]:
                report.not_exact += 1
            else:
                fault, close_calls = parity.compare(recipe, record.layout, run, detections, image)
                report.close_calls += close_calls
            fault = fault or expected.output_fault(record, run, image) or self._late_fault(run)
            if fault:
                report.faults.append(f"{name}{f', image {image}' * (count > 1)}: {fault}")

    def _late_fault(self, run: Arrays) -> str | None:
        record = self._record
        # Only a run of the whole model has the image, and with it all that the decoder reads.
        if not (self._decoder and record.frame.size and record.frame.input in run):
            return None
        tensors = run | self._decoder(run)
        gap = late_decoding.difference(
            record.head, record.original.head, tensors, record.frame.size
        )
        return gap and f"late decoding is not the model's own: {gap}"
