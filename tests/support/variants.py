"""Every method, and every other part in at least one combination."""

from nmsfuse.spec import METHODS

# Three classes.
VARIANTS = {name: {"method": name} for name in METHODS if name != "greedy"} | {
    "matrix linear": {"method": "matrix", "decay": "linear", "min_score": 0.05},
    "cluster-matrix linear diou": {
        "method": "cluster-matrix",
        "decay": "linear",
        "overlap": "diou",
    },
    "soft linear adaptive": {"method": "soft", "decay": "linear", "adaptive": True},
    "soft adaptive top-k": {"method": "soft", "adaptive": True, "top_k": 90, "multi_label": True},
    "softer hard": {"method": "softer", "decay": "none", "multi_label": True},
    "rnms without top": {
        "method": "rnms",
        "include_top": False,
        "proximity": 1.2,
        "agnostic": True,
    },
    "smaller area, plus one": {"overlap": "ios", "plus_one": True, "agnostic": True},
    "classes": {
        "multi_label": True,
        "classes": [0, 2],
        "class_scores": {2: 0.6},
        "class_groups": [[0, 2]],
    },
    "weighted top-k": {"method": "weighted", "vote_iou": 0.3, "top_k": 100, "multi_label": True},
    "rotated": {"geometry": "rotated"},
    "rotated fast probiou": {"geometry": "rotated", "method": "fast", "overlap": "probiou"},
    "rotated soft smaller area": {"geometry": "rotated", "method": "soft", "overlap": "ios"},
    "bird's-eye matrix": {"geometry": "box3d", "method": "matrix"},
    "volume": {"geometry": "box3d", "overlap": "volume", "iou": 0.25},
}

MASK_VARIANTS = {
    f"masks {method}": {"geometry": "mask", "method": method}
    for method in ("cluster", "fast", "matrix")
}
