"""A convolution over causal attention weights."""
