"""A saved check: the runs of an exact replay, as a zip of NumPy archives.

The zip's comment is a hash of the model's record. In format 2, each member has a JSON header,
then the tensors that the header names, any priors, and the four columns of each expected result.
"""

import contextlib
import hashlib
import io
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nmsfuse import files
from nmsfuse.arrays import Array, Arrays
from nmsfuse.errors import InputError
from nmsfuse.exporters.fused import Fused
from nmsfuse.graph.tensors import inputs_of
from nmsfuse.images.feeds import Shapes
from nmsfuse.parity.report import Report
from nmsfuse.spec import stored
from nmsfuse.spec.outputs import Rows

FORMAT_VERSION = 2
_VERSION_MEMBER = "format_version"


class SavedRun(NamedTuple):
    name: str
    shapes: Shapes  # of the model's inputs
    tensors: Arrays  # to feed, in place of computing them
    priors: Array | None
    expected: list[Rows | None]  # for each image; None where an unrolled graph was not exact


class Recorder(contextlib.ExitStack):
    """Writes the runs of a check to `path`, if the check passes."""

    def __init__(self, fused: Fused, path: files.PathLike | None, report: Report) -> None:
        super().__init__()
        self._report = report
        self._archive: zipfile.ZipFile | None = None
        if path:
            self.enter_context(contextlib.suppress(_FailedError))
            file = self.enter_context(files.replacing(Path(path)))
            self.callback(self._only_if_passed)
            self._archive = self.enter_context(zipfile.ZipFile(file, "w"))
            self._archive.comment = _fingerprint(fused)
            self._archive.writestr(_VERSION_MEMBER, str(FORMAT_VERSION))

    def add(self, run: SavedRun) -> None:
        if self._archive is None:
            return
        header: dict[str, object] = {
            "name": run.name,
            "shapes": run.shapes,
            "tensors": list(run.tensors),
        }
        header |= {
            "priors": run.priors is not None,
            "images": [r is not None for r in run.expected],
        }
        arrays = [*run.tensors.values(), *([] if run.priors is None else [run.priors])]
        for rows in (rows for rows in run.expected if rows is not None):
            arrays += [rows.boxes, rows.scores, rows.classes, np.asarray(rows.indices)]
        member = io.BytesIO()
        np.savez_compressed(member, np.array(json.dumps(header)), *arrays)
        self._archive.writestr(f"{len(self._archive.filelist)}.npz", member.getvalue())

    def _only_if_passed(self) -> None:
        if not self._report.ok:
            raise _FailedError


class _FailedError(Exception):
    pass


def saved_runs(path: files.PathLike, fused: Fused) -> Iterator[SavedRun]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name != _VERSION_MEMBER]
            version = (
                int(archive.read(_VERSION_MEMBER)) if _VERSION_MEMBER in archive.namelist() else 1
            )
            if version > FORMAT_VERSION:
                raise InputError(f"{path} is from a newer nmsfuse: upgrade to read it")
            if archive.comment != _fingerprint(fused) or not members:
                raise InputError(f"{path} was not saved for this model: run verify --save again")
            for member in members:
                first, *arrays = np.load(
                    io.BytesIO(archive.read(member)), allow_pickle=False
                ).values()
                read = _from_version_1 if version == 1 else _from_version_2
                yield read(str(first), iter(arrays), fused)
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read the saved check {path}: {error}") from error


def _from_version_2(text: str, arrays: Iterator[Array], _: Fused) -> SavedRun:
    header = json.loads(text)
    return SavedRun(
        header["name"],
        {name: tuple(shape) for name, shape in header["shapes"].items()},
        {name: next(arrays) for name in header["tensors"]},
        next(arrays) if header["priors"] else None,
        [Rows(*(next(arrays) for _ in range(4))) if has else None for has in header["images"]],  # type: ignore[arg-type]
    )


def _from_version_1(name: str, arrays: Iterator[Array], fused: Fused) -> SavedRun:
    """It held a name, the node's inputs, the sources of any extras, and the node's results."""
    record = fused.record
    head, layout = record.head, record.layout
    fields = [*(head.keypoints.fields if head.keypoints else ())]
    fields += [*head.masks.fields, head.masks.prototypes] if head.masks else []
    fields += [head.layout.levels[0].boxes] * (head.geometry == "mask")
    names = dict.fromkeys([*layout.inputs, *(field.tensor for field in fields)])
    tensors = {tensor: next(arrays) for tensor in names}
    counts, boxes, scores, classes, indices, *is_exact = arrays
    expected = [
        Rows(boxes[i, :count], scores[i, :count], classes[i, :count], indices[i, :count])
        if all(flags[i] for flags in is_exact)
        else None
        for i, [count] in enumerate(counts)
    ]
    shapes = record.input_spec.shapes(inputs_of(fused.proto), len(counts))
    return SavedRun(name, shapes, tensors, tensors.get(layout.priors or ""), expected)


def _fingerprint(fused: Fused) -> bytes:
    text = fused.model.metadata.get(stored.METADATA_KEY) or stored.to_json(fused.record)
    return hashlib.sha256(text.encode()).hexdigest().encode()
