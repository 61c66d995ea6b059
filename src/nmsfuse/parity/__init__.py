"""The proof that a fused model gives the detections of its detector and the reference NMS."""
