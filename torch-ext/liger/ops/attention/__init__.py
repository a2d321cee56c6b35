"""Variable-length causal attention over packed sequences, on PyTorch's FlashAttention kernels."""
