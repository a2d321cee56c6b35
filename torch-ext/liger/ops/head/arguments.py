"""The arguments that every head takes: autocast, the checks, and when its gradients are formed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import checks
from ...core.autograd import autocast_dtype, needs_grad
from ...core.tensors import Maybe, wide_dtype
from ..loss import LossPlan, can_be_early

#: Holds 2,048 tokens in bf16 up to a vocabulary of 163,840.
DEFAULT_SCRATCH_BYTES = 640 << 20

Operands = tuple[Tensor, Tensor, Any]  # x, weight, and a bias or None


class Linear(NamedTuple):
    """The logits are x @ weight.T + low_x @ low_weight.T + bias. The gradients come in the same order."""

    x: Tensor
    weight: Tensor
    bias: Maybe = None
    low_x: Maybe = None
    low_weight: Maybe = None


#: Whether each operand of `Linear` has a row for each token. The others' gradients are sums over the tokens.
PER_TOKEN = (True, False, False, True, False)


def needs_sums(needs: Sequence[bool]) -> bool:
    return any(need and not per_token for need, per_token in zip(needs, PER_TOKEN))


def linear_operands(x: Tensor, weight: Tensor, bias: Tensor | None, side: str = "") -> Operands:
    """The operands of `x @ weight.T + bias`, checked, and cast as autocast casts them.

    `side` is the prefix of their names in the caller's signature.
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
    if bias is not None and bias.dtype != wide_dtype(x.dtype):  # it is added in that dtype anyway
        checks.same_dtype(f"{side}bias", bias, f"{side}x", x)
    return x, weight, bias


def _low_rank_operands(low_rank: Any, x: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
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
    low_x, low_weight = flat(low_x).to(x.dtype), low_weight.to(x.dtype)
    padding = (0, -rank % 8)  # GEMMs are several times slower on rows that are not on 16-byte bounds
    return (F.pad(low_x, padding), F.pad(low_weight, padding)) if rank % 8 else (low_x, low_weight)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, low_rank: Any = None) -> Linear:
    """`linear_operands` and the low-rank term, with the tokens in one dimension."""
    x, weight, bias = linear_operands(x, weight, bias)
    low = () if low_rank is None else _low_rank_operands(low_rank, x, weight.shape[0])
    return Linear(flat(x), weight, bias, *low)


def cast_to(x: Any, *parameters: Any) -> list[Any]:
    """A head's parameters in autocast's dtype, or else in that of x, as TRL multiplies them."""
    checks.floating("x", x)
    dtype = autocast_dtype(x) or x.dtype
    return [p.to(dtype) if isinstance(p, Tensor) and p.is_floating_point() else p for p in parameters]


def flat(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class Memory(NamedTuple):
    scratch_bytes: int  # the budget for logits
    accumulate_wide: bool  # whether dW is summed in fp32 over however few chunks

    @staticmethod
    def of(scratch_bytes: int | None, accum_dtype: torch.dtype | None, heads: int = 1) -> Memory:
        checks.one_of("accum_dtype", accum_dtype, (None, torch.float32, torch.bfloat16, torch.float16))
        budget = heads * DEFAULT_SCRATCH_BYTES if scratch_bytes is None else scratch_bytes
        checks.number("scratch_bytes", budget, 1, 2**62)
        return Memory(int(budget), accum_dtype == torch.float32)


class Scaling(NamedTuple):
    logit_scale: float = 1.0
    softcap: float | None = None

    def checked(self, side: str = "", temperature: float = 1.0) -> Scaling:
        """A division by `temperature` after the softcap is the same as one of both numbers."""
        softcap = (
            None if self.softcap is None else checks.positive(f"{side}softcap", self.softcap) / temperature
        )
        return Scaling(checks.number(f"{side}logit_scale", self.logit_scale) / temperature, softcap)


def skipping(skip_ignored: Any) -> bool | None:
    checks.one_of("skip_ignored", skip_ignored, (None, True, False))
    return None if skip_ignored is None else bool(skip_ignored)


def plan(
    name: str, op: Any, settings: tuple[Any, ...], operands: Sequence[Maybe], reduction: str
) -> LossPlan:
    """Gradients formed in forward can be scaled afterwards: all by a scalar, or dX and dS by row."""
    needs, reduced = tuple(needs_grad(t) for t in operands), reduction != "none"
    early = can_be_early(operands) and (reduced or not needs_sums(needs))
    return LossPlan(name, op, settings, needs, reduced, early)
