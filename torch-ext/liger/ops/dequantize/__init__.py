"""Weights in 4 bits."""
