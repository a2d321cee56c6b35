"""Our ops under the names and signatures of liger-kernel's functional API.

`in_place`, `loss_dtype`, `chunk_mem_const`, `chunk_size`, `tiles_per_reduce` and `allow_fp32` are accepted
for compatibility, and have no effect. `size_average` and `reduce` have none in liger-kernel either.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import functional as ops
from ..core import checks
from ..ops.cross_entropy import op as cross_entropy
from ..ops.head.linear_cross_entropy import op as linear_cross_entropy
from ..ops.head.token_stats.vocab_parallel import vocab_parallel_token_stats
from ..ops.hyper_connection import op as hyper
from .cross_entropy import CrossEntropyOutput, ExtraOutputs, cross_entropy_output, cross_entropy_settings
from .linear_divergence import LigerFusedLinearJSD, LigerFusedLinearKLDivLoss
from .norm import modulated_norm_by_groups
from .policy import LigerFusedLinearScoreCenteringLoss
from .residual import stack_scales
from .rope import liger_rotary_pos_emb

liger_rope = liger_rotary_pos_emb


def liger_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, size_average: bool | None = None,
    ignore_index: int = -100, reduce: bool | None = None, reduction: str = "mean",
    label_smoothing: float = 0.0, lse_square_scale: float = 0.0, softcap: float | None = None,
    return_z_loss: bool = False, return_token_accuracy: bool = False, return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None, in_place: bool = False,
) -> Tensor | CrossEntropyOutput:  # fmt: skip
    checks.one_of("loss_dtype", loss_dtype, (None, torch.float32))
    extras = ExtraOutputs(return_z_loss, return_token_accuracy, return_predicted_tokens)
    settings = cross_entropy_settings(
        ignore_index, reduction, label_smoothing, lse_square_scale, softcap, False, extras
    )
    return cross_entropy_output(
        cross_entropy.evaluate(input, target, weight, None, settings), target, reduction, extras
    )


def liger_fused_linear_cross_entropy(
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None,
    ce_weight: Tensor | None = None, ignore_index: int = -100, lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0, reduction: str = "mean", softcap: float | None = None,
    return_z_loss: bool = False, accum_dtype: torch.dtype | None = None, use_token_scaling: bool = False,
    return_token_accuracy: bool = False, return_predicted_tokens: bool = False, chunk_mem_const: int = 1,
) -> Tensor | CrossEntropyOutput:  # fmt: skip
    extras = ExtraOutputs(return_z_loss, return_token_accuracy, return_predicted_tokens)
    settings = cross_entropy_settings(
        ignore_index, reduction, label_smoothing, lse_square_scale, softcap, use_token_scaling, extras
    )
    result = linear_cross_entropy.evaluate(
        input, weight, target, bias, ce_weight, None, settings, None, accum_dtype
    )
    return cross_entropy_output(result, target, reduction, extras)


def liger_fused_linear_scaled_cross_entropy_tp(
    input: Tensor, weight: Tensor, target: Tensor, tp_group: Any, temperature: float = 1.0,
    ignore_index: int = -100, tiles_per_reduce: int = 1, return_entropy: bool = False,
    accum_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Each token's loss, and its entropy if asked. The vocabulary is sharded evenly over `tp_group`."""
    options = {"temperature": temperature, "accum_dtype": accum_dtype}
    logp, entropy = vocab_parallel_token_stats(
        input, weight, target, tp_group, return_entropy, ignore_index, **options
    )
    return -logp if entropy is None else (-logp, entropy)


