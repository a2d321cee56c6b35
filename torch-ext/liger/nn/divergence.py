"""The divergences on given distributions, as modules."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..ops import checks
from ..ops.cross_entropy_tvd import cross_entropy_tvd
from ..ops.divergence import REDUCTIONS, jsd, kl_div, tvd


class LigerKLDIVLoss(nn.KLDivLoss):
    """`functional.kl_div`. After `eps` come the arguments of `nn.KLDivLoss`, whose default is "mean"."""

    def __init__(self, eps: float = 1e-10, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        checks.one_of("reduction", self.reduction, REDUCTIONS)
        self.eps = eps

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        return kl_div(y_pred, y_true, reduction=self.reduction, log_target=self.log_target, eps=self.eps)


class LigerTVDLoss(nn.Module):
    """`functional.tvd`."""

    def __init__(self, reduction: str = "batchmean", ignore_index: int = -100) -> None:
        super().__init__()
        checks.one_of("reduction", reduction, REDUCTIONS)
        self.reduction = reduction
        self.ignore_index = ignore_index

    def forward(self, p: Tensor, q: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return tvd(p, q, labels=shift_labels, ignore_index=self.ignore_index, reduction=self.reduction)


class LigerJSD(nn.Module):
    """`functional.jsd` of the student's `log_q` and the teacher's `log_p`."""

    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__()
        self.beta = checks.number("beta", beta, 0, 1)
        self.ignore_index = ignore_index

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return jsd(log_q, log_p, labels=shift_labels, ignore_index=self.ignore_index, beta=self.beta)


class LigerFusedCETVDLoss(nn.Module):
    """`functional.cross_entropy_tvd`. It detaches the teacher."""

    def __init__(self, ignore_index: int = -100) -> None:
        super().__init__()
        self.ignore_index = ignore_index

    def forward(
        self, student_logits: Tensor, teacher_logits: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensor]:
        checks.floating("teacher_logits", teacher_logits)
        return cross_entropy_tvd(
            student_logits, teacher_logits.detach(), target, ignore_index=self.ignore_index
        )
