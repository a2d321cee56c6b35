"""Picks the code for the ragged GEMMs."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...core.dispatch import backend
from ...core.gemm import before_ampere
from . import reference


def ragged_backend(x: Tensor) -> Any:
    """Below sm80 Triton uses no tensor cores, so a loop of library GEMMs wins despite its host sync."""
    return reference if before_ampere(x.device) else backend("gemm", x)


def reads_sizes_on_host(x: Tensor) -> bool:
    """Whether the ragged GEMMs synchronise in any case, so that their caller may too."""
    return ragged_backend(x) is reference
