"""Dynamic tanh (DyT), an elementwise replacement for LayerNorm: y = w tanh(α x) + b.

This folder is also the template for a new op over rows. Read it in this order:

1. `reference.py` declares the parameters, and has the formula in PyTorch.
2. `kernel.py` has the same formula in Triton.
3. `op.py` is the public function.

`ops/rows/` supplies the kernel, the launch, autograd and `torch.compile` support. It finds the first two
files by the folder's name, so there is nothing to register. "Adding an op" in `docs/architecture.md` lists
where the public name, the tests and the benchmark go.
"""
