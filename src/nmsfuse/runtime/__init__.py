"""Attach NMS to a graph, run it on an engine, and check its parity."""
