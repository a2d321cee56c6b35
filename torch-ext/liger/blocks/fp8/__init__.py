"""A planned layer with its projections in FP8.

`choice.py` says which projections, and `plan.py` puts the stages of `stages.py` in their place and in that of
the norms and activations around them. `projection.py` has the mathematics, and `copies.py` the weights that
are cast only once.
"""
