"""`Trainer`'s label smoothing as one cross entropy: three GEMMs, where its own spelling takes four."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.modules import is_defined_in
from .tensor_logits import TensorLogits


@functools.cache
def _classes() -> tuple[Any, Any]:
    from transformers.trainer_pt_utils import LabelSmoother

    class FusedLabelSmoother(LabelSmoother):
        def __call__(
            self, model_output: Any, labels: Tensor, shift_labels: bool = False, **count: Any
        ) -> Any:
            logits = model_output["logits"] if isinstance(model_output, dict) else model_output[0]
            if not (
                isinstance(logits, TensorLogits)
                and logits.is_unread()
                and logits.shape[:-1] == labels.shape
                and count.keys() <= {"num_items_in_batch"}
                and is_defined_in(LabelSmoother.__call__, LabelSmoother.__module__, "__call__")
            ):
                return super().__call__(model_output, labels, shift_labels, **count)
            ignored = self.ignore_index
            targets = F.pad(labels[..., 1:], (0, 1), value=ignored) if shift_labels else labels
            counted = targets != ignored
            targets = torch.where(counted, targets.clamp(min=0), ignored).long()
            total = F.cross_entropy(
                logits.float().flatten(0, -2), targets.flatten(),
                ignore_index=ignored, reduction="sum", label_smoothing=self.epsilon,
            )  # fmt: skip
            items = count.get("num_items_in_batch")
            if items is None:
                return total / counted.sum()
            return total / (items.to(total.device) if isinstance(items, Tensor) else items)

    return LabelSmoother, FusedLabelSmoother


def fuse_smoothing(trainer: Any, on: bool) -> None:
    """A smoother of the user's own class stays as it is."""
    stock, ours = _classes()
    smoother = getattr(trainer, "label_smoother", None)
    if type(smoother) in (stock, ours):
        trainer.label_smoother = (ours if on else stock)(**vars(smoother))