def liger_fused_linear_jsd(
    student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
    shift_labels: Tensor | None = None, jsd_beta: float = 0.5, ignore_index: int = -100,
    temperature: float = 1.0, accum_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    loss = LigerFusedLinearJSD(jsd_beta, ignore_index, temperature, accum_dtype)
    return loss(student_input, student_weight, teacher_input, teacher_weight, shift_labels)


def liger_fused_linear_kl_div(
    student_input: Tensor, student_weight: Tensor, target: Tensor, shift_labels: Tensor | None = None,
    reduction: str = "batchmean", ignore_index: int = -100, temperature: float = 1.0, eps: float = 1e-10,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    loss = LigerFusedLinearKLDivLoss(reduction, ignore_index, temperature, eps, accum_dtype)
    return loss(student_input, student_weight, target, shift_labels)


def liger_fused_linear_score_centering(
    _input: Tensor, weight: Tensor, selected_token_ids: Tensor, attention_mask: Tensor, advantages: Tensor,
    sampler_token_logps: Tensor, sampler_topk_ids: Tensor, sampler_topk_logps: Tensor,
    bias: Tensor | None = None, score_center: bool = True, correction: Any = None, temperature: float = 1.0,
    eps: float = 1e-6, num_items_in_batch: Tensor | int | None = None, chunk_size: int | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:  # fmt: skip
    sampler = (sampler_token_logps, sampler_topk_ids, sampler_topk_logps)
    loss = LigerFusedLinearScoreCenteringLoss(score_center, correction, temperature, eps)
    return loss(
        _input, weight, selected_token_ids, attention_mask, advantages, *sampler, bias, num_items_in_batch
    )


def liger_kl_div(
    input: Tensor, target: Tensor, size_average: bool = True, reduce: bool = True, reduction: str = "mean",
    log_target: bool = False, eps: float = 1e-10,
) -> Tensor:  # fmt: skip
    return ops.kl_div(input, target, reduction=reduction, log_target=log_target, eps=eps)


def liger_jsd(
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    beta: float = 0.5,
    ignore_index: int = -100,
) -> Tensor:
    return ops.jsd(input, target, labels=shift_labels, ignore_index=ignore_index, beta=beta)


def liger_tvd(
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    return ops.tvd(input, target, labels=shift_labels, ignore_index=ignore_index, reduction=reduction)


def liger_rms_norm(
    X: Tensor,
    W: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str = "llama",
    in_place: bool = True,
) -> Tensor:
    return ops.rms_norm(X, W, eps, offset=offset, casting_mode=casting_mode)


def liger_fused_add_rms_norm(
    X: Tensor, R: Tensor, W: Tensor | None, eps: float, offset: float = 0.0, casting_mode: str = "llama",
    in_place: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return ops.add_rms_norm(X, R, W, eps, offset=offset, casting_mode=casting_mode)


def liger_modulated_rms_norm(
    X: Tensor, W: Tensor | None, scale: Tensor, shift: Tensor | None = None, eps: float = 1e-6,
    offset: float = 0.0, casting_mode: str = "llama", in_place: bool = True,
) -> Tensor:  # fmt: skip
    return modulated_norm_by_groups(X, W, scale, shift, eps, offset, casting_mode)


def liger_layer_norm(X: Tensor, W: Tensor, B: Tensor, eps: float) -> Tensor:
    return ops.layer_norm(X, W, B, eps)


def liger_group_norm(
    X: Tensor,
    affine_scaling_weight: Tensor,
    affine_shifting_bias: Tensor,
    num_channels: int,
    num_groups: int,
    eps: float,
) -> Tensor:
    return ops.group_norm(X, num_groups, affine_scaling_weight, affine_shifting_bias, eps)


def liger_poly_norm(X: Tensor, W: Tensor, B: Tensor, eps: float = 1e-6, in_place: bool = True) -> Tensor:
    return ops.poly_norm(X, W, B, eps)


def liger_dyt(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
    return ops.dyt(x, alpha, gamma, beta)


def liger_swiglu(a: Tensor, b: Tensor) -> Tensor:
    return ops.swiglu(a, b)


def liger_geglu(a: Tensor, b: Tensor) -> Tensor:
    return ops.geglu(a, b)


def liger_relu_squared(x: Tensor) -> Tensor:
    return ops.relu_squared(x)


def liger_softmax(x: Tensor) -> Tensor:
    return ops.softmax(x)


def liger_sparsemax(input: Tensor, dim: int = -1) -> Tensor:
    return ops.sparsemax(input, dim)


def liger_qwen2vl_mrope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: list[int], unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Qwen2-VL's multimodal RoPE. The tables are (3, batch, length, features), for time, height and width.

    `mrope_section` splits each half of the features into sections, and section i uses table i % 3.
    """
    cos, sin = (
        torch.cat([part[i % 3] for i, part in enumerate(table.split([*mrope_section] * 2, -1))], -1)
        for table in (cos, sin)
    )
    return ops.rope(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)


def liger_attn_res(
    V: Tensor | Sequence[Tensor], w_query: Tensor, w_norm: Tensor, eps: float = 1e-6
) -> Tensor:
    return ops.attention_residual(V, w_query, w_norm, eps)


def liger_multi_token_attention(
    scores: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1, padding: int = 0,
    dilation: int = 1, groups: int = 1, sparse: bool = False,
) -> Tensor:  # fmt: skip
    return ops.multi_token_attention(scores, weight, bias, stride, padding, dilation, groups, sparse)


def liger_fused_neighborhood_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: int = 7,
    dilation: int = 1,
    scale: float | None = None,
) -> Tensor:
    return ops.neighborhood_attention(query, key, value, kernel_size, dilation, scale)


def liger_mhc_coeffs(
    x: Tensor, phi: Tensor, b: Tensor, alpha_pre: Tensor, alpha_post: Tensor, alpha_res: Tensor, *,
    allow_fp32: bool = False, tmax: int = 20, rms_eps: float = 1e-6, pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6, post_mult: float = 2.0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """A hyper-connection's mixing weights: h_pre, h_post and h_res."""
    options = hyper.checked_options(tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult)
    scales = stack_scales(alpha_pre, alpha_post, alpha_res)
    return tuple(hyper.before_layer(x, phi, b, scales, options, collapses=False))


def liger_mhc_pre(x: Tensor, h_pre: Tensor) -> Tensor:
    return hyper.collapse(x, h_pre)


def liger_mhc_post_res(x: Tensor, f_out: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
    return hyper.expand(x, f_out, h_post, h_res)


def liger_mhc_apply(
    x: Tensor, f_out: Tensor, h_pre: Tensor, h_post: Tensor, h_res: Tensor, *, return_x_in: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    expanded = hyper.expand(x, f_out, h_post, h_res)
    return (expanded, hyper.collapse(x, h_pre)) if return_x_in else expanded


def liger_mhc_forward(
    x: Tensor, layer: Callable[[Tensor], Tensor], phi: Tensor, b: Tensor,
    alpha_pre: Tensor, alpha_post: Tensor, alpha_res: Tensor, *,
    allow_fp32: bool = False, tmax: int = 20, rms_eps: float = 1e-6, pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6, post_mult: float = 2.0, return_coeffs: bool = False,
) -> Tensor | tuple[Tensor, tuple[Tensor, ...]]:  # fmt: skip
    options = hyper.checked_options(tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult)
    scales = stack_scales(alpha_pre, alpha_post, alpha_res)
    pre, post, residual, collapsed, x = hyper.before_layer(x, phi, b, scales, options, collapses=True)
    expanded = hyper.expand(x, layer(collapsed), post, residual)
    return (expanded, (pre, post, residual)) if return_coeffs else expanded


__all__ = [
    "CrossEntropyOutput",
    *sorted({name for name in dir() if name.startswith("liger_")} - {"liger_rotary_pos_emb"}),
]
