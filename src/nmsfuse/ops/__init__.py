"""`nms` and a called `NMS`: the kernels on arrays and tensors, with no graph."""
