"""The arguments that all LM-head losses share: their checks, autocast, and when gradients are computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import checks
from ...core.autograd import autocast_dtype, needs_grad
from ...core.tensors import wide_dtype
from ..loss import LossPlan, can_differentiate_in_forward

#: The default budget for logits. It holds 2,048 tokens in bf16, up to a vocabulary of 163,840.
DEFAULT_SCRATCH_BYTES = 640 << 20


class LinearOperands(NamedTuple):
    """The operands of `F.linear`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None


class LogitOperands(NamedTuple):
    """The raw logits are x @ weight.T + low_x @ low_weight.T + bias. The tokens are in one dimension."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    low_x: Tensor | None = None  # LoRA's S = x Aᵀ, (tokens, rank)
    low_weight: Tensor | None = None  # LoRA's B, (vocabulary, rank)


#: Whether each of the `LogitOperands` has a row for each token. The others are the parameters, whose
#: gradients are sums over the tokens.
PER_TOKEN = (True, False, False, True, False)


def needs_parameter_gradients(needs: Sequence[bool]) -> bool:
    """Whether `needs`, a flag for each of the `LogitOperands`, asks for a sum over the tokens."""
    return any(need and not per_token for need, per_token in zip(needs, PER_TOKEN))


def linear_operands(x: Tensor, weight: Tensor, bias: Tensor | None, side: str = "") -> LinearOperands:
    """Checks the operands of `x @ weight.T + bias`, and casts them as autocast would.

    `side` is the prefix of their names in the caller's signature, such as "teacher_".
    """
    checks.floating(f"{side}x", x)
    checks.has_features(f"{side}x", x)
    checks.floating(f"{side}weight", weight, (f"{side}x", x))
    if weight.dim() != 2 or weight.shape[0] == 0:
        raise ValueError(f"{side}weight has shape {tuple(weight.shape)}, expected (vocabulary, hidden)")
    if weight.shape[1] != x.shape[-1]:
        raise ValueError(f"{side}weight has {weight.shape[1]} columns but {side}x has {x.shape[-1]}")
    if bias is not None:
        checks.floating(f"{side}bias", bias, (f"{side}x", x))
        checks.shape(f"{side}bias", bias, weight.shape[:1], f"the rows of {side}weight")

    dtype = autocast_dtype(x)
    if dtype is not None:
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    checks.same_dtype(f"{side}weight", weight, f"{side}x", x)
    if bias is not None and bias.dtype != wide_dtype(x.dtype):  # an fp32 bias is added in fp32 anyway
        checks.same_dtype(f"{side}bias", bias, f"{side}x", x)
    return LinearOperands(x, weight, bias)


def _low_rank_operands(low_rank: Sequence[Tensor], x: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Checks and casts the pair (S, B), and pads their rank to a multiple of 8."""
    if not isinstance(low_rank, (tuple, list)) or len(low_rank) != 2:
        raise TypeError(f"low_rank is a {type(low_rank).__name__}, expected a pair of tensors (S, B)")
    names, dtype = ("low_rank[0]", "low_rank[1]"), autocast_dtype(x)
    for name, tensor in zip(names, low_rank):
        checks.floating(name, tensor, ("x", x))
        if dtype is None:
            checks.same_dtype(name, tensor, "x", x)
    low_x, low_weight = low_rank
    if low_weight.dim() != 2 or low_weight.shape[0] != vocabulary or low_weight.shape[1] == 0:
        raise ValueError(f"{names[1]} has shape {tuple(low_weight.shape)}, expected ({vocabulary}, rank)")
    rank = low_weight.shape[1]
    checks.shape(names[0], low_x, (*x.shape[:-1], rank), f"the tokens of x, and the columns of {names[1]}")
    low_x, low_weight = flatten_tokens(low_x).to(x.dtype), low_weight.to(x.dtype)
    padding = (0, -rank % 8)  # GEMMs are several times slower on rows that are not 16-byte aligned
    return (F.pad(low_x, padding), F.pad(low_weight, padding)) if rank % 8 else (low_x, low_weight)


def flat_operands(
    x: Tensor, weight: Tensor, bias: Tensor | None, low_rank: Sequence[Tensor] | None = None
) -> LogitOperands:
    """`linear_operands` together with the low-rank term, and with the tokens flattened into one dimension."""
    x, weight, bias = linear_operands(x, weight, bias)
    low = () if low_rank is None else _low_rank_operands(low_rank, x, weight.shape[0])
    return LogitOperands(flatten_tokens(x), weight, bias, *low)


def cast_to(x: Tensor, *parameters: Tensor | None) -> list[Any]:
    """Casts a head's parameters to autocast's dtype, or else to that of `x`, as TRL does."""
    checks.floating("x", x)
    dtype = autocast_dtype(x) or x.dtype
    return [p.to(dtype) if isinstance(p, Tensor) and p.is_floating_point() else p for p in parameters]


def flatten_tokens(x: Tensor) -> Tensor:
    """(..., features) as (tokens, features). Unlike `reshape(-1, features)`, it also takes empty tensors."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class MemorySettings(NamedTuple):
    """A loss's `scratch_bytes` and `accum_dtype`, validated."""

    scratch_bytes: int  # the budget for logits
    accumulate_fp32: bool  # accumulate dW in fp32 even if there are only a few chunks

    @staticmethod
    def of(scratch_bytes: int | None, accum_dtype: torch.dtype | None, heads: int = 1) -> MemorySettings:
        checks.one_of("accum_dtype", accum_dtype, (None, torch.float32, torch.bfloat16, torch.float16))
        budget = heads * DEFAULT_SCRATCH_BYTES if scratch_bytes is None else scratch_bytes
        checks.number("scratch_bytes", budget, 1, 2**62)
        return MemorySettings(int(budget), accum_dtype == torch.float32)


class Scaling(NamedTuple):
    """The numbers of a `LogitTransform`, as the user gave them."""

    logit_scale: float = 1.0
    softcap: float | None = None

    def checked(self, side: str = "", temperature: float = 1.0) -> Scaling:
        """Validates them, and folds in a temperature: dividing z by it equals dividing both numbers by it."""
        softcap = (
            None if self.softcap is None else checks.positive(f"{side}softcap", self.softcap) / temperature
        )
        return Scaling(checks.number(f"{side}logit_scale", self.logit_scale) / temperature, softcap)


def checked_skip_ignored(skip_ignored: bool | None) -> bool | None:
    checks.one_of("skip_ignored", skip_ignored, (None, True, False))
    return None if skip_ignored is None else bool(skip_ignored)


def loss_plan(
    name: str,
    op: Callable[..., tuple[Any, ...]],
    settings: tuple[object, ...],
    operands: Sequence[Tensor | None],
    reduction: str,
) -> LossPlan:
    """Plans to compute the gradients in forward, if backward will be able to rescale them.

    A reduced loss has one upstream scalar, which scales every gradient. Under "none" each token has its own:
    that can scale the rows of dX and dS, but not a sum over the tokens such as dW.
    """
    needs, reduced = tuple(needs_grad(t) for t in operands), reduction != "none"
    grads_in_forward = can_differentiate_in_forward(operands) and (
        reduced or not needs_parameter_gradients(needs)
    )
    return LossPlan(name, op, settings, needs, reduced, grads_in_forward)
