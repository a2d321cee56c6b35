"""`linear_cross_entropy`: the LM head fused with cross entropy."""
