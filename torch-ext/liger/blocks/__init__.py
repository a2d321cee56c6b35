"""The parts of a model that are built from several ops, up to a whole *planned layer*.

A planned layer runs from the outside in:

| What | Is | Where |
|---|---|---|
| plan | the layer's `forward` as a list of segments and calls | `plan.py` |
| call | a step that is someone else's code, and runs under autograd | `calls.py` |
| segment | the stages between two calls, run as one `autograd.Function` | `segment/` |
| stage | a step whose backward is written by hand, such as a norm or a group of projections | `stages/` |

`projection/` has the GEMMs of the projection stage, and `fp8/` its FP8 variant. `checkpoint.py`, `budget.py`,
`offload.py` and `recompute.py` decide what a layer keeps for backward. `packing.py` removes padding. `mlp.py`
and `tiled.py` serve an MLP outside a planned layer.
"""
