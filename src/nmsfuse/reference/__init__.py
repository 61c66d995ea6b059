"""Each method as a short PyTorch loop over one image. This is what "correct" means.

Nothing is imported here, because `anchors` and `extras` also serve where there is no torch.
"""
