"""Triton kernels for training language models."""

from . import functional, layers, nn
from .integrations.apply import apply, revert
from .integrations.entry_points import AutoLigerKernelForCausalLM
from .integrations.entry_points import entry_point as __getattr__  # noqa: F401
from .integrations.hub import kernel_mapping, kernelize
from .integrations.report import Report
from .layers import LigerForCausalLMLoss, liger_rotary_pos_emb

__all__ = [
    "AutoLigerKernelForCausalLM",
    "LigerForCausalLMLoss",
    "Report",
    "apply",
    "functional",
    "kernel_mapping",
    "kernelize",
    "layers",
    "liger_rotary_pos_emb",
    "nn",
    "revert",
]
