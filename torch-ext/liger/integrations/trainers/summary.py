"""The few lines that a trainer logs after its first step: what runs on liger, and what would be faster."""

from __future__ import annotations

from collections import Counter

import torch
from torch import nn

from ..report import report

#: The switches that matter most for speed, and what the summary calls each.
_HEADLINE_OPS = {
    "fusions": "planned layers",
    "fused_linear_cross_entropy": "the fused head",
    "experts": "experts",
    "unpad": "no padding",
    "cuda_graphs": "CUDA graphs",
    "fp8": "FP8",
}
#: A reason with one of these phrases is not logged, because the user has nothing to gain from it.
_HARMLESS_REASONS = (
    "switched off",
    "no padding",
    "gain nothing",
    "need a CUDA device",
    "not called in the last step",
)
_MAX_LINES = 8


def summary(model: nn.Module) -> str:
    """A digest of `liger.report(model)`, followed by advice."""
    ran = report(model)
    counts = Counter(entry.op for entry in ran.swapped)
    running = [
        f"{counts[op]} {text}" if op == "fusions" else text
        for op, text in _HEADLINE_OPS.items()
        if counts[op]
    ]
    lines = [f"liger on {ran.backend}: {', '.join(running) or 'single ops'}"]
    for op, reason in dict.fromkeys((e.op, e.reason or "") for e in ran.left if e.op in _HEADLINE_OPS):
        if not any(phrase in reason for phrase in _HARMLESS_REASONS):
            lines.append(f"  left ({op}): {reason}")
    checkpoints = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    on_gpu = any(p.is_cuda for p in model.parameters())
    if on_gpu and checkpoints and not any(entry.op == "activation_bytes" for entry in ran.swapped + ran.left):
        lines.append(
            '  faster: liger.apply(trainer, activation_bytes="auto") recomputes only what does not fit'
        )
    if on_gpu and any(
        p.dtype == torch.float32 and p.dim() == 2 and not p.requires_grad for p in model.parameters()
    ):
        lines.append("  faster: load the frozen weights in bfloat16")
    return "\n".join([*lines[:_MAX_LINES], "  liger.report(trainer) has the details"])
