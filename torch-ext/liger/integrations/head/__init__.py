"""Fuses a model's LM head with its loss, without rewriting the model's `forward`.

The head's call is *deferred*: it returns lazy logits, which only remember the head's operands. A cross
entropy that receives them runs `linear_cross_entropy` on those operands, so the logits never exist. Anything
else that reads them *materializes* them, and gets what the stock model would have given.

For transformers' causal loss, three instance-level monkeypatches work together. Each falls back to the
model's own code once `revert` has removed its state.

    install.py          puts the patches on a model, with the state of state.py
    model_forward.py    the model's `forward`: decides in each call whether the head is deferred
    causal_pass.py      a call with labels, which defers the first call of the head
    interception.py     the head's `forward`: returns `LazyLogits` (lazy_logits.py) during such a call
    loss.py             the model's `loss_function`: turns lazy logits into the fused loss

With `any_loss`, every head returns a lazy tensor, which any of PyTorch's cross entropies can fuse.

    detection.py        finds the heads
    any_loss.py         a forward pass that defers every call of every head
    tensor_logits.py    the tensor subclass: decides for each function whether to defer, fuse or materialize
    deferred_ops.py     the views, casts and scales that can be deferred, as nodes of deferred_graph.py
    fused_losses.py     `cross_entropy`, `nll_loss` and `gather`, on the head's operands

Both paths record a deferred call as a `HeadCall` (call.py, saved_operands.py). call_types.py picks a subclass
for a head with hooks (hooked_calls.py), or with an adapter or a 4-bit weight (adapted_call.py).
"""

from typing import Any

from . import compiled_loss, label_smoother
from .any_loss import materialize_kept_logits
from .install import enable_any_loss, enable_loss_keywords, is_candidate, swap

__all__ = [
    "enable_any_loss",
    "enable_loss_keywords",
    "is_candidate",
    "materialize_kept_logits",
    "prepare_trainer_loss",
    "swap",
]


def prepare_trainer_loss(trainer: Any, on: bool) -> None:
    """Prepare the loss that a trainer computes outside the model for lazy logits, or undo that."""
    compiled_loss.register(trainer, on)
    label_smoother.set_fused(trainer, on)
