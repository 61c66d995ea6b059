"""A model's outputs as tables of anchors by channels, in every way that their shapes allow."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nmsfuse.arrays import Array
from nmsfuse.heads.description import Source
from nmsfuse.heads.evidence import Evidence, stride_of
from nmsfuse.reference.reader import rows_of
from nmsfuse.spec import Field

_SAMPLED_ROWS = 1000
# Read the wrong way round, a head is a few dozen rows of thousands of channels.
_SAMPLED_VALUES, _FEWEST_SAMPLED_ROWS = 2**18, 32
_FEWEST_ANCHORS = 16  # in the finest of several levels
_MOST_ANCHORS_PER_CELL = 9


@dataclass(frozen=True, eq=False)
class Table:
    """One tensor for each level, the finest first, or one tensor for all levels."""

    tensors: tuple[str, ...]
    channels_first: bool
    form: str  # "rows", "maps", or "boxes" for [B,N,sets,4]
    # Some rows, as [rows, anchors, channels]. A feature map's row holds all anchors of a cell.
    sample: Array

    @property
    def width(self) -> int:
        return self.sample.shape[2]

    @property
    def per_cell(self) -> int:
        return self.sample.shape[1]

    @cached_property
    def medians(self) -> Array:
        """Of each channel, for the anchor in which it is highest."""
        return np.median(self.sample, axis=0).max(axis=0)


class Span(NamedTuple):
    """Consecutive channels of a table."""

    table: Table
    start: int
    stop: int

    @classmethod
    def of(cls, table: Table) -> "Span":
        return cls(table, 0, table.width)

    @property
    def width(self) -> int:
        return self.stop - self.start

    @property
    def is_whole(self) -> bool:
        return self.width == self.table.width

    @property
    def values(self) -> Array:
        return self.table.sample[..., self.start : self.stop].reshape(-1, self.width)

    @property
    def medians(self) -> Array:
        return self.table.medians[self.start : self.stop]

    @property
    def source(self) -> Source:
        tensors: list[int | str] = list(self.table.tensors)
        return Source(tensor=tensors, channels_first=self.table.channels_first, start=self.start)

    def split(self, at: int) -> tuple["Span", "Span"]:
        """A negative place counts from the end."""
        middle = self.start + at if at >= 0 else self.stop + at
        return self._replace(stop=middle), self._replace(start=middle)


class _Kind(NamedTuple):
    form: str
    channels_first: bool
    width: int


def table_groups(evidence: Evidence) -> Iterator[list[Table]]:
    """Tables that have the same levels, and so may be the parts of one head."""
    by_kind: dict[_Kind, dict[int, list[str]]] = {}
    for name, array in evidence.outputs.items():
        for kind, anchors in _views(array.shape, evidence):
            by_kind.setdefault(kind, {}).setdefault(anchors, []).append(name)
    for counts in dict.fromkeys(tuple(sorted(levels, reverse=True)) for levels in by_kind.values()):
        if len(counts) > 1 and counts[0] < _FEWEST_ANCHORS:
            continue
        tables = [
            table
            for kind, levels in by_kind.items()
            if set(counts) <= set(levels)
            for table in _tables(kind, {count: levels[count] for count in counts}, evidence)
        ]
        # A square tensor has been read both ways.
        ways = ([t for t in tables if t.tensors == names] for names in {t.tensors for t in tables})
        for group in itertools.product(*sorted(ways, key=lambda way: way[0].tensors)):
            yield from _with_anchors_per_cell(list(group))


def _views(shape: tuple[int, ...], evidence: Evidence) -> Iterator[tuple[_Kind, int]]:
    if len(shape) < 2 or not math.prod(shape):
        return
    if len(shape) == 4 and shape[3] == 4:
        yield _Kind("boxes", False, 4 * shape[2]), shape[1]
    for first in (False, True)[: 2 if len(shape) in (3, 4) else 1]:
        field = Field("", first)
        is_map = len(shape) == 4
        if not is_map or (evidence.size and stride_of(field.map_shape(shape), evidence.size)):
            kind = _Kind("maps" if is_map else "rows", first, field.channels(shape))
            yield kind, field.anchors(shape)


def _tables(kind: _Kind, levels: dict[int, list[str]], evidence: Evidence) -> Iterator[Table]:
    """Tensors of one shape are told apart, across levels, by how high their values are."""
    wanted = min(max(_SAMPLED_VALUES // kind.width, _FEWEST_SAMPLED_ROWS), _SAMPLED_ROWS)
    step = max(sum(levels) // wanted, 1)
    while math.gcd(step, 30) > 1:  # or it would meet the same anchor or column of every cell
        step += 1
    columns = []
    for count, names in levels.items():
        field = Field("", kind.channels_first)
        rows = {n: rows_of(field, evidence.outputs[n][:1], count)[0, ::step] for n in names}
        columns.append(sorted(rows.items(), key=lambda entry: entry[1].mean(dtype=float)))
    for entries in zip(*columns, strict=False):
        tensors, samples = zip(*entries, strict=True)
        sample = np.nan_to_num(np.concatenate(samples).astype(np.float32))
        yield Table(tensors, kind.channels_first, kind.form, sample[:, None])


def _with_anchors_per_cell(tables: list[Table]) -> Iterator[list[Table]]:
    yield tables
    if all(table.form == "maps" for table in tables):
        for count in range(2, _MOST_ANCHORS_PER_CELL + 1):
            if not any(table.width % count for table in tables):
                yield [
                    replace(t, sample=t.sample.reshape(len(t.sample), count, -1)) for t in tables
                ]
