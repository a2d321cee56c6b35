"""Fused versions of the functions with which PyTorch code spells a cross entropy on `TensorLogits`.

They are `cross_entropy`, and after a deferred log-softmax `nll_loss`, `gather` and `sum`. Each has the
signature of the function that it replaces, and returns None for a call that it cannot fuse. PyTorch's own
function then runs on the materialized logits, or raises its own error.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import torch_private
from ...core.autograd import autocast_dtype
from ...core.modules import is_plain_tensor
from ...ops.head.linear_cross_entropy.op import linear_cross_entropy
from ...ops.head.token_stats.op import TokenStats, token_stats
from .deferred_graph import FusibleForm
from .saved_operands import HeadTensors

#: The `ignore_index` for `gather`, which has no such argument.
_IGNORE_NOTHING = -(2**31)


class _LinkToLogits(torch.autograd.Function):
    """An identity on the loss that makes backward visit the logits' autograd node, with no gradient.

    DDP and FSDP start their backward from hooks on the model's outputs, which a fused loss would bypass.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, None]:
        return upstream, None


def link_to_logits(loss: Tensor, logits: Any) -> Tensor:
    """Return a fused loss on the logits' device, depending on them in the autograd graph."""
    for call in logits.shared.node.calls:
        call.precedes_fused_loss = True
    loss = loss.to(logits.device)
    return _LinkToLogits.apply(loss, logits) if loss.requires_grad else loss


def form_for_loss(logits: Any, dim: int) -> FusibleForm | None:
    """The fusible form of `logits`, if they are `TensorLogits` and a loss may bypass them here."""
    form = logits.fusible_form(dim) if hasattr(type(logits), "fusible_form") else None
    if form is None or form.call.operands.were_frozen_since():
        return None
    # The loss must be under the same checkpoint as the head's call. Another checkpoint would recompute it in
    # backward, and could not fuse it again if someone had read the logits by then.
    return form if form.call.tracker.saving_hooks == torch_private.current_saved_tensors_hooks() else None


def _awaited_form(logits: object, dim: int) -> FusibleForm | None:
    """`form_for_loss`, but only for the logits of an `any_loss` pass that still expects a loss."""
    form = form_for_loss(logits, dim)
    return form if form and form.call.tracker.awaits_loss else None


def _admit(form: FusibleForm, target: Tensor) -> bool:
    """Whether fusing saves memory. This counts the loss, so call it once, after all other checks."""
    call = form.call
    trains = call.requires_grad and torch.is_grad_enabled()
    return not trains or call.tracker.admit_loss(target.numel())


def _run_fused(form: FusibleForm, op: Callable[..., Any], target: Tensor, **options: Any) -> Any:
    """Run `op`, which is `linear_cross_entropy` or `token_stats`, on the operands behind `form`."""
    transform: Any = form.scale_and_softcap()

    def run(whole: HeadTensors) -> Any:
        head = form.operands(whole)
        return op(
            head.hidden, head.weight, target.flatten(), bias=head.bias, low_rank=head.low_rank,
            logit_scale=transform.scale, softcap=transform.softcap,
            **form.call.tracker.loss_options(), **options,
        )  # fmt: skip

    return form.call.loss(run)


def _are_class_indices(target: Tensor, shape: tuple[int, ...], logits: Tensor) -> bool:
    return is_plain_tensor(target) and (target.dtype, target.shape, target.device) == (
        torch.long,
        shape,
        logits.device,
    )


def _class_index_loss(
    logits: Any,
    form: FusibleForm,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: Any,
    reduction: str,
    **options: Any,
) -> Tensor | None:
    """What `cross_entropy` and `nll_loss` share. The classes are along dimension 1."""
    tokens = (*logits.shape[:1], *logits.shape[2:])
    if not _are_class_indices(target, tokens, logits) or reduction not in ("mean", "sum", "none"):
        return None
    if not isinstance(ignore_index, Integral):  # PyTorch also takes a tensor
        return None
    options["ignore_index"] = int(ignore_index)
    dtype = (
        logits.dtype if autocast_dtype(logits) is None else torch.promote_types(logits.dtype, torch.float32)
    )
    if weight is not None:
        if not is_plain_tensor(weight) or weight.requires_grad or weight.shape != (len(form.classes),):
            return None
        weight = weight.to(form.call.device)
    if not _admit(form, target):
        return None
    loss = _run_fused(form, linear_cross_entropy, target, class_weight=weight, reduction=reduction, **options)
    return link_to_logits(loss.reshape(tokens if reduction == "none" else ()).to(dtype), logits)


