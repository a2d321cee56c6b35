"""Projections with LoRA adapters.

reference.py        the notation, the types, and the adapters' products in plain PyTorch. Start here.
op.py               the registered ops for whole projections
terms.py            the registered ops that add only the adapters' terms, for FP8
contract_kernel.py  products from wide matrices: S, dS, dA and dB
expand_kernel.py    products to wide matrices: the terms of y and dx
dropout_kernel.py   the dropout mask
batching.py         how up to three adapters share a launch
kernel.py           those kernels as one back end
fused_kernel.py     on Hopper, the terms of y and dx inside our own GEMM instead
"""
