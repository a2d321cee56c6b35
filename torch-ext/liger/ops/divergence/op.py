"""`kl_div`, `tvd` and `jsd`: their checks, and the one op that they share, which `ops/loss.py` drives."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import gradient_like, needs_grad
from ...core.registry import kernel_op
from ...core.tensors import wide_dtype
from ..logits.labels import counted_rows, flat_labels, row_factors
from ..loss import LossPlan, can_differentiate_in_forward, differentiate
from .reference import DivergenceSpec

REDUCTIONS = ("batchmean", "mean", "sum", "none")


@kernel_op("divergence", "divergence")
def _op(
    a: Tensor,
    b: Tensor,
    factors: Tensor,
    upstream: Tensor | None,
    needs: list[bool],
    reduce: bool,
    measure: DivergenceSpec,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    # Only backward passes `upstream`, and it has no use for the loss.
    loss = factors.new_empty(() if reduce else a.shape) if upstream is None else None
    return loss, gradient_like(a, needs[0]), gradient_like(b, needs[1])


def _check(names: tuple[str, str], a: Tensor, b: Tensor, reduction: str) -> torch.dtype:
    """Validates the arguments, and returns the loss's dtype."""
    checks.floating(names[0], a)
    checks.has_features(names[0], a)
    checks.floating(names[1], b, (names[0], a))
    checks.shape(names[1], b, a.shape, f"the shape of {names[0]}")
    checks.one_of("reduction", reduction, REDUCTIONS)
    return wide_dtype(torch.promote_types(a.dtype, b.dtype))


def _evaluate(
    name: str, a: Tensor, b: Tensor, factors: Tensor, measure: DivergenceSpec, reduction: str
) -> Tensor:
    # A's dtype picks the back end.
    reduce, a = reduction != "none", a.double() if b.dtype == torch.float64 else a
    # KL's gradient depends on the target alone. Computing it in backward moves no more bytes than rescaling a
    # stored gradient would.
    cheap_in_backward = measure.kind in ("kl", "log_kl") and not needs_grad(b)
    grads_in_forward = reduce and not cheap_in_backward and can_differentiate_in_forward((a, b))
    plan = LossPlan(name, _op, (reduce, measure), (needs_grad(a), needs_grad(b)), reduce, grads_in_forward)
    return differentiate(plan, None, a, b, factors)[0]


def _over_tokens(
    name: str,
    names: tuple[str, str],
    a: Tensor,
    b: Tensor,
    labels: Tensor | None,
    ignore_index: int,
    measure: DivergenceSpec,
    reduction: str,
) -> Tensor:
    """A divergence in which each row is a token that `labels` may mark as ignored."""
    dtype = _check(names, a, b, reduction)
    labels = None if labels is None else flat_labels("labels", labels, names[0], a)
    counted = counted_rows(labels, checks.integer("ignore_index", ignore_index), a)
    return _evaluate(name, a, b, row_factors(counted, a.shape[-1], reduction, dtype), measure, reduction)


def kl_div(
    input: Tensor,
    target: Tensor,
    *,
    reduction: str = "batchmean",
    log_target: bool = False,
    eps: float = 1e-10,
) -> Tensor:
    """`F.kl_div` in fp32: `target * (log(max(target, eps)) - input)`, where `input` holds logarithms.

    "batchmean" divides the sum by the first dimension, and "mean" by the number of elements.
    """
    dtype = _check(("input", "target"), input, target, reduction)
    measure = DivergenceSpec("log_kl" if log_target else "kl", eps=checks.number("eps", eps, 0))
    divisor = input.shape[0] if reduction == "batchmean" else input.numel() if reduction == "mean" else 1
    factors = input.new_ones(math.prod(input.shape[:-1]), dtype=dtype) / divisor
    return _evaluate("kl_div", input, target, factors, measure, reduction)


def tvd(
    p: Tensor,
    q: Tensor,
    *,
    labels: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "batchmean",
) -> Tensor:
    """The total variation distance `|p - q| / 2` of probabilities, (..., vocabulary), in fp32.

    A token whose label is `ignore_index` has no loss and no gradient. "batchmean" divides the sum
    by the number of the other tokens, and "mean" by the vocabulary as well.
    """
    return _over_tokens("tvd", ("p", "q"), p, q, labels, ignore_index, DivergenceSpec("tvd"), reduction)


def jsd(
    log_student: Tensor,
    log_teacher: Tensor,
    *,
    labels: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.5,
    reduction: str = "batchmean",
) -> Tensor:
    """`β KL(teacher ‖ m) + (1 - β) KL(student ‖ m)` for `m = β teacher + (1 - β) student`, in fp32.

    `beta=0` gives KL(teacher ‖ student), and `beta=1` the reverse. Labels and reductions are as in `tvd`.
    """
    measure, names = DivergenceSpec.jsd(checks.number("beta", beta, 0, 1)), ("log_student", "log_teacher")
    return _over_tokens("jsd", names, log_student, log_teacher, labels, ignore_index, measure, reduction)
