"""Causal attention over sequences that lie end to end. The kernels are PyTorch's."""
