"""Every method as tensor-only PyTorch with static shapes, which exports to standard ONNX.

CandidateColumns lie along the last axis: values are [B,1,n] and boxes [B,width,n].
"""

from nmsfuse.exporters.traced.module import Float64NMS, TracedNMS

__all__ = ["Float64NMS", "TracedNMS"]
