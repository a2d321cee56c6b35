"""Cross entropy on given logits. The LM head's losses in `ops/head/` reuse its kernels and its terms."""
