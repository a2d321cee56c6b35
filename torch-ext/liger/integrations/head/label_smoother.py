"""Replaces `Trainer`'s `LabelSmoother` with one that calls `F.cross_entropy` on lazy logits.

The stock one uses `log_softmax`, `gather` and `sum`. That fuses too, but takes four GEMMs instead of three.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.modules import is_defined_in
from .tensor_logits import TensorLogits


@functools.cache
def _fused_smoother_class() -> type:
    """The class is defined on demand, so that importing liger does not import transformers."""
    from transformers.trainer_pt_utils import LabelSmoother

    class FusedLabelSmoother(LabelSmoother):
        def __call__(
            self, model_output: Any, labels: Tensor, shift_labels: bool = False, **kwargs: Any
        ) -> Tensor:
            logits = model_output["logits"] if isinstance(model_output, dict) else model_output[0]
            if not (
                isinstance(logits, TensorLogits)
                and logits.is_unread()
                and logits.shape[:-1] == labels.shape
                and kwargs.keys() <= {"num_items_in_batch"}
                and is_defined_in(LabelSmoother.__call__, LabelSmoother.__module__, "__call__")
            ):
                return super().__call__(model_output, labels, shift_labels, **kwargs)
            ignored = self.ignore_index
            targets = F.pad(labels[..., 1:], (0, 1), value=ignored) if shift_labels else labels
            counted = targets != ignored
            targets = torch.where(counted, targets.clamp(min=0), ignored).long()
            total = F.cross_entropy(
                logits.float().flatten(0, -2), targets.flatten(),
                ignore_index=ignored, reduction="sum", label_smoothing=self.epsilon,
            )  # fmt: skip
            items = kwargs.get("num_items_in_batch")
            if items is None:
                return total / counted.sum()
            return total / (items.to(total.device) if isinstance(items, Tensor) else items)

        def __reduce__(self) -> tuple[object, ...]:
            """pickle cannot find a local class by its name."""
            return _new_fused_smoother, (), vars(self)

    return FusedLabelSmoother


def _new_fused_smoother() -> object:
    return _fused_smoother_class()()


def set_fused(trainer: Any, on: bool) -> None:
    """Give the trainer our smoother, or the stock one back. A smoother of the user's own class stays."""
    from transformers.trainer_pt_utils import LabelSmoother

    stock, ours = LabelSmoother, _fused_smoother_class()
    smoother = getattr(trainer, "label_smoother", None)
    if type(smoother) in (stock, ours):
        trainer.label_smoother = (ours if on else stock)(**vars(smoother))
