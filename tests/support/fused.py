"""The fusions that only `apply` reaches, and the ops with a low-rank term, as functions of tensors."""

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from liger import functional
from liger.blocks import segment
from liger.blocks.norms import NormRecipe
from liger.blocks.rotation import Rotation
from liger.blocks.stages import Normalize, Rotate
from liger.core import checks
from liger.core.dispatch import backend
from liger.core.torch_private import untraced
from liger.ops.experts.op import mixture
from liger.ops.experts.reference import ExpertGate, ExpertLowRank
from liger.ops.head.token_stats.op import evaluate

_ANY = torch.nn.Module()


def _norms_and_rotation(_, eps, offset, casting_mode, interleaved, half_width):
    recipe = NormRecipe(eps, offset, False, casting_mode)
    rotation = Rotation("pair" if half_width else "feature", "neighbours" if interleaved else "halves", False)
    norms = Normalize(0, 7, 4, 6, recipe), Normalize(1, 8, 5, 6, recipe)
    return segment.segment_of((Rotate(7, 8, 2, 3, (9, 10), rotation, norms),), (9, 10))


def norm_rope(
    q,
    k,
    fixed_cos,
    fixed_sin,
    q_weight,
    k_weight,
    *,
    eps=1e-6,
    offset=0.0,
    casting_mode="llama",
    interleaved=False,
    half_width=False,
):
    """The fused q/k norm and rotation of a planned layer.

    That stage takes only 4-d tensors whose types the layer has checked, so this adds the checks and a
    fallback.
    """
    tensors = dict(q=q, k=k, cos=fixed_cos, sin=fixed_sin, q_weight=q_weight, k_weight=k_weight)  # noqa: C408
    for name, tensor in tensors.items():
        checks.floating(name, tensor, ("q", q))
    if q.dim() != 4 or k.dim() != 4:
        norm = {"eps": eps, "offset": offset, "casting_mode": casting_mode}
        normed = functional.rms_norm(q, q_weight, **norm), functional.rms_norm(k, k_weight, **norm)
        pairing = {"interleaved": interleaved, "half_width": half_width}
        return functional.rope(*normed, fixed_cos, fixed_sin, unsqueeze_dim=-3, **pairing)
    eps, offset = guard_scalar(eps), guard_scalar(offset)  # a model's are constants too
    values = dict(
        enumerate([q.transpose(1, 2), k.transpose(1, 2), fixed_cos, fixed_sin, q_weight, k_weight, None])
    )
    segment.run(
        untraced(_norms_and_rotation, _ANY, eps, offset, casting_mode, interleaved, half_width), values, None
    )
    return values[9], values[10]


def adapted_cross_entropy(low_x, low_weight, *, reduction="mean", scratch_bytes=None, **options):
    return functional.linear_cross_entropy(
        **options, reduction=reduction, scratch_bytes=scratch_bytes, low_rank=(low_x, low_weight)
    )


def adapted_token_stats(low_x, low_weight, **options):
    return functional.token_stats(**options, low_rank=(low_x, low_weight))


def adapted_experts(
    x, index, weights, up_weight, down_weight, up_bias, down_bias, up_a, up_b, down_a, down_b
):
    """The experts with LoRA. The checks here replace those of the PEFT integration."""
    factors = {"up_a": up_a, "up_b": up_b, "down_a": down_a, "down_b": down_b}
    for name, factor in factors.items():
        checks.floating(name, factor, ("x", x))
    adapters = {"up_adapter": ExpertLowRank(up_a, up_b), "down_adapter": ExpertLowRank(down_a, down_b)}
    return mixture(x, index, weights, up_weight, down_weight, up_bias, down_bias, ExpertGate(), **adapters)


def token_nll(x, weight, target, bias=None, *, scratch_bytes=None):
    """The head as `SFTTrainer` calls it, in at least two chunks: with one, forward would save the logits."""
    if scratch_bytes is None and not torch.compiler.is_compiling():
        tokens = max(1, (target.numel() + 1) // 2)
        working = backend("head.token_stats", weight).WORKING_BYTES
        scratch_bytes = min(tokens * -(-len(weight) // 64) * 64 * (weight.itemsize + working), 640 << 20)
    found, _ = evaluate(
        x, weight, target, ("entropy", "is_top1"), differentiable=True, uniform=True,
        bias=bias, scratch_bytes=scratch_bytes, skip_ignored=False,
    )  # fmt: skip
    return -found.logp.sum()
