"""Triton kernels for training language models."""

from . import functional, layers, nn
from .integrations.apply import apply, revert
from .integrations.entry_points import AutoLigerKernelForCausalLM, is_transformers_available
from .integrations.entry_points import entry_point as __getattr__  # noqa: F401
from .integrations.experts import register_experts
from .integrations.hub import kernel_config, kernel_mapping, kernelize
from .integrations.report import Report, report
from .integrations.stand_in import replace_liger_kernel
from .integrations.trl import apply_to_trl, revert_trl
from .layers import LigerForCausalLMLoss, liger_rotary_pos_emb

__all__ = [
    "AutoLigerKernelForCausalLM",
    "LigerForCausalLMLoss",
    "Report",
    "apply",
    "apply_to_trl",
    "functional",
    "is_transformers_available",
    "kernel_config",
    "kernel_mapping",
    "kernelize",
    "layers",
    "liger_rotary_pos_emb",
    "nn",
    "register_experts",
    "replace_liger_kernel",
    "report",
    "revert",
    "revert_trl",
]
