"""ONNX plumbing that knows nothing of NMS: files, edits, and a builder of small models."""
