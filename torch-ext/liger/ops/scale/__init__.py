"""Multiplies each row of a matrix by a factor: the losses use it to rescale gradients and to mask tokens."""
