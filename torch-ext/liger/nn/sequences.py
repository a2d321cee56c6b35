"""What the preference and RL modules share: their argument checks, and their call of the fused head."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..core.tensors import wide_dtype
from ..ops.head import arguments
from ..ops.head.token_stats.op import TokenStats, evaluate
from ..ops.logits.labels import flat_labels, to_device_of
from .options import Configured


def as_constant(name: str, value: Any, x: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """Checks that `value` has one of `shapes`. Returns it detached, in fp32 or wider, on `x`'s device."""
    checks.real(name, value)
    if not any(value.shape == shape for shape in shapes):
        expected = " or ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"{name} has shape {tuple(value.shape)}, expected {expected}")
    return to_device_of(x, value.detach()).to(wide_dtype(x.dtype))


def checked_operands(
    x: Tensor, weight: Tensor, bias: Tensor | None, side: str = ""
) -> arguments.LinearOperands:
    """The head's operands for `x` of (sequences, tokens, hidden). `side` prefixes their names in errors."""
    checks.floating(f"{side}x", x)
    weight, bias = arguments.cast_to(x, weight, bias)
    operands = arguments.linear_operands(x, weight, bias, side)
    if x.dim() != 3:
        raise ValueError(f"{side}x has shape {tuple(x.shape)}, expected (sequences, tokens, hidden)")
    return operands


def checked_token_ids(name: str, ids: Tensor, x: Tensor) -> Tensor:
    """Checks that `ids` has one class index for each token of `x`. Returns them as (sequences, tokens)."""
    return flat_labels(name, ids, "x", x).reshape(x.shape[:-1])


@dataclass(eq=False, repr=False)
class SequenceLoss(Configured):
    """A loss over the log-probabilities of sequences' tokens, fused with the head.

    A subclass must define `ignore_index` and `temperature`, as dataclass fields or as class constants.
    """

    _: KW_ONLY
    logit_scale: float = 1.0
    softcap: float | None = None
    scratch_bytes: int | None = None

    def _token_stats(
        self: Any,
        operands: arguments.LinearOperands,
        target: Tensor,
        entropy: bool = False,
        score_ids: Tensor | None = None,
    ) -> tuple[TokenStats, Tensor]:
        """Each target's log-probability, with the entropy if asked, and those of the classes `score_ids`."""
        x, weight, bias = operands
        return evaluate(
            x, weight, target, ("entropy",) if entropy else (), score_ids=score_ids, bias=bias,
            temperature=self.temperature, logit_scale=self.logit_scale, softcap=self.softcap,
            ignore_index=self.ignore_index, scratch_bytes=self.scratch_bytes,
        )  # fmt: skip

    @torch.no_grad()
    def _reference_logp(
        self, x: Tensor | None, weight: Tensor | None, bias: Tensor | None, target: Tensor, instead: str
    ) -> Tensor:
        """Each token's log-probability under the frozen reference, whose head may be on another device.

        Call this before the policy's `_token_stats`, which may hold `scratch_bytes` of logits until backward.
        `instead` names the arguments that could replace the reference's head, for the error message.
        """
        if x is None or weight is None:
            raise ValueError(f"use_ref_model is True, expected ref_input and ref_weight, or {instead}")
        operands = checked_operands(x, weight, bias, "ref_")
        checks.shape("ref_x", x, (*target.shape, x.shape[-1]), "the leading dimensions of x")
        return to_device_of(target, self._token_stats(operands, target)[0].logp)
