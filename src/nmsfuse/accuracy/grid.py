"""The settings that `tune` tries."""

import itertools
from collections.abc import Iterator
from typing import Any

_FINE = (0.2, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9)
_COARSE = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
_FEW = (0.3, 0.5, 0.7)
_SIGMAS = (0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0, 1.5, 2.0)

# Simple methods come first, and win ties. Those that need an extra prediction are left out.
_AXES: tuple[tuple[str, dict[str, tuple[Any, ...]]], ...] = (
    ("cluster", {"iou": _FINE}),
    ("diou", {"iou": _COARSE, "beta": (0.6, 0.8, 1.0)}),
    ("fast", {"iou": _COARSE}),
    ("weighted", {"iou": _FINE}),
    ("weighted", {"iou": (0.5, 0.6, 0.65, 0.7, 0.75), "vote_iou": (0.6, 0.7, 0.8)}),
    ("weighted-greedy", {"iou": _FINE}),
    ("weighted-diou", {"iou": _COARSE, "beta": (0.6, 1.0)}),
    ("soft", {"sigma": _SIGMAS}),
    ("soft", {"decay": ("linear",), "iou": _COARSE}),
    ("matrix", {"sigma": _SIGMAS}),
    ("matrix", {"decay": ("linear",)}),
    ("cluster-matrix", {"iou": _FEW, "sigma": (0.2, 0.5, 1.0)}),
    ("spm", {"iou": _FEW, "sigma": _SIGMAS[1:7]}),
    ("spm", {"decay": ("linear",), "iou": _COARSE}),
    ("spm-distance", {"iou": _FEW, "sigma": _SIGMAS[1:7]}),
    ("spm-distance-weighted", {"iou": _FEW, "sigma": (0.2, 0.5, 1.0)}),
    (
        "rnms",
        {
            "iou": (0.5, 0.6, 0.7),
            "proximity": (0.15, 0.25, 0.35, 0.5),
            "include_top": (False, True),
        },
    ),
)


def settings_to_try() -> Iterator[dict[str, Any]]:
    for method, axes in _AXES:
        for values in itertools.product(*axes.values()):
            yield {"method": method, **dict(zip(axes, values, strict=True))}
