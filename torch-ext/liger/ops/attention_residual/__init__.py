"""Attention over depth, in place of the residual sum."""
