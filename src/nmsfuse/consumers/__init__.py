"""The files that inference servers need in order to run a fused model."""
