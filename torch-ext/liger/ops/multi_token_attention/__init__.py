"""Multi-token attention: a convolution over causal attention weights."""
