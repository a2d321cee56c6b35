"""The `apply` of each `autograd.Function` in `liger_kernel.ops` whose signature none of our functions has.

Arguments that choose among liger-kernel's kernels, or allow it to write in place, are accepted and ignored.
That is why some functions here pass on only their first few arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ... import functional, nn
from ...blocks.tiled import tiled
from ...nn import functional as F
from ...ops.head.token_stats import op as token_stats
from .causal_loss import Unpacked, unpack_cross_entropy_result


def cross_entropy(
    _input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int = -100,
    lse_square_scale: float = 0.0, label_smoothing: float = 0.0, reduction: str = "mean", *rest: Any,
) -> Unpacked:  # fmt: skip
    options = (ignore_index, None, reduction, label_smoothing, lse_square_scale)
    return unpack_cross_entropy_result(F.liger_cross_entropy(_input, target, weight, None, *options, *rest))


def linear_cross_entropy(_input: Tensor, *args: Any, **kwargs: Any) -> Unpacked:
    """The last three of liger-kernel's 18 arguments choose a kernel and a chunk size, and are ignored."""
    for name in ("ce_impl", "ce_mode"):
        kwargs.pop(name, None)
    return unpack_cross_entropy_result(F.liger_fused_linear_cross_entropy(_input, *args[:14], **kwargs))


def fused_linear_cross_entropy_forward(
    _input: Tensor, weight: Tensor, target: Tensor, ce_weight: Tensor | None = None,
    bias: Tensor | None = None, *args: Any, **kwargs: Any,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """The four values of `Unpacked`, then the summed loss's gradients for the input, weight and bias."""
    x, w, b = (t if t is None else t.detach().requires_grad_(t.requires_grad) for t in (_input, weight, bias))
    with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):  # which cannot save tensors
        loss, *extras = linear_cross_entropy(x, w, target, b, ce_weight, *args, **kwargs)  # type: ignore[arg-type]
        if loss.requires_grad:
            loss.sum().backward()
    return loss.detach(), *extras, *(t if t is None else t.grad for t in (x, w, b))


def fused_linear_cross_entropy_backward(
    grad_output: Tensor, grad_input: Tensor | None, grad_weight: Tensor | None, grad_bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Scale the gradients that the forward function returned by the scalar `grad_output`."""
    if grad_output.numel() != 1:
        raise ValueError(f"grad_output has shape {tuple(grad_output.shape)}, expected a reduced loss's")
    scale = grad_output.reshape(())
    return tuple(g if g is None else g * scale for g in (grad_input, grad_weight, grad_bias))


def scaled_cross_entropy(
    _input: Tensor, weight: Tensor, target: Tensor, temperature: float = 1.0, ignore_index: int = -100,
    m_tiles_per_cluster: int = 1, return_entropy: bool = False, selected_token_ids: Tensor | None = None,
    accum_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:  # fmt: skip
    """Each token's loss, followed if asked by its entropy and its log-probabilities at the selected ids."""
    ids = None if selected_token_ids is None else selected_token_ids.expand(*target.shape, -1)
    stats, selected = token_stats.evaluate(
        _input, weight, target, ("entropy",) if return_entropy else (), differentiable=True, score_ids=ids,
        temperature=temperature, ignore_index=ignore_index, accum_dtype=accum_dtype,
    )  # fmt: skip
    extras = [extra for extra in (stats.entropy, selected) if extra is not None]
    return (-stats.logp, *extras) if extras else -stats.logp


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor, target: Tensor, tp_group: Any, ignore_index: int, label_smoothing: float,
    label_smoothing_formula: str, label_smoothing_mode: str,
) -> Tensor:  # fmt: skip
    smoothing = (label_smoothing_formula, label_smoothing_mode)
    loss = nn.LigerVocabParallelCrossEntropy(ignore_index, label_smoothing, "none", *smoothing)
    return loss(vocab_parallel_logits, target, tp_group)


