"""A folder for each op.

`op.py` has its checks and its autograd function, `kernel.py` its Triton code, and `reference.py` its types
and the same mathematics in plain PyTorch, which serves devices without Triton, float64 and empty tensors.
"""
