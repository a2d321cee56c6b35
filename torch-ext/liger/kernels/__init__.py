"""Triton kernels and their launch heuristics. Imported on an op's first call, never at load."""