def cross_entropy_tvd(
    student_logits: Tensor, teacher_logits: Tensor, target: Tensor, ignore_index: int = -100
) -> tuple[Tensor, Tensor]:
    return nn.LigerFusedCETVDLoss(ignore_index)(student_logits, teacher_logits, target)


def linear_jsd(*args: Any) -> Tensor:
    return F.liger_fused_linear_jsd(*args[:9])


def jsd(*args: Any) -> Tensor:
    return F.liger_jsd(*args[:5])


def kl_div(
    y_pred: Tensor, y_true: Tensor, reduction: str = "batchmean", log_target: bool = False, eps: float = 1e-10
) -> Tensor:
    return functional.kl_div(y_pred, y_true, reduction=reduction, log_target=log_target, eps=eps)


def tvd(
    p: Tensor,
    q: Tensor,
    shift_labels: Tensor | None = None,
    reduction: str = "batchmean",
    ignore_index: int = -100,
) -> Tensor:
    return F.liger_tvd(p, q, shift_labels, reduction, ignore_index)


def score_centering(*args: Any) -> tuple[Tensor, ...]:
    loss, metrics = F.liger_fused_linear_score_centering(*args)
    return loss, metrics["entropy"], metrics["kl_head"], metrics["frac_masked"]


def rms_norm(*args: Any) -> Tensor:
    return F.liger_rms_norm(*args[:6])


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def swiglu(a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
    return _times(functional.swiglu(_times(a, gate_multiplier), b), down_multiplier)


def packed_swiglu(y: Tensor, in_place: bool = False) -> Tensor:
    return functional.swiglu(*y.chunk(2, -1))


def mlp(
    input: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor,
    gate_multiplier: float = 1.0, down_multiplier: float = 1.0,
) -> Tensor:  # fmt: skip
    hidden = swiglu(linear(input, gate_weight), linear(input, up_weight), gate_multiplier)
    return _times(linear(hidden, down_weight), down_multiplier)


def apply_tiled_mlp(
    fn: Callable[[Any, Tensor], Tensor],
    mlp_module: torch.nn.Module,
    x: Tensor,
    num_shards: int | None = None,
    compute_params: list[torch.nn.Parameter] | None = None,
) -> Tensor:
    return tiled(fn, mlp_module, x, num_shards)


def moe(
    x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    return functional.experts(x, top_k_index, top_k_weights, gate_up_proj, down_proj)


def llama4_rope(
    q: Tensor, k: Tensor, freqs_cis: Tensor, BLOCK_SIZE: int | None = None
) -> tuple[Tensor, Tensor]:
    return nn.liger_llama4_text_rotary_pos_emb(q, k, freqs_cis)


def strided_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int | None = None, seq_dim: int = 0
) -> tuple[Tensor, Tensor]:
    """`q` and `k` are (length, batch, heads, features), or with `seq_dim=1` (batch, length, ...)."""
    if seq_dim not in (0, 1):
        raise ValueError(f"seq_dim is {seq_dim}, expected 0 or 1")
    width = min(2 * cos.shape[-1], q.shape[-1]) if rotary_dim is None else rotary_dim
    cos, sin = (table.float().unsqueeze(1 - seq_dim) for table in (cos, sin))
    rotated = nn.liger_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2, rotary_dim=width)
    return rotated[0].to(q.dtype), rotated[1].to(k.dtype)


def mhc_coeffs(
    x: Tensor, phi: Tensor, b: Tensor, alpha_pre: Tensor, alpha_post: Tensor, alpha_res: Tensor,
    allow_fp32: bool, tmax: int, rms_eps: float, pre_eps: float, sinkhorn_eps: float, post_mult: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    return F.liger_mhc_coeffs(
        x, phi, b, alpha_pre, alpha_post, alpha_res,
        tmax=tmax, rms_eps=rms_eps, pre_eps=pre_eps, sinkhorn_eps=sinkhorn_eps, post_mult=post_mult,
    )  # fmt: skip


def embedding(embeddings: Tensor, indices: Tensor) -> Tensor:
    return functional.embedding(indices, embeddings)
