"""A detector's candidates for many images, on disk, so that memory does not grow with them."""

import tempfile
from typing import IO

import numpy as np

from nmsfuse.arrays import Array, Arrays
from nmsfuse.errors import InputError
from nmsfuse.reference.candidates import find_candidates
from nmsfuse.reference.reader import as_tensors
from nmsfuse.reference.referee import Referee
from nmsfuse.spec import Field, Layout, Level
from nmsfuse.spec.record import Record


class CandidateStore:
    """Rows of corners, score and class, in the order that breaks the head's own ties."""

    def __init__(self, file: IO[bytes], record: Record) -> None:
        self._file, self._record, self._ends = file, record, [0]
        level = Level(scores=Field("rows", start=4), boxes=Field("rows"))
        self.layout = Layout((level,), record.layout.classes, labels=Field("rows", start=5))

    def add(self, run: Arrays) -> None:
        recipe, layout = self._record.recipe, self._record.layout
        tensors = as_tensors({name: run[name] for name in layout.inputs})
        found = find_candidates(recipe, layout, tensors, 0, Referee())
        rows = np.column_stack([found.boxes, found.scores, found.ids % layout.classes])
        try:
            self._file.seek(self._ends[-1])
            self._ends.append(self._ends[-1] + self._file.write(rows.astype(np.float32).tobytes()))
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot keep the candidates in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR, raise the score, or use fewer images"
            ) from error

    def __getitem__(self, number: int) -> Array:
        """float32 [1,n,6]."""
        self._file.seek(self._ends[number])
        content = self._file.read(self._ends[number + 1] - self._ends[number])
        return np.frombuffer(content, np.float32).reshape(1, -1, 6)
