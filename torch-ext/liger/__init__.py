"""Triton kernels for training language models."""

from . import functional, layers, nn
from .integrations.apply import apply, revert
from .integrations.hub import kernel_mapping, kernelize
from .integrations.report import Report

__all__ = ["Report", "apply", "functional", "kernel_mapping", "kernelize", "layers", "nn", "revert"]
