"""The parts that an NMS method is made of, and the table of methods."""

from dataclasses import dataclass, replace
from typing import Literal

Geometry = Literal["box", "rotated", "box3d", "mask"]
Overlap = Literal["iou", "diou", "ios", "probiou", "bev", "volume"]
Decay = Literal["none", "gaussian", "linear"]

BOX_WIDTH: dict[Geometry, int] = {"box": 4, "rotated": 5, "box3d": 7}

# The first of each is that geometry's default.
OVERLAPS: dict[Geometry, tuple[Overlap, ...]] = {
    "box": ("iou", "diou", "ios"),
    "rotated": ("iou", "ios", "probiou"),
    "box3d": ("bev", "volume"),
    "mask": ("iou", "ios"),
}

# Stands in for a threshold that follows the general one, which may be known only at run time.
INHERIT = -1.0
# The largest float32. As a class's score threshold, it filters that class out.
NEVER = 3.4028234663852886e38
# A predicted variance counts as at least this.
MIN_VARIANCE = 1e-10


@dataclass(frozen=True)
class Recipe:
    """A method with every choice made. The reference, the traced form and the kernels run this."""

    geometry: Geometry = "box"
    overlap: Overlap = "iou"
    rank: Literal["score", "quality"] = "score"
    # A box's predicted density raises the threshold at which it suppresses others.
    adaptive: bool = False
    # Kept boxes, all better boxes, or one selected box at a time with re-ranking in between.
    suppressors: Literal["kept", "better", "selected"] = "kept"
    # "none" removes a suppressed box; the others lower its score.
    decay: Decay = "none"
    # How decays add up: their product, their product eased by centre distance, or the worst one.
    penalty: Literal["product", "distance", "matrix"] = "product"
    vote: Literal["none", "weighted", "weighted-first", "variance", "relocation"] = "none"

    score: float = 0.25
    iou: float = 0.45
    max_det: int = 300
    top_k: int = 0  # 0: every candidate takes part
    multi_label: bool = False
    agnostic: bool = False
    plus_one: bool = False
    beta: float = 0.6
    sigma: float = 0.5
    min_score: float = INHERIT  # from the candidate's own score threshold
    vote_iou: float = INHERIT  # from the suppressor's overlap threshold
    vote_sigma: float = 0.01
    proximity: float = 0.5
    include_top: bool = False
    # Each is empty, or has one entry for each class.
    class_scores: tuple[float, ...] = ()  # INHERIT: from `score`
    class_groups: tuple[int, ...] = ()  # the lowest class of the group

    @property
    def keeps_order(self) -> bool:
        """Detections come out in the order in which their candidates rank."""
        return self.decay == "none" and self.rank == "score"

    @property
    def is_greedy(self) -> bool:
        """The suppressors are the detections themselves, so there are at most `max_det`."""
        return self.keeps_order and self.suppressors == "kept"

    @property
    def lowest_score(self) -> float:
        """No class has a lower threshold."""
        return min([self.score, *(score for score in self.class_scores if score >= 0)])

    @property
    def predictions(self) -> tuple[str, ...]:
        """The extra per-box predictions that this recipe reads, named as `Layout` names them."""
        needed = {
            "quality": self.rank == "quality",
            "density": self.adaptive,
            "variances": self.vote == "variance",
        }
        return tuple(name for name, is_needed in needed.items() if is_needed)


_SPM = Recipe(decay="gaussian", sigma=0.2)
_SOFT = Recipe(suppressors="selected", decay="gaussian")

METHODS: dict[str, Recipe] = {
    "cluster": Recipe(),
    "greedy": Recipe(),
    "diou": Recipe(overlap="diou"),
    "fast": Recipe(suppressors="better"),
    "spm": _SPM,
    "spm-distance": replace(_SPM, penalty="distance"),
    "spm-distance-weighted": replace(_SPM, penalty="distance", vote="weighted", vote_iou=0.8),
    "weighted": Recipe(vote="weighted"),
    "weighted-diou": Recipe(vote="weighted", overlap="diou"),
    "weighted-greedy": Recipe(vote="weighted-first"),
    "matrix": Recipe(suppressors="better", decay="gaussian", penalty="matrix"),
    "cluster-matrix": Recipe(decay="gaussian", penalty="matrix"),
    "soft": _SOFT,
    "softer": replace(_SOFT, vote="variance", vote_iou=0.01),
    "iou-guided": Recipe(rank="quality"),
    "adaptive": Recipe(adaptive=True),
    "rnms": Recipe(suppressors="selected", vote="relocation", include_top=True),
}
