"""The `fp8` switch: decides in each call which of a planned layer's projections run in FP8.

The unit is a *site*: a group of projections that share an input. A site's weights are cast in each call, or
read from cached FP8 *copies* if they do not change. `blocks/fp8/` rewrites the plan accordingly.
"""

from __future__ import annotations

import functools
import math
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..blocks.fp8 import choice, copies
from ..blocks.fp8.plan import ProjectionSite, sites_of, with_fp8
from ..blocks.plan import Plan
from ..core import activity
from ..core.autograd import needs_grad
from ..core.torch_private import is_meta_or_fake, is_under_fsdp
from ..recognition.layer_plans import LayerPlan, is_projection
from ..recognition.signature import AUTOCAST_FIELD, SignatureKey
from .plan_run import PlanRun
from .plan_selection import select_plan
from .report import decisions_of

FP8, COPIES = "fp8", "fp8_copies"
_STATE = "_liger_fp8"
_NONE_IN_FP8 = "all its projections stay as they are"
_MADE_AGAIN = "they were made again, because its weights were written or their address was taken"

#: For each site of a plan, that is each group of projections with one input: why it is not in FP8, or None.
Reasons = tuple["str | None", ...]


class _FP8State:
    """A layer's FP8 switches, and its cached copies. A deep copy of the layer starts without copies."""

    def __init__(self, forced: bool, keeps_copies: bool) -> None:
        self.forced, self.keeps_copies = forced, keeps_copies
        self.store = copies.CopyCache()

    def __deepcopy__(self, memo: dict[int, Any]) -> _FP8State:
        return _FP8State(self.forced, self.keeps_copies)


def _check_device(device: torch.device, forced: bool) -> None:
    if device.type != "meta" and not (forced and device.type == "cpu") and (why := choice.why_no_fp8(device)):
        hint = '; on a CPU, fp8="force" emulates them' if device.type == "cpu" else ""
        raise RuntimeError(f"fp8 needs an NVIDIA GPU of sm89 or later, but {why}{hint}")


def check_devices(model: nn.Module, forced: bool) -> None:
    """Raise if the model is on a device without FP8.

    A model on the CPU passes if there is a GPU that it may yet move to. Each call checks again.
    """
    for device in {parameter.device for parameter in model.parameters()}:
        if device.type != "cpu" or not torch.cuda.is_available():
            _check_device(device, forced)


def _why_at_any_length(site: ProjectionSite, autocast: torch.dtype | None, forced: bool) -> str | None:
    reason = choice.why_unsupported(site.stage.projections, autocast)
    if reason is None and not forced and choice.min_tokens_for_gpu_gain(site.stage.projections) == math.inf:
        return "it is too narrow for FP8 to be faster"
    return reason


def _reasons_at_any_length(plan: Plan, autocast: torch.dtype | None, forced: bool) -> Reasons:
    """The reasons that do not depend on the number of tokens, cached on the plan."""
    if (key := (FP8, autocast, forced)) not in plan.variants:
        plan.variants[key] = tuple(_why_at_any_length(site, autocast, forced) for site in sites_of(plan))
    return plan.variants[key]


def _report_parts(plan: Plan, reasons: Reasons) -> tuple[activity.ChildOutcome, ...]:
    """The report's entry for each projection, cached on the plan."""
    if (FP8, reasons) not in plan.variants:
        plan.variants[FP8, reasons] = tuple(
            activity.ChildOutcome(".".join(path), FP8, reason)
            for site, reason in zip(sites_of(plan), reasons)
            for path in site.paths
        )
    return plan.variants[FP8, reasons]


def _record(layer: nn.Module, plan: Plan, reasons: Reasons) -> None:
    activity.record(layer, FP8, None if None in reasons else _NONE_IN_FP8, _report_parts(plan, reasons))


