"""A folder for each op, with up to three files of fixed names.

- `op.py` has the public function with its argument checks, and the `autograd.Function`.
- `kernel.py` has the Triton code and its launches. It is imported at the op's first call.
- `reference.py` has the op's types, and the same functions as `kernel.py` in plain PyTorch. It is the
  fallback for devices without Triton, for float64 and for empty tensors.

`core/dispatch.py` picks one of the last two for each call. To add an op over rows, start from `dyt/`, and for
any other from `embedding/`.
"""
