"""What the post-training modules share: the head over (sequences, tokens), and the checks beside it."""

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


def given(name: str, value: Any, x: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """Data that takes no gradient, in one of `shapes`, as a loss's dtype and on the device of `x`."""
    checks.real(name, value)
    if not any(value.shape == shape for shape in shapes):
        expected = " or ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"{name} has shape {tuple(value.shape)}, expected {expected}")
    return to_device_of(x, value.detach()).to(wide_dtype(x.dtype))


def head_operands(x: Tensor, weight: Tensor, bias: Tensor | None, side: str = "") -> arguments.Operands:
    checks.floating(f"{side}x", x)
    weight, bias = arguments.cast_to(x, weight, bias)
    operands = arguments.linear_operands(x, weight, bias, side)
    if x.dim() != 3:
        raise ValueError(f"{side}x has shape {tuple(x.shape)}, expected (sequences, tokens, hidden)")
    return operands


def token_ids(name: str, ids: Any, x: Tensor) -> Tensor:
    return flat_labels(name, ids, "x", x).reshape(x.shape[:-1])


@dataclass(eq=False, repr=False)
class SequenceLoss(Configured):
    """A subclass has an `ignore_index` and a `temperature`, as fields or as constants."""

    _: KW_ONLY
    logit_scale: float = 1.0
    softcap: float | None = None
    scratch_bytes: int | None = None

    def _head(
        self: Any,
        operands: arguments.Operands,
        target: Tensor,
        entropy: bool = False,
        score_ids: Tensor | None = None,
    ) -> tuple[TokenStats, Tensor]:
        x, weight, bias = operands
        return evaluate(
            x, weight, target, ("entropy",) if entropy else (), score_ids=score_ids, bias=bias,
            temperature=self.temperature, logit_scale=self.logit_scale, softcap=self.softcap,
            ignore_index=self.ignore_index, scratch_bytes=self.scratch_bytes,
        )  # fmt: skip

    @torch.no_grad()
    def _reference(self, x: Any, weight: Any, bias: Any, target: Tensor, instead: str) -> Tensor:
        """The frozen reference's log-probability of each token. It may be on another device.

        Call it before the policy's head, which may hold a budget's worth of logits until backward.
        """
        if x is None or weight is None:
            raise ValueError(f"use_ref_model is True, expected ref_input and ref_weight, or {instead}")
        operands = head_operands(x, weight, bias, "ref_")
        checks.shape("ref_x", x, (*target.shape, x.shape[-1]), "the leading dimensions of x")
        return to_device_of(target, self._head(operands, target)[0].logp)
