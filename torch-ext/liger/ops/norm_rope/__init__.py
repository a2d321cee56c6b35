"""QK-norm fused with RoPE: an RMSNorm of each head of q and k, and then their rotation, as in Qwen3."""
