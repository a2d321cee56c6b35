"""RMSNorm and LayerNorm, alone and fused with the residual add before them.

They run on the row kernel in `ops/rows/`, but register their own ops, which offer its fusions: the residual,
and recomputing y in backward.
"""
