"""PolyNorm."""