def _cross_entropy(
    input: Any, target: Tensor, weight: Tensor | None = None, size_average: bool | None = None,
    ignore_index: int = -100, reduce: bool | None = None, reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:  # fmt: skip
    if size_average is not None or reduce is not None or input.dim() < 2:
        return None
    if not isinstance(label_smoothing, Real) or not 0 <= float(label_smoothing) <= 1:
        return None
    form = _awaited_form(input, 1)
    if form is None or form.log_prob_factor not in (None, 1):
        return None
    return _class_index_loss(
        input, form, target, weight, ignore_index, reduction, label_smoothing=label_smoothing
    )


def _nll_loss(
    input: Any, target: Tensor, weight: Tensor | None = None, size_average: bool | None = None,
    ignore_index: int = -100, reduce: bool | None = None, reduction: str = "mean",
) -> Tensor | None:  # fmt: skip
    if size_average is not None or reduce is not None or input.dim() < 2:
        return None
    form = _awaited_form(input, 1)
    if form is None or form.log_prob_factor != 1:
        return None
    return _class_index_loss(input, form, target, weight, ignore_index, reduction)


def _gather(input: Any, dim: Any, index: Any) -> Tensor | None:
    """`log_probs.gather(-1, index)`, with one index for each token."""
    form = _awaited_form(input, -1) if dim in (-1, input.dim() - 1) else None
    if (
        form is None
        or form.log_prob_factor is None
        or not _are_class_indices(index, (*input.shape[:-1], 1), input)
        or not _admit(form, index)
    ):
        return None
    stats = _run_fused(form, token_stats, index, stats=("lse", "mean_logit"), ignore_index=_IGNORE_NOTHING)
    if torch.is_grad_enabled() == form.call.grad_enabled:
        vars(input)[_STATS] = stats
    return link_to_logits((form.log_prob_factor * stats.logp).view(index.shape).to(input.dtype), input)


#: The attribute in which lazy log-probabilities keep the `TokenStats` of their `gather`, for `_sum`.
_STATS = "_liger_stats"


def _sum(input: Any, dim: Any, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor | None:
    """`log_probs.sum(-1)`, as label smoothing takes it after a `gather`, whose statistics it reuses."""
    stats: TokenStats | None = vars(input).get(_STATS)
    form: Any = _awaited_form(input, -1) if dim in (-1, input.dim() - 1) else None
    if form is None or stats is None:
        return None
    total = form.log_prob_factor * input.shape[-1] * (stats.mean_logit - stats.lse)  # type: ignore[operator]
    return link_to_logits(total.view(*input.shape[:-1], *[1] * keepdim).to(dtype or input.dtype), input)


_FUSED_VERSIONS: dict[object, Callable[..., Tensor | None]] = {
    F.cross_entropy: _cross_entropy,
    F.nll_loss: _nll_loss,
    torch.gather: _gather,
    Tensor.gather: _gather,
    torch.sum: _sum,
    Tensor.sum: _sum,
}
_SIGNATURES = {fused_version: inspect.signature(fused_version) for fused_version in _FUSED_VERSIONS.values()}


def try_fused(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Compute `function(*args, **kwargs)` without the logits, or return None if it needs them."""
    fused_version = _FUSED_VERSIONS.get(function)
    if fused_version is None:
        return None
    try:
        _SIGNATURES[fused_version].bind(*args, **kwargs)
    except TypeError:  # another overload
        return None
    return fused_version(*args, **kwargs)
