"""Saves a parity check, and repeats it on a device that has no torch.

A backbone rounds differently on each device, so a replay feeds the NMS the saved raw tensors.
"""

import contextlib
import hashlib
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nmsfuse import files
from nmsfuse.arrays import Array, Arrays
from nmsfuse.backends.engines import Runner, open_engine
from nmsfuse.choices import Engine
from nmsfuse.errors import InputError
from nmsfuse.graph import edit
from nmsfuse.graph.tensors import inputs_of, type_like
from nmsfuse.images.feeds import fused_feeds
from nmsfuse.images.files import generated_image
from nmsfuse.parity.expected_outputs import detections_in, extra_names, output_fault, result_names
from nmsfuse.parity.report import Report
from nmsfuse.runtime.record import KEY, Fused, ModelSource, Record, load_fused
from nmsfuse.spec import TensorType


def nms_inputs(record: Record) -> list[str]:
    """Every tensor that the NMS and its epilogue take from the detector."""
    masks = [record.head.layout.levels[0].boxes.tensor] * (record.recipe.geometry == "mask")
    return list(dict.fromkeys([*record.layout.inputs, *extra_names(record), *masks]))


def open_nms(fused: Fused, inputs: Mapping[str, TensorType], engine: Engine) -> Runner:
    """The part of the model from the detector's raw tensors on."""
    record = fused.record
    outputs = [*result_names(record), *(output.name for output in record.outputs)]
    return open_engine(fused.model.with_proto(edit.section(fused.proto, inputs, outputs)), engine)


class Recorder(contextlib.ExitStack):
    """Writes the runs of a check to `path`, if the check passes."""

    def __init__(self, fused: Fused, path: Path | None, report: Report) -> None:
        super().__init__()
        self._record, self._report = fused.record, report
        self._archive: zipfile.ZipFile | None = None
        if path:
            files.refuse_overwrite(path, *fused.model.sources)
            self.enter_context(contextlib.suppress(_FailedError))
            file = self.enter_context(files.replacing(path))
            self.callback(self._only_if_passed)
            self._archive = self.enter_context(zipfile.ZipFile(file, "w"))
            self._archive.comment = _fingerprint(fused)

    def add(self, name: str, run: Arrays) -> None:
        if self._archive:
            names = [*nms_inputs(self._record), *result_names(self._record)]
            entry = io.BytesIO()
            np.savez_compressed(entry, np.array(name), *(run[tensor] for tensor in names))
            self._archive.writestr(f"{len(self._archive.filelist)}.npz", entry.getvalue())

    def _only_if_passed(self) -> None:
        if not self._report.ok:
            raise _FailedError


class _FailedError(Exception):
    pass


def replay(fused: ModelSource, saved: files.PathLike, *, engine: Engine = "cpu") -> Report:
    """Check an engine against what `verify(..., save=)` wrote for the same model."""
    loaded, report = load_fused(fused), Report(engine)
    record = loaded.record
    runners: dict[tuple[TensorType, ...], Runner] = {}
    try:
        with zipfile.ZipFile(saved) as archive:
            if archive.comment != _fingerprint(loaded):
                raise InputError(f"{saved} was not saved for this model: run verify --save again")
            for entry in archive.namelist():
                name, *arrays = np.load(
                    io.BytesIO(archive.read(entry)), allow_pickle=False
                ).values()
                stored = dict(
                    zip([*nms_inputs(record), *result_names(record)], arrays, strict=True)
                )
                types = {tensor: type_like(stored[tensor]) for tensor in nms_inputs(record)}
                key = tuple(types.values())
                runners[key] = runners.get(key) or open_nms(loaded, types, engine)
                batch = len(stored[record.layout.inputs[0]])
                feeds, _ = fused_feeds(generated_image(), inputs_of(loaded.proto), record, batch)
                _compare(str(name), record, stored, stored | runners[key](feeds | stored), report)
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read the saved check {saved}: {error}") from error
    return report


def _compare(name: str, record: Record, stored: Arrays, run: Arrays, report: Report) -> None:
    wanted, got = detections_in(record, stored), detections_in(record, run)

    def differs(field: str, image: int, tolerance: float) -> Array:
        a, b = getattr(got, field)[image], getattr(wanted, field)[image]
        return ~(np.abs(a - b) <= tolerance * np.abs(b).max()).reshape(len(a), -1).all(axis=1)

    score_tolerance = 1e-3 if record.recipe.overlap == "probiou" else 1e-4
    tolerances = {"count": 0, "indices": 0, "classes": 0, "scores": score_tolerance, "boxes": 1e-5}
    for image in range(len(wanted.count)):
        report.images += 1
        report.detections += int(got.count[image, 0])
        faults = (
            f"row {wrong.argmax()}: the {field} differ from the saved ones"
            for field, tolerance in tolerances.items()
            if (wrong := differs(field, image, tolerance)).any()
        )
        if fault := next(faults, None) or output_fault(record, run, image):
            report.faults.append(f"{name}, image {image}: {fault}")


def _fingerprint(fused: Fused) -> bytes:
    return hashlib.sha256(edit.metadata_of(fused.proto)[KEY].encode()).hexdigest().encode()
