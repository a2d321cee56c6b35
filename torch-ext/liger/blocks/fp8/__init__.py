"""Runs the projections of a planned layer in FP8.

| File | Job |
|---|---|
| `choice.py` | says which devices and projections support FP8, and from how many tokens it is faster |
| `plan.py` | rewrites a plan: it replaces those projections, and the norms and activations around them |
| `stages.py` | the stages that replace them |
| `projection.py` | the forward and backward of a group of projections, with FP8 GEMMs |
| `copies.py` | caches the FP8 casts of weights that do not change |
"""
