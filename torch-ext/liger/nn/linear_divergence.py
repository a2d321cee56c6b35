"""Distillation losses fused with the LM head, as modules.

Those with liger-kernel's names detach the teacher. They also keep a 16-bit head's logits in fp32, as
liger-kernel's `LigerFusedLinearJSD` does. `fp32_logits=False` rounds the logits to the head's dtype, which is
faster and takes less memory for each token.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..ops.divergence.op import REDUCTIONS
from ..ops.divergence.reference import DivergenceSpec
from ..ops.head.arguments import MemorySettings
from ..ops.head.linear_divergence.op import (
    DistillationHead,
    DistillationSettings,
    evaluate,
    fused_kl_div_loss,
    linear_jsd,
)
from .options import Configured


def _detached(value: Any) -> Any:
    """Anything but a tensor passes through: None for a bias, or a bad argument that the op will refuse."""
    return value.detach() if isinstance(value, Tensor) else value


@dataclass(eq=False, repr=False)
class FusedKLDivLoss(Configured):
    """`functional.fused_kl_div_loss`, under flash-linear-attention's name."""

    reduction: str = "batchmean"
    accumulate_grad_in_fp32: bool = True

    def _check(self) -> None:
        checks.one_of("reduction", self.reduction, REDUCTIONS)

    def forward(self, x: Tensor, target_x: Tensor, weight: Tensor, target_weight: Tensor) -> Tensor:
        return fused_kl_div_loss(
            x, target_x, weight, target_weight, self.reduction, self.accumulate_grad_in_fp32
        )


@dataclass(eq=False, repr=False)
class LigerFusedLinearJSD(Configured):
    """`functional.linear_jsd`."""

    jsd_beta: float = 0.5
    ignore_index: int = -100
    temperature: float = 1.0
    accum_dtype: torch.dtype | None = None
    _: KW_ONLY
    scratch_bytes: int | None = None
    fp32_logits: bool = True

    def _check(self) -> None:
        checks.positive("temperature", self.temperature)
        checks.number("jsd_beta", self.jsd_beta, 0, 1)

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
            fp32_logits=self.fp32_logits,
        )  # fmt: skip


@dataclass(eq=False, repr=False)
class LigerFusedLinearKLDivLoss(Configured):
    """KL(target ‖ student), where `target` holds probabilities, (..., vocabulary).

    The temperature applies to the student alone.
    """

    reduction: str = "batchmean"
    ignore_index: int = -100
    temperature: float = 1.0
    eps: float = 1e-10
    accum_dtype: torch.dtype | None = None
    _: KW_ONLY
    scratch_bytes: int | None = None
    fp32_logits: bool = True

    def _check(self) -> None:
        checks.positive("temperature", self.temperature)
        checks.number("eps", self.eps, 0)

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        target: Tensor,
        shift_labels: Tensor | None = None,
    ) -> Tensor:
        sides = DistillationHead(student_input, student_weight), DistillationHead(_detached(target), None)
        settings = DistillationSettings(
            self.ignore_index, self.reduction, self.temperature, fp32_logits=bool(self.fp32_logits)
        )
        memory = MemorySettings.of(self.scratch_bytes, self.accum_dtype, 2)
        return evaluate(
            "linear_kl_div", *sides, shift_labels, DivergenceSpec("kl", eps=self.eps), settings, memory
        )[0]


@dataclass(eq=False, repr=False)
class _HardAndSoft(Configured):
    """A weighted sum of a hard loss, cross entropy on the labels, and a soft loss against the teacher."""

    weight_hard_loss: float = 0.5
    weight_soft_loss: float = 0.5
    beta: float = 0.5
    ignore_index: int = -100
    temperature: float = 1.0
    compiled: bool = True
    chunk_size: int = 1024
    return_soft_hard_loss: bool = False
    _: KW_ONLY
    scratch_bytes: int | None = None
    fp32_logits: bool = True

    def _check(self) -> None:
        checks.positive("temperature", self.temperature)
        checks.number("weight_hard_loss", self.weight_hard_loss)
        checks.number("weight_soft_loss", self.weight_soft_loss)
        self._soft_loss()

    def _soft_loss(self) -> tuple[DivergenceSpec, float]:
        """The divergence between the student and the teacher, and a factor that multiplies it."""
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
        student = DistillationHead(student_input, student_weight, student_bias)
        teacher = DistillationHead(
            _detached(teacher_input), _detached(teacher_weight), _detached(teacher_bias)
        )
        weights = self.weight_soft_loss * factor, hard_weight
        settings = DistillationSettings(
            self.ignore_index, "batchmean", self.temperature, *weights, bool(self.fp32_logits)
        )
        memory = MemorySettings.of(self.scratch_bytes, None, 2)
        loss, soft, hard = evaluate(
            type(self).__name__,
            student,
            teacher,
            true_labels,
            measure,
            settings,
            memory,
            teacher_may_be_wider=True,
        )
        return (loss, factor * soft.sum(), hard.sum()) if self.return_soft_hard_loss else loss


class LigerFusedLinearJSDLoss(_HardAndSoft):
    """A weighted sum of cross entropy on `true_labels` and `linear_jsd`, in one pass.

    The temperature applies to the soft part alone. If the teacher's vocabulary is the larger, the
    student's missing logits count as 0 there. `return_soft_hard_loss` also returns the two parts,
    detached. `compiled` and `chunk_size` have no effect.
    """

    def _soft_loss(self) -> tuple[DivergenceSpec, float]:
        return DivergenceSpec.jsd(checks.number("beta", self.beta, 0, 1)), 1.0


class LigerFusedLinearCosineSimilarityLoss(_HardAndSoft):
    """As `LigerFusedLinearJSDLoss`, with `beta * (1 - the cosine between the logits)` as the soft part."""

    def _soft_loss(self) -> tuple[DivergenceSpec, float]:
        return DivergenceSpec("cosine"), checks.number("beta", self.beta)
