"""Benchmarks of our ops against eager PyTorch, torch.compile, liger-kernel and the hardware's limit.

A *suite* is a function that `__main__.py` runs by name, and that returns its figures. A *contender* is one of
the implementations that a suite compares. A *peer* is a contender from another library.
"""
