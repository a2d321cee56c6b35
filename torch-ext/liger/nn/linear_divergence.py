"""Distillation through the head, as modules. Those with Liger's names detach the teacher."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..ops import checks
from ..ops.divergence import REDUCTIONS
from ..ops.linear_divergence import Head, Settings, evaluate, fused_kl_div_loss, linear_jsd
from ..reference.divergence import Measure


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


class FusedKLDivLoss(nn.Module):
    """`functional.fused_kl_div_loss`, under flash-linear-attention's name."""

    def __init__(self, reduction: str = "batchmean", accumulate_grad_in_fp32: bool = True) -> None:
        super().__init__()
        checks.one_of("reduction", reduction, REDUCTIONS)
        self.reduction = reduction
        self.accumulate_grad_in_fp32 = accumulate_grad_in_fp32

    def forward(self, x: Tensor, target_x: Tensor, weight: Tensor, target_weight: Tensor) -> Tensor:
        return fused_kl_div_loss(
            x, target_x, weight, target_weight, self.reduction, self.accumulate_grad_in_fp32
        )


class _Distillation(nn.Module):
    def __init__(
        self,
        ignore_index: int,
        temperature: float,
        accum_dtype: torch.dtype | None,
        scratch_bytes: int | None,
    ) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.temperature = checks.positive("temperature", temperature)
        self.accum_dtype = accum_dtype
        self.scratch_bytes = scratch_bytes


class LigerFusedLinearJSD(_Distillation):
    """`functional.linear_jsd`."""

    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
        *,
        scratch_bytes: int | None = None,
    ) -> None:
        super().__init__(ignore_index, temperature, accum_dtype, scratch_bytes)
        self.jsd_beta = checks.number("jsd_beta", jsd_beta, 0, 1)

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Tensor:
        return linear_jsd(
            student_input, student_weight, _detached(teacher_input), _detached(teacher_weight),
            labels=shift_labels, temperature=self.temperature, beta=self.jsd_beta,
            ignore_index=self.ignore_index, scratch_bytes=self.scratch_bytes, accum_dtype=self.accum_dtype,
        )  # fmt: skip


class LigerFusedLinearKLDivLoss(_Distillation):
    """KL(target ‖ student), where `target` holds probabilities, (..., vocabulary).

    The temperature applies to the student alone.
    """

    def __init__(
        self,
        reduction: str = "batchmean",
        ignore_index: int = -100,
        temperature: float = 1.0,
        eps: float = 1e-10,
        accum_dtype: torch.dtype | None = None,
        *,
        scratch_bytes: int | None = None,
    ) -> None:
        super().__init__(ignore_index, temperature, accum_dtype, scratch_bytes)
        self.reduction = reduction
        self.eps = checks.number("eps", eps, 0)

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        target: Tensor,
        shift_labels: Tensor | None = None,
    ) -> Tensor:
        sides = Head(student_input, student_weight), Head(_detached(target), None)
        measure, s = (
            Measure("kl", eps=self.eps),
            Settings(self.ignore_index, self.reduction, self.temperature),
        )
        return evaluate(
            "linear_kl_div", *sides, shift_labels, measure, s, self.scratch_bytes, self.accum_dtype
        )[0]


class _HardAndSoft(_Distillation):
    def __init__(
        self,
        weight_hard_loss: float = 0.5,
        weight_soft_loss: float = 0.5,
        beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        compiled: bool = True,
        chunk_size: int = 1024,
        return_soft_hard_loss: bool = False,
        *,
        scratch_bytes: int | None = None,
    ) -> None:
        super().__init__(ignore_index, temperature, None, scratch_bytes)
        self.weight_hard_loss = checks.number("weight_hard_loss", weight_hard_loss)
        self.weight_soft_loss = checks.number("weight_soft_loss", weight_soft_loss)
        self.beta = beta
        self.return_soft_hard_loss = return_soft_hard_loss
        self._soft_loss()  # a bad beta is refused here

    def _soft_loss(self) -> tuple[Measure, float]:
        """What is measured, and a factor for it."""
        raise NotImplementedError

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        true_labels: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        checks.integral("true_labels", true_labels)
        checks.floating("teacher_weight", teacher_weight)
        measure, factor = self._soft_loss()
        hard_weight = self.weight_hard_loss if self.weight_hard_loss or self.return_soft_hard_loss else None
        loss, soft, hard = evaluate(
            type(self).__name__,
            Head(student_input, student_weight, student_bias),
            Head(_detached(teacher_input), _detached(teacher_weight), _detached(teacher_bias)),
            true_labels,
            measure,
            Settings(
                self.ignore_index, "batchmean", self.temperature, self.weight_soft_loss * factor, hard_weight
            ),
            self.scratch_bytes,
            self.accum_dtype,
            teacher_may_be_wider=True,
        )
        return (loss, factor * soft.sum(), hard.sum()) if self.return_soft_hard_loss else loss


class LigerFusedLinearJSDLoss(_HardAndSoft):
    """A weighted sum of cross entropy on `true_labels` and `linear_jsd`, in one pass.

    The temperature applies to the soft part alone. If the teacher's vocabulary is the larger, the
    student's missing logits count as 0 there. `return_soft_hard_loss` adds the two parts, without
    gradients. `compiled` and `chunk_size` have no effect.
    """

    def _soft_loss(self) -> tuple[Measure, float]:
        return Measure.jsd(checks.number("beta", self.beta, 0, 1)), 1.0


class LigerFusedLinearCosineSimilarityLoss(_HardAndSoft):
    """As `LigerFusedLinearJSDLoss`, with `beta * (1 - the cosine between the logits)` as the soft part."""

    def _soft_loss(self) -> tuple[Measure, float]:
        return Measure("cosine"), checks.number("beta", self.beta)
