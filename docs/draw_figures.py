"""Draws the manual's images with the sample detector: python docs/draw_figures.py"""

from pathlib import Path

import nmsfuse
from nmsfuse.images.drawing import before_and_after, draw, side_by_side
from nmsfuse.images.files import read_image
from nmsfuse.runtime.detect import Predictor
from nmsfuse.spec import METHODS

DOCS = Path(__file__).parent
MODELS = DOCS.parent / "models"
CROWD = (110, 130, 560, 400)


def predictor(method: str) -> Predictor:
    nms = nmsfuse.NMS(method, iou=0.45)
    fused = nmsfuse.attach(MODELS / "sample.onnx", nms, target="plugin")
    return Predictor(fused, with_candidates=True)


def main() -> None:
    image, plain = read_image(MODELS / "sample.png"), predictor("cluster")
    run = plain.run(image)
    candidates = plain.candidates(*run)
    before_and_after(image, candidates, plain.detections(*run)).save(
        DOCS / "demo.png", optimize=True
    )

    panels = [("candidates", draw(image, candidates, labels=False).crop(CROWD))]
    for method, recipe in METHODS.items():
        if method != "greedy" and not recipe.predictions:
            found = predictor(method)(image)
            panels.append((f"{method}: {len(found.scores)} in all", draw(image, found).crop(CROWD)))
    side_by_side(panels, columns=3).save(DOCS / "methods.png", optimize=True)


if __name__ == "__main__":
    main()
