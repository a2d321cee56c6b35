"""Dequantises bitsandbytes' 4-bit weights, NF4 and FP4."""
