"""Manifold-constrained hyper-connections (mHC): a residual connection over several parallel streams.

`reference.py` has the mathematics and the terms. The op has two parts, each with its own autograd:

| Part | Autograd | Triton |
|---|---|---|
| each token's mixing weights | `weights.py` | `kernel.py` projects x, `sinkhorn_kernel.py` does the rest |
| mixing the streams with them | `mix.py` | `mix_kernel.py` |

`op.py` has the checks, and joins the parts around the caller's layer.
"""
