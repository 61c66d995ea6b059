"""COCO accuracy of a model, and the search for the NMS that suits it."""
