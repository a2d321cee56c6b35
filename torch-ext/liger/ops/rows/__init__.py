"""The framework for ops that map each row of x to a row of y: norms, softmax, elementwise activations.

A row is the last dimension. An op supplies only its *formula*, the mathematics of forward and backward, once
in Triton and once in PyTorch. This package supplies the rest:

- `kernel.py`: the one Triton kernel, which calls a formula on each tile. Its docstring is the contract that
  a Triton formula has to keep.
- `launch.py`: `Formula`, which declares a Triton formula; the tiling; the extra passes over wide rows.
- `reference.py`: the shared types, and the driver and the contract of a PyTorch formula.
- `op.py`: `run_on_rows`, which is the registered op and its `autograd.Function`; some argument checks.

`ops/dyt/` is a complete example, `ops/poly_norm/` has reductions, and `ops/softmax/` has two levels of them.
"""
