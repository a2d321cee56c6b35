"""The divergences on given distributions, as modules."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..core import checks
from ..ops.cross_entropy_tvd.op import cross_entropy_tvd
from ..ops.divergence.op import REDUCTIONS, jsd, kl_div, tvd
from .options import Configured


class LigerKLDIVLoss(nn.KLDivLoss):
    """`functional.kl_div`. After `eps` come the arguments of `nn.KLDivLoss`, whose default is "mean"."""

    def __init__(self, eps: float = 1e-10, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        checks.one_of("reduction", self.reduction, REDUCTIONS)
        self.eps = eps

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        return kl_div(y_pred, y_true, reduction=self.reduction, log_target=self.log_target, eps=self.eps)


@dataclass(eq=False, repr=False)
class LigerTVDLoss(Configured):
    """`functional.tvd`."""

    reduction: str = "batchmean"
    ignore_index: int = -100

    def _check(self) -> None:
        checks.one_of("reduction", self.reduction, REDUCTIONS)

    def forward(self, p: Tensor, q: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return tvd(p, q, labels=shift_labels, ignore_index=self.ignore_index, reduction=self.reduction)


@dataclass(eq=False, repr=False)
class LigerJSD(Configured):
    """`functional.jsd` of the student's `log_q` and the teacher's `log_p`."""

    beta: float = 0.5
    ignore_index: int = -100

    def _check(self) -> None:
        checks.number("beta", self.beta, 0, 1)

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return jsd(log_q, log_p, labels=shift_labels, ignore_index=self.ignore_index, beta=self.beta)


@dataclass(eq=False, repr=False)
class LigerFusedCETVDLoss(Configured):
    """`functional.cross_entropy_tvd`. It detaches the teacher."""

    ignore_index: int = -100

    def forward(
        self, student_logits: Tensor, teacher_logits: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensor]:
        checks.floating("teacher_logits", teacher_logits)
        return cross_entropy_tvd(
            student_logits, teacher_logits.detach(), target, ignore_index=self.ignore_index
        )
