"""What `apply` calls to put the head's monkeypatches on a model."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from . import any_loss, causal_pass, detection, loss, model_forward, output_options, trl_reporting
from .lookup import ancestor_paths, output_embeddings, path_of_head
from .state import STATE, ModelState


class WhyLeft(NamedTuple):
    """For each of the two loss switches, why it has no effect on a model; None if it has."""

    fused_head: str | None
    cross_entropy: str | None


def _has_patched_forward(model: nn.Module) -> bool:
    """Whether the class's `forward` was defined outside any class. Such a patch may hide the signature."""
    return not getattr(type(model).forward, "__qualname__", "").endswith(".forward")


def is_candidate(module: nn.Module) -> bool:
    """Whether this is a transformers model with an LM head that does not leave its loss to a child model."""
    if (
        not hasattr(type(module), "loss_function")
        or (model_forward.labels_position(module) is None and not _has_patched_forward(module))
        or output_embeddings(module) is None
    ):
        return False
    return loss.is_called_by(module) or not any(map(is_candidate, module.children()))


def swap(model: nn.Module, fused: bool, cross_entropy: bool, head_options: dict[str, Any]) -> WhyLeft:
    """Patch a candidate's `loss_function`, and with `fused` also its `forward` and its head."""
    state = ModelState(fused, cross_entropy, head_options, ancestor_paths(path_of_head(model)))
    vars(model)[STATE] = state
    trl_reporting.watch(model)
    why_unfused = why_loss_is_left = loss.swap(model, state)
    if fused and why_loss_is_left is None:
        call_type = causal_pass.prepare_head(model)
        why_unfused = call_type if isinstance(call_type, str) else model_forward.swap(model)
        state.fuses_causal_loss = not isinstance(call_type, str)
    if trl_reporting.has_trl_forward(model):
        return WhyLeft(trl_reporting.why_head_is_not_ours(model), trl_reporting.LOSS_NOT_CALLED)
    return WhyLeft(why_unfused, why_loss_is_left)


def enable_any_loss(model: nn.Module, head_options: dict[str, Any]) -> dict[nn.Module, str | None]:
    """Let losses other than the causal one fuse too. Call it after `swap` has run on each candidate.

    This patches the outermost model and each swapped one inside it, if they have heads. Returns, for each of
    those, why none of its heads can be deferred, or None.
    """
    swapped = [module for module in model.modules() if STATE in vars(module)]
    outermost = detection.unwrapped_model(model)
    reasons: dict[nn.Module, str | None] = {}
    for owner in dict.fromkeys(swapped if outermost is None else [outermost, *swapped]):
        paths = tuple(detection.heads_in(owner, path_of_head(owner) if owner in swapped else None))
        if not paths:
            continue
        state = vars(owner).setdefault(STATE, ModelState(True, False, head_options))
        state.head_paths = paths
        heads = any_loss.classify_heads(owner, paths)
        reason = model_forward.swap(owner) or (None if heads.deferrable else heads.why_one_is_left)
        # `swap` has reported on a model under TRL, and on one whose causal loss is fused all the same.
        if not (trl_reporting.has_trl_forward(owner) or (state.fuses_causal_loss and reason)):
            reasons[owner] = reason
    return reasons


def enable_loss_keywords(model: nn.Module) -> None:
    """Let calls of the model carry options for its loss, as in liger-kernel. Call it after `apply`."""
    for module in model.modules():
        state = vars(module).get(STATE)
        if state is not None and state.loss_code_hash is not None:
            state.takes_loss_keywords, state.skips_logits = True, False
            output_options.prepare_output_classes(module)
            model_forward.swap(module)
