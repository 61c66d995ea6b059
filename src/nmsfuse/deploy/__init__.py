"""TensorRT engines, and the files that inference servers need to run a fused model."""
