"""The Triton back end of `reference.py`. All its kernels are memory-bound, and read weights in any dtype."""

from .contract_kernel import contract
from .dropout_kernel import draw
from .expand_kernel import expand

__all__ = ["contract", "draw", "expand"]
