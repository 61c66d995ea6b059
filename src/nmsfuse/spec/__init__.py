"""What to compute and where its inputs lie, as frozen data. Imports no framework."""

from nmsfuse.spec.layout import Coding, Field, Layout, Level
from nmsfuse.spec.recipe import BOX_WIDTH, METHODS, Decay, Geometry, Overlap, Recipe
from nmsfuse.spec.results import Detections
from nmsfuse.spec.settings import Settings
from nmsfuse.spec.tensors import TensorType

__all__ = [
    "BOX_WIDTH",
    "METHODS",
    "Coding",
    "Decay",
    "Detections",
    "Field",
    "Geometry",
    "Layout",
    "Level",
    "Overlap",
    "Recipe",
    "Settings",
    "TensorType",
]
