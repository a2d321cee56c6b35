"""Attention to a window around each token."""
