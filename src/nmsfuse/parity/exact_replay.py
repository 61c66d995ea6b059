"""The exact replay: all that `attach` added against the reference, on the same raw head outputs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from nmsfuse.backends.engines import Runner
from nmsfuse.exporters.sparse.restore import densified, lost_tensors
from nmsfuse.graph import query
from nmsfuse.graph.tensors import inputs_of
from nmsfuse.parity import tolerances
from nmsfuse.parity.comparator import tensor_fault
from nmsfuse.parity.from_raw import open_from_raw
from nmsfuse.parity.original import OriginalDetector
from nmsfuse.parity.report import Outcome
from nmsfuse.parity.runs import OriginalRun, ReferenceRun, Run
from nmsfuse.parity.saved import Recorder, SavedRun
from nmsfuse.parity.shipped import Shipped
from nmsfuse.parity.synthetic import Encoder
from nmsfuse.reference.anchors import priors_of

# With more values than this in a head, only the lone scenes are worth their time.
_LARGE_HEAD = 2**23
# So many scenes are repeated at each other size.
_TELLING_SCENES = 2
# So many scenes run alone. In a batch, another image would keep a Loop from ending early.
_LONE_SCENES = 3
# Where the batch is dynamic, crowded and empty images share one of this size.
_BATCH = 5


def has_exact_replay(shipped: Shipped) -> bool:
    """Whether the file gives a way to feed it raw head outputs."""
    proto, record = shipped.fused.proto, shipped.fused.record
    shown = set(inputs_of(proto)) if shipped.is_engine_file else query.tensor_names(proto)
    if record.sparse_head and not lost_tensors(shipped.fused):
        shown |= {tower.output for tower in record.sparse_head.towers}
    return set(record.head.tensors) <= shown


class ExactReplay:
    """`runs` are the original detector's at each size, the usual one first."""

    def __init__(
        self, shipped: Shipped, original: OriginalDetector, runs: Sequence[Run], recorder: Recorder
    ) -> None:
        self._shipped, self._record, (usual, *others) = shipped, shipped.fused.record, runs
        self._runs = [usual, usual, *others]
        if self._record.input_spec.dynamic_batch and usual.batch > 1 and not shipped.is_engine_file:
            self._runs[:2] = usual.with_batch(1), usual.with_batch(_BATCH)
        self._original, self._recorder = original, recorder

    @cached_property
    def _from_raw(self) -> Runner:
        shipped, raw = self._shipped, self._record.head.tensors
        if set(raw) <= set(inputs_of(shipped.fused.proto)):
            return shipped.run
        examples = [{name: run.tensors[name] for name in raw} for run in self._runs]
        return open_from_raw(densified(shipped.fused), examples, shipped.engine)

    def check(self, name: str, run: Run, count: int = 1, decodes: bool = False) -> list[Outcome]:
        """Up to the first image that has a fault. With `decodes`, the outputs also face the
        original's own decoding of these tensors."""
        record = self._record
        reference = ReferenceRun(record, record.head, run)
        outputs = self._from_raw(run.feeds | run.tensors)
        exact = tolerances.for_replay(record.recipe, record.head, run.tensors)
        outcomes = [reference.compare(outputs, 0, exact)]
        while len(outcomes) < count and not outcomes[-1].fault:
            outcomes.append(reference.compare(outputs, len(outcomes), exact))
        priors, own_priors = reference.inputs.priors, outputs.get(record.layout.priors or "")
        if priors is not None and own_priors is not None:
            fault = tensor_fault("the anchors' priors", own_priors, priors, exact.coordinate)
            outcomes[0] = Outcome(fault).then(outcomes[0])
        if decodes:
            decoded = run._replace(tensors=self._original.decoded(run.tensors))
            original = OriginalRun(record, decoded)
            tolerance = tolerances.for_decoding(run.tensors)
            for image, outcome in enumerate(outcomes):
                if not outcome.fault:
                    outcomes[image] = outcome.then(original.outcome(outputs, image, tolerance))

        fed = {
            n: (run.feeds | run.tensors)[n]
            for n in (*record.head.tensors, *record.threshold_inputs)
        }
        shapes = {name: array.shape for name, array in run.feeds.items()}
        self._recorder.add(SavedRun(name, shapes, fed, priors, [o.expected for o in outcomes]))
        return outcomes

    def check_synthetic(self) -> Iterator[tuple[str, Outcome]]:
        """Every scene at the usual size, and the most telling ones at each other size."""
        alone, batched, *others = self._runs
        yield from self._on_scenes(alone, slice(_LONE_SCENES), seed=0)
        if sum(alone.tensors[name].size for name in self._record.head.tensors) <= _LARGE_HEAD:
            yield from self._on_scenes(batched, slice(_LONE_SCENES, None), seed=0, decodes=False)
        telling = _TELLING_SCENES + bool(self._record.unroll)
        for seed, run in enumerate(others, start=1):
            yield from self._on_scenes(run, slice(telling), seed)

    def _on_scenes(
        self, like: Run, which: slice, seed: int, decodes: bool = True
    ) -> Iterator[tuple[str, Outcome]]:
        record, head = self._record, self._record.head
        recipe = record.recipe
        if record.threshold_inputs and which.start:
            recipe = replace(recipe, score=0.9 * recipe.score + 0.08, iou=0.8 * recipe.iou)
        feeds = like.feeds | {
            name: np.full_like(like.feeds[name], value)
            for name, value in replace(record, recipe=recipe).threshold_inputs.items()
        }
        raw = {name: like.tensors[name] for name in self._original.raw_tensors}
        encoder = Encoder(head, raw, priors_of(head, raw, like.size), recipe.lowest_score)
        scenes = encoder.scenes(recipe, seed).all(record.unroll)
        chosen, name = (
            itertools.islice(scenes, which.start, which.stop),
            f"synthetic input {like.shape}",
        )
        while batch := list(itertools.islice(chosen, len(raw[head.tensors[0]]))):
            labels, contents = zip(*batch, strict=True)
            run = Run(feeds, encoder.encoded(contents), like.size)
            outcomes = self.check(name, run, len(batch), decodes and bool(record.original.decoder))
            yield from zip((f"{name}, {label}" for label in labels), outcomes, strict=False)
