"""Fuses a transformers model's head with its loss, without rewriting the model's `forward`.

Three swaps work together. The model's `forward` arms the head for a call with labels (`model.py`).
The armed head returns lazy logits (`armed.py`). The model's `loss_function` turns those into the
fused loss (`loss.py`). Each swap runs the model's own code once its state is gone.

With `any_loss` every head (`finding.py`) returns a lazy tensor (`any_loss.py`, `tensor_logits.py`). That
remembers the views and casts that follow (`operations.py`, `deferred.py`), until a cross entropy takes it
(`idioms.py`) or anything else reads it.
"""

from typing import Any

from . import compiled_loss, smoothing
from .any_loss import compute_kept_logits
from .model import is_candidate, serve_any_loss, serve_loss_keywords, swap

__all__ = [
    "compute_kept_logits",
    "is_candidate",
    "serve_any_loss",
    "serve_loss_keywords",
    "serve_trainers_loss",
    "swap",
]


def serve_trainers_loss(trainer: Any, on: bool) -> None:
    """Prepare a trainer's own loss for lazy logits, or undo that."""
    compiled_loss.watch(trainer, on)
    smoothing.fuse_smoothing(trainer, on)
