"""One NMS as a small ONNX model of its own: standard operators, or the plugin's node."""