def _projections_in(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield from (
            [(path + name, child)] if is_projection(child) else _projections_in(child, f"{path}{name}.")
        )


def switch_on(layer: nn.Module, predicted: LayerPlan | str, forced: bool, keeps_copies: bool) -> None:
    """Enable FP8 for a layer whose `fusions` are decided, and predict the outcome for `apply`'s report."""
    vars(layer)[_STATE], decided = _FP8State(forced, keeps_copies), decisions_of(layer)
    if isinstance(predicted, str) or decided["fusions"] is not None:
        decided[FP8] = "it does not run by a plan"
        return
    # Autocast is not known before the first call. Assume bf16, so that fp32 weights are not ruled out.
    reasons = _reasons_at_any_length(predicted.plan, torch.bfloat16, forced)
    decided[FP8] = None if None in reasons else _NONE_IN_FP8
    planned = {part.path: part.reason for part in _report_parts(predicted.plan, reasons)}
    for path, module in _projections_in(layer):
        if reason := planned.get(path, "its layer's plan calls it, or a module around it, as it is"):
            decisions_of(module)[FP8] = reason


def note_no_plan(layer: nn.Module) -> None:
    if _STATE in vars(layer):
        activity.note(layer, FP8, "it does not run by a plan")


def select_compiled_plan(layer: nn.Module, signature: SignatureKey, compiling: bool) -> LayerPlan | str:
    """`select_plan` under `torch.compile`, with the plan already converted to FP8.

    Compiled code may serve any number of tokens, so that number plays no part. It uses no cached copies.
    """
    found, state = select_plan(layer, signature, compiling), vars(layer).get(_STATE)
    if state is None or isinstance(found, str):
        return found
    _check_device(next(layer.parameters()).device, state.forced)
    reasons = _reasons_at_any_length(found.plan, signature[AUTOCAST_FIELD], state.forced)
    _record(layer, found.plan, reasons)
    return found._replace(plan=with_fp8(found.plan, tuple(None if reason else False for reason in reasons)))


def _why_no_copies(layer: nn.Module, site: ProjectionSite, weights: Sequence[Tensor]) -> str | None:
    if any(member.quantization is not None for member in site.stage.projections):
        return "they would take four times the memory of its 4-bit weights"
    if is_under_fsdp(layer):
        return "they would undo the sharding of its weights"
    if is_meta_or_fake(weights[0]):
        return "its weights have no values"
    if not all(map(copies.can_be_copied, weights)):
        return "its weights share their memory, or are not in PyTorch's"
    return None


def _fewest_tokens(plan: Plan) -> list[float]:
    """For each site, the number of tokens from which FP8 is faster, in GPU time and in CPU overhead."""
    if (key := (FP8, "tokens")) not in plan.variants:
        for_cpu, groups = choice.min_tokens_to_hide_cpu(plan), [s.stage.projections for s in sites_of(plan)]
        plan.variants[key] = [max(for_cpu, choice.min_tokens_for_gpu_gain(group)) for group in groups]
    return plan.variants[key]


def _reasons_for_call(plan_run: PlanRun, forced: bool) -> Reasons:
    reasons = _reasons_at_any_length(plan_run.plan, plan_run.autocast, forced)
    if forced or None not in reasons:
        return reasons
    tokens = plan_run.values[0].shape[:-1].numel()
    return tuple(
        reason or (None if tokens >= fewest else f"FP8 would not be faster with fewer than {fewest} tokens")
        for reason, fewest in zip(reasons, _fewest_tokens(plan_run.plan))
    )


class _CopiesFound(NamedTuple):
    found: copies.WeightCopies | None
    remark: str | None  # for the report: why there are none, or why they had to be made again


def _copies_of(
    plan_run: PlanRun, state: _FP8State, site: ProjectionSite, weights: Sequence[Tensor]
) -> _CopiesFound:
    """The cached copies of a site's weights, which this makes if it may.

    Only a pass that will have a backward makes any. A model that never has one may be a moving average of
    another, and on CUDA `torch._foreach_lerp_` writes to `data` in a way that we cannot detect.
    """
    store, key = state.store, site.paths
    if weights[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return _CopiesFound(None, "a captured graph could not notice a change of its weights")
    existed, found = key in store, store.find(key, weights)
    if found is not None:
        return _CopiesFound(found, None)
    if obstacle := _why_no_copies(plan_run.layer, site, weights):
        return _CopiesFound(None, obstacle)
    if not any(isinstance(value, Tensor) and needs_grad(value) for value in plan_run.values.values()):
        return _CopiesFound(None, "only a pass with gradients makes them")
    return _CopiesFound(store.make(key, weights), _MADE_AGAIN if existed else None)


def convert(plan_run: PlanRun) -> PlanRun:
    """The same run with its plan in FP8, at the sites where that is switched on, possible and faster."""
    layer, plan, state = plan_run.layer, plan_run.plan, vars(plan_run.layer).get(_STATE)
    if state is None:
        return plan_run
    _check_device(plan_run.values[0].device, state.forced)
    _record(layer, plan, reasons := _reasons_for_call(plan_run, state.forced))
    if None not in reasons:
        return plan_run

    values, remarks = dict(plan_run.values), []
    copied: list[bool | None] = []  # for each site: None if it is not in FP8, else whether it reads copies
    replaced: list[int] = []  # the slots of the weights that have copies
    for site, reason in zip(sites_of(plan), reasons):
        weights, found = [values[slot] for slot in site.weights], None
        if any(weight.requires_grad for weight in weights) and state not in _accumulating:
            state.store.drop(site.paths)  # left from when the weights were frozen
        elif reason is None and state.keeps_copies:
            found, remark = _copies_of(plan_run, state, site, weights)
            remarks.append(remark)
        if found is not None:
            values.update(zip(site.copies, (*found.stacked, *found.transposed)))
            replaced += site.weights
        copied.append(None if reason else found is not None)
    values.update(zip(replaced, copies.gradient_proxies([values[slot] for slot in replaced])))
    if remarks:
        activity.record(layer, COPIES, next(filter(None, remarks), None))
    return plan_run._replace(plan=with_fp8(plan, tuple(copied)), values=values)


def _states_of(model: nn.Module) -> list[_FP8State]:
    return [vars(module)[_STATE] for module in model.modules() if _STATE in vars(module)]


def warn_of_precomputed_reference(trainer: Any) -> None:
    """Warn if TRL has already computed the reference's log-probabilities, without FP8.

    It does so in the trainer's constructor. Call this before the trainer's models are swapped.
    """
    reference = getattr(trainer, "ref_model", None) or trainer.model
    if getattr(trainer.args, "precompute_ref_log_probs", False) and not _states_of(reference):
        warnings.warn(
            "liger: the reference's log-probabilities were precomputed in 16 bits, so FP8's error in the "
            "policy's will count as a reward. Turn precompute_ref_log_probs off.",
            stacklevel=3,
        )


#: The layers of a model whose trainer is between two optimizer steps.
_accumulating: weakref.WeakSet[_FP8State] = weakref.WeakSet()


def begin_accumulation(model: nn.Module) -> None:
    """Start gradient accumulation: until the optimizer steps, trained weights get cached copies too."""
    if states := _states_of(model):
        _end_accumulation_at_optimizer_steps()
        end_accumulation()
        _accumulating.update(states)


def end_accumulation(*_: object) -> None:
    """Drop the copies of trained weights. This also serves as an optimizer hook."""
    for state in _accumulating:
        state.store.drop_trained()
    _accumulating.clear()


@functools.cache
def _end_accumulation_at_optimizer_steps() -> None:
    """Install that hook for all optimizers, once.

    An exception can leave a trainer's step unfinished, and a fused optimizer's writes cannot be detected.
    """
    register_optimizer_step_pre_hook(end_accumulation)
