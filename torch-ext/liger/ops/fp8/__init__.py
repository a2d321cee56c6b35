"""Casts to FP8, and the GEMMs on what they give."""
