"""Casts to FP8 (E4M3) with a scale for each row, and the GEMMs on such matrices."""
