"""PolyNorm: a weighted sum of the RMSNorms of x, x² and x³."""
