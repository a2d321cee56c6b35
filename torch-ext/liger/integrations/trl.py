"""Puts our head under TRL's trainers, which never call a model's loss function.

They reach the head through two `autograd.Function`s, each by a name in one module. Those names are
the seam: everything around them, the objectives and the metrics too, stays TRL's own.
"""

from __future__ import annotations

import importlib
import inspect
import sys
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..core import activity
from ..ops.head.arguments import cast_to
from ..ops.head.linear_divergence.op import linear_jsd
from ..ops.head.token_stats import support
from ..ops.head.token_stats.op import evaluate, token_stats
from .trl_private import DIVERGENCE, LOG_PROBS, Seam, weighs_tokens_alike

_TESTED = "1.20"
_STATS = {"entropy": "entropy", "log_sum_sq_probs": "lse", "mean_logits": "mean_logit", "is_top1": "is_top1"}


class _NotOurs(Exception):
    """A call that TRL's own head has to serve."""


def _as_hidden(hidden: Tensor, *parameters: Any) -> list[Any]:
    if any(hasattr(p, "ds_id") for p in parameters):
        raise _NotOurs("a head that ZeRO-3 has partitioned")
    return cast_to(hidden, *parameters)


def _log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = tuple(_STATS),
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    for name in outputs:
        if name not in ("log_probs", *_STATS):
            raise _NotOurs(f"the output {name!r}")
    weight, bias = _as_hidden(hidden, weight, bias)
    head = partial(  # TRL has dropped the ignored tokens
        evaluate, hidden, weight, targets,
        bias=bias, logit_scale=logit_scale, softcap=final_logit_softcapping, skip_ignored=False,
    )  # fmt: skip
    wanted = [_STATS[name] for name in outputs if name in _STATS]
    ids = score_ids if support_ids is None else support.ids_to_score(targets, support_ids, score_ids)
    uniform = not torch.compiler.is_compiling() and weighs_tokens_alike(hidden.device)
    stats, scores = head(wanted, differentiable=True, uniform=uniform, score_ids=ids, temperature=temperature)
    logp = stats.logp
    if support_ids is not None and ids is not None:
        logp, scores = support.normalized(scores, ids, support_ids.shape[1])
    squares = None
    if stats.lse is not None:
        with torch.no_grad():  # Σ exp(z)² is Σ exp(z) at half the temperature
            sharper: Any = head(["lse"], temperature=temperature / 2)[0]
            squares = sharper.lse - 2 * stats.lse
    mean = None if stats.mean_logit is None else stats.mean_logit.detach()
    return logp, stats.entropy, squares, mean, stats.is_top1, None if score_ids is None else scores


def _divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float = 1.0,
    student_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_final_logit_softcapping: float | None = None,
) -> tuple[Tensor | None, ...]:
    weight, bias = _as_hidden(student_hidden, student_weight, student_bias)
    frozen: list[Any] = [
        t if t is None else t.detach() for t in _as_hidden(teacher_hidden, teacher_weight, teacher_bias)
    ]
    student: dict[str, Any] = {
        "bias": bias,
        "temperature": temperature,
        "logit_scale": student_logit_scale,
        "softcap": student_final_logit_softcapping,
        "skip_ignored": False,
    }
    with torch.no_grad():
        any_class = student_hidden.new_zeros(student_hidden.shape[:-1], dtype=torch.long)
        entropy = token_stats(student_hidden, weight, any_class, stats="entropy", **student).entropy
    return linear_jsd(
        student_hidden, weight, teacher_hidden.detach(), frozen[0], beta=beta, reduction="none",
        teacher_bias=frozen[1], teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_final_logit_softcapping, fp32_logits=True, **student,
    ), entropy  # fmt: skip


#: The models whose heads TRL has asked for since its last call. The call itself brings only tensors.
awaiting_call: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def record(model: nn.Module, op: str, reason: str | None) -> None:
    """A teacher's head is fetched with gradients enabled, which does not make its pass a training step."""
    with torch.set_grad_enabled(model.training):
        activity.record(model, op, reason)


def _note(reason: str | None) -> None:
    while not torch.compiler.is_compiling() and awaiting_call:
        record(awaiting_call.pop(), "fused_linear_cross_entropy", reason)


class _Served:
    """Whose calls go to our head."""

    everyone = False  # since `apply_to_trl`
    trainers: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()


#: Marks the models of a trainer that `apply` was given.
UNDER_TRAINER = "_liger_under_trainer"


class _StandIn:
    """Takes the place of one of TRL's `Function`s."""

    def __init__(self, ours: Callable[..., Any], stock: Any) -> None:
        self.ours, self.stock = ours, stock

    def apply(self, *args: Any) -> Any:
        if not (_Served.everyone or torch.compiler.is_compiling() or awaiting_call):
            return self.stock.apply(*args)
        try:
            result = self.ours(*args)
        except _NotOurs as reason:
            _note(f"TRL's own head ran, because of {reason}")
            warnings.warn(f"liger leaves this call to TRL's own head, because of {reason}", stacklevel=2)
        else:
            _note(None)
            return result
        return self.stock.apply(*args)


_SEAMS: dict[Seam, Callable[..., Any]] = {LOG_PROBS: _log_probs, DIVERGENCE: _divergence}


def is_ours(seam: Seam, model: nn.Module) -> bool:
    """Whether TRL's call for this model will reach our head."""
    installed = isinstance(getattr(sys.modules.get(seam.module), seam.name, None), _StandIn)
    return installed and (_Served.everyone or UNDER_TRAINER in vars(model))


def _stock(seam: Seam) -> Any:
    """TRL's `Function`, if it takes the arguments that ours does."""
    import trl

    module, name = seam.module, seam.name
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        found = None
    found = getattr(found, "stock", found)
    expected = ["ctx", *inspect.signature(_SEAMS[seam]).parameters]
    if found is None or list(inspect.signature(found.forward).parameters) != expected:
        raise RuntimeError(
            f"TRL {trl.__version__} has no {module}.{name} with the arguments that liger serves; "
            f"install TRL {_TESTED}, or leave out apply_to_trl() to train on TRL's own head"
        )
    return found


def _install() -> None:
    stand_ins = {seam: _StandIn(ours, _stock(seam)) for seam, ours in _SEAMS.items()}
    for seam, stand_in in stand_ins.items():
        setattr(importlib.import_module(seam.module), seam.name, stand_in)


def _remove_if_unused() -> None:
    for seam in () if _Served.everyone or _Served.trainers else _SEAMS:
        setattr(importlib.import_module(seam.module), seam.name, _stock(seam))


def serve(trainer: Any) -> None:
    """As `apply_to_trl`, for the models that are marked `UNDER_TRAINER` alone."""
    _install()
    _Served.trainers.add(trainer)


def release(trainer: Any) -> None:
    if trainer in _Served.trainers:
        _Served.trainers.remove(trainer)
        _remove_if_unused()


def apply_to_trl() -> None:
    """Make the trainers on TRL's fused head use ours, in this process, whether they exist yet or not.

    The rest of a model is reached by `apply`. A call that our head does not serve goes to TRL's, with
    a warning. A TRL without these seams raises a `RuntimeError`, and is left unchanged.
    """
    _install()
    _Served.everyone = True


def revert_trl() -> None:
    """Undo `apply_to_trl`. A trainer that `apply` was given keeps our head."""
    _Served.everyone = False
    _remove_if_unused()
