"""Fuses a transformers model's head with its loss, without rewriting the model's `forward`.

Three swaps work together. The model's `forward` arms the head for a call with labels (`model.py`).
The armed head returns lazy logits (`armed.py`). The model's `loss_function` turns those into the
fused loss (`loss.py`). Each swap runs the model's own code once its state is gone.
"""

from .model import is_candidate, serve_loss_keywords, swap

__all__ = ["is_candidate", "serve_loss_keywords", "swap"]
