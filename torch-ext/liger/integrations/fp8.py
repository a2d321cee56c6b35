"""The `fp8` switch: decides in each call which of a layer's projections run in FP8, and on which copies."""

from __future__ import annotations

import functools
import math
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..blocks.fp8 import choice, copies
from ..blocks.fp8.plan import Site, sites_of, with_fp8
from ..blocks.plan import Plan
from ..core import activity
from ..core.autograd import needs_grad
from ..core.torch_private import has_no_values, is_under_fsdp
from ..recognition.layer import Planned, is_projection
from . import planning
from .checkpointing import Work
from .report import DECIDED

FP8, COPIES = "fp8", "fp8_copies"
_STATE = "_liger_fp8"
_NONE_IN_FP8 = "all its projections stay as they are"
_MADE_AGAIN = "they were made again, because its weights were written or their address was taken"

#: For each site, why it stays as it is, or None.
Reasons = tuple["str | None", ...]


class _State:
    """A layer's switches and copies."""

    def __init__(self, forced: bool, keeps_copies: bool) -> None:
        self.forced, self.keeps_copies = forced, keeps_copies
        self.store = copies.Store()

    def __deepcopy__(self, memo: dict[int, Any]) -> _State:
        return _State(self.forced, self.keeps_copies)


def _check_device(device: torch.device, forced: bool) -> None:
    if device.type != "meta" and not (forced and device.type == "cpu") and (why := choice.why_no_fp8(device)):
        hint = '; on a CPU, fp8="force" emulates them' if device.type == "cpu" else ""
        raise RuntimeError(f"fp8 needs an NVIDIA GPU of sm89 or later, but {why}{hint}")


def check_devices(model: nn.Module, forced: bool) -> None:
    """A model on the CPU may yet move to a GPU, if there is one. Each call checks again."""
    for device in {parameter.device for parameter in model.parameters()}:
        if device.type != "cpu" or not torch.cuda.is_available():
            _check_device(device, forced)


def _why_at_any_length(site: Site, autocast: torch.dtype | None, forced: bool) -> str | None:
    reason = choice.why_unfit(site.stage.projections, autocast)
    if reason is None and not forced and choice.fewest_tokens(site.stage.projections) == math.inf:
        return "it is too narrow for FP8 to be faster"
    return reason


def _reasons_at_any_length(plan: Plan, autocast: torch.dtype | None, forced: bool) -> Reasons:
    if (key := (FP8, autocast, forced)) not in plan.variants:
        plan.variants[key] = tuple(_why_at_any_length(site, autocast, forced) for site in sites_of(plan))
    return plan.variants[key]


def _parts(plan: Plan, reasons: Reasons) -> tuple[activity.Part, ...]:
    if (FP8, reasons) not in plan.variants:
        plan.variants[FP8, reasons] = tuple(
            activity.Part(".".join(path), FP8, reason)
            for site, reason in zip(sites_of(plan), reasons)
            for path in site.paths
        )
    return plan.variants[FP8, reasons]


def _record(layer: nn.Module, plan: Plan, reasons: Reasons) -> None:
    activity.record(layer, FP8, None if None in reasons else _NONE_IN_FP8, _parts(plan, reasons))


