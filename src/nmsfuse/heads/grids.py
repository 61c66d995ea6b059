"""Ties a head's anchors to the real shapes of its feature maps."""

from dataclasses import replace

from nmsfuse.heads.evidence import Evidence
from nmsfuse.spec import Field
from nmsfuse.spec.head import AnchorGrid, Head


def with_feature_maps(head: Head, evidence: Evidence) -> Head | None:
    """For a dynamic size: each grid follows a tensor that had its rows and columns in the probe.

    None if there is no such tensor, so that the head is known to be right at one size only.
    """
    own = [replace(field, start=0) for field in head.layout.fields]
    fields = [*own, *(Field(name, channels_first=True) for name in evidence.feature_maps)]
    shapes = {field: evidence.tensors[field.tensor].shape for field in fields}

    def tied(grid: AnchorGrid) -> AnchorGrid:
        wanted = grid.rows_and_columns(evidence.tensors, evidence.size)
        maps = (f for f, shape in shapes.items() if len(shape) > 3 and f.map_shape(shape) == wanted)
        return replace(grid, shape=None, feature_map=next(maps, None))

    grids = tuple(map(tied, head.grids))
    return replace(head, grids=grids) if all(grid.feature_map for grid in grids) else None
