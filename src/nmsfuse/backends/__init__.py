"""The engines that run a model, behind one runner contract."""