def _projections_in(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield from (
            [(path + name, child)] if is_projection(child) else _projections_in(child, f"{path}{name}.")
        )


def switch_on(layer: nn.Module, foreseen: Planned | str, forced: bool, keeps_copies: bool) -> None:
    """Call once the layer's `fusions` are decided. What only a call can tell is left to `report`."""
    vars(layer)[_STATE], decided = _State(forced, keeps_copies), vars(layer)[DECIDED]
    if isinstance(foreseen, str) or decided["fusions"] is not None:
        decided[FP8] = "it does not run by a plan"
        return
    # Without knowing of autocast, give the weights' dtype the benefit of the doubt.
    reasons = _reasons_at_any_length(foreseen.plan, torch.bfloat16, forced)
    decided[FP8] = None if None in reasons else _NONE_IN_FP8
    planned = {part.path: part.reason for part in _parts(foreseen.plan, reasons)}
    for path, module in _projections_in(layer):
        if reason := planned.get(path, "its layer's plan calls it, or a module around it, as it is"):
            vars(module).setdefault(DECIDED, {})[FP8] = reason


def note_no_plan(layer: nn.Module) -> None:
    if _STATE in vars(layer):
        activity.note(layer, FP8, "it does not run by a plan")


def decide_for_compiler(layer: nn.Module, signature: tuple[Any, ...], compiling: bool) -> Planned | str:
    """`planning.decide`. Compiled code may serve any number of tokens, and casts the weights in each call."""
    found, state = planning.decide(layer, signature, compiling), vars(layer).get(_STATE)
    if state is None or isinstance(found, str):
        return found
    _check_device(next(layer.parameters()).device, state.forced)
    reasons = _reasons_at_any_length(found.plan, signature[4], state.forced)
    _record(layer, found.plan, reasons)
    return found._replace(plan=with_fp8(found.plan, tuple(None if reason else False for reason in reasons)))


def _why_no_copies(layer: nn.Module, site: Site, weights: Sequence[Tensor]) -> str | None:
    if any(member.quantization is not None for member in site.stage.projections):
        return "they would take four times the memory of its 4-bit weights"
    if is_under_fsdp(layer):
        return "they would undo the sharding of its weights"
    if has_no_values(weights[0]):
        return "its weights have no values"
    if not all(map(copies.can_be_copied, weights)):
        return "its weights share their memory, or are not in PyTorch's"
    return None


def _fewest_tokens(plan: Plan) -> list[float]:
    if (key := (FP8, "tokens")) not in plan.variants:
        for_cpu, groups = choice.fewest_tokens_for_cpu(plan), [s.stage.projections for s in sites_of(plan)]
        plan.variants[key] = [max(for_cpu, choice.fewest_tokens(group)) for group in groups]
    return plan.variants[key]


def _reasons(work: Work, forced: bool) -> Reasons:
    reasons = _reasons_at_any_length(work.plan, work.autocast, forced)
    if forced or None not in reasons:
        return reasons
    tokens = work.values[0].shape[:-1].numel()
    return tuple(
        reason or (None if tokens >= fewest else f"FP8 would not be faster with fewer than {fewest} tokens")
        for reason, fewest in zip(reasons, _fewest_tokens(work.plan))
    )


def _copies_of(
    work: Work, state: _State, site: Site, weights: Sequence[Tensor]
) -> tuple[copies.Copies | None, str | None]:
    """The copies that this call reads, and what the report should say against them.

    Only a pass that has a backward makes any. A model that never has one may be a moving average, and on
    CUDA `torch._foreach_lerp_` leaves no trace on the `data` that it writes.
    """
    store, key = state.store, site.paths
    if weights[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return None, "a captured graph could not notice a change of its weights"
    existed, found = key in store, store.find(key, weights)
    if found is not None:
        return found, None
    if obstacle := _why_no_copies(work.layer, site, weights):
        return None, obstacle
    if not any(isinstance(value, Tensor) and needs_grad(value) for value in work.values.values()):
        return None, "only a pass with gradients makes them"
    return store.make(key, weights), _MADE_AGAIN if existed else None


def applied(work: Work) -> Work:
    """The same work in FP8, wherever that is switched on and serves."""
    layer, plan, state = work.layer, work.plan, vars(work.layer).get(_STATE)
    if state is None:
        return work
    _check_device(work.values[0].device, state.forced)
    _record(layer, plan, reasons := _reasons(work, state.forced))
    if None not in reasons:
        return work

    values, remarks = dict(work.values), []
    copied: list[bool | None] = []
    replaced: list[int] = []
    for site, reason in zip(sites_of(plan), reasons):
        weights, found = [values[slot] for slot in site.weights], None
        if any(weight.requires_grad for weight in weights) and state not in _accumulating:
            state.store.drop(site.paths)  # from when they were frozen
        elif reason is None and state.keeps_copies:
            found, remark = _copies_of(work, state, site, weights)
            remarks.append(remark)
        if found is not None:
            values.update(zip(site.copies, (*found.stacked, *found.transposed)))
            replaced += site.weights
        copied.append(None if reason else found is not None)
    values.update(zip(replaced, copies.stand_ins([values[slot] for slot in replaced])))
    if remarks:
        activity.record(layer, COPIES, next(filter(None, remarks), None))
    return work._replace(plan=with_fp8(plan, tuple(copied)), values=values)


def _states_of(model: nn.Module) -> list[_State]:
    return [vars(module)[_STATE] for module in model.modules() if _STATE in vars(module)]


def warn_of_precomputed_reference(trainer: Any) -> None:
    """Call before the models are applied to. TRL computes those numbers in the trainer's constructor."""
    reference = getattr(trainer, "ref_model", None) or trainer.model
    if getattr(trainer.args, "precompute_ref_log_probs", False) and not _states_of(reference):
        warnings.warn(
            "liger: the reference's log-probabilities were precomputed in 16 bits, so FP8's error in the "
            "policy's will count as a reward. Turn precompute_ref_log_probs off.",
            stacklevel=3,
        )


_accumulating: weakref.WeakSet[_State] = weakref.WeakSet()


def begin_accumulation(model: nn.Module) -> None:
    """A trainer will run several batches on the same weights, so the trained ones get copies too."""
    if states := _states_of(model):
        _end_at_any_optimizers_step()
        end_accumulation()
        _accumulating.update(states)


def end_accumulation(*_: Any) -> None:
    for state in _accumulating:
        state.store.drop_trained()
    _accumulating.clear()


@functools.cache
def _end_at_any_optimizers_step() -> None:
    """An exception can leave a trainer's step unfinished, and a fused optimizer's writes leave no trace."""
    register_optimizer_step_pre_hook(end_accumulation)
