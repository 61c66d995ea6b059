"""Each method as a short PyTorch loop over one image. This is what "correct" means."""

from nmsfuse.reference.candidates import Candidates, find_candidates
from nmsfuse.reference.pipeline import run
from nmsfuse.reference.reading import ImageReader, as_tensors
from nmsfuse.reference.referee import Referee
from nmsfuse.reference.suppression import Survivors, suppress

__all__ = [
    "Candidates",
    "ImageReader",
    "Referee",
    "Survivors",
    "as_tensors",
    "find_candidates",
    "run",
    "suppress",
]
