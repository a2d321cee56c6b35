"""Picks the back end of the ragged GEMMs: the Triton kernels, or the reference's loop of library GEMMs."""

from __future__ import annotations

from types import ModuleType

from torch import Tensor

from ...core.dispatch import load, runs_kernels
from ...core.gemm import before_ampere
from . import ragged_reference


def ragged_backend(x: Tensor) -> ModuleType:
    """The module whose `multiply`, `outer` and `split_k` serve tensors such as `x`.

    Below sm80 Triton uses no tensor cores, so the reference is faster there despite its host sync.
    """
    if runs_kernels(x) and not before_ampere(x.device):
        return load("gemm", "ragged_kernel")
    return ragged_reference


def syncs_with_host(x: Tensor) -> bool:
    """Whether the ragged GEMMs cause a host sync anyway, so that one more costs their caller nothing."""
    return ragged_backend(x) is ragged_reference
