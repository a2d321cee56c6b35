"""`apply` and `revert`: walk a model, and swap what is recognised."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..core import checks
from ..recognition import attention, formulas, gated_norm, glu, layer, norm
from ..recognition import experts as known_experts
from ..recognition.specimen import COULD_NOT_RUN, updates_in_place
from ..recognition.verdict import forget_shared
from . import experts, head, planned, planning, swaps
from .report import DECIDED, Entry, Report, check_model, report_of

_OFF = "switched off"

#: An op, and why it was left.
Decision = tuple[str, "str | None"]


def _swap(module: nn.Module, on: bool, found: Any, forward: Any) -> str | None:
    """Give the module `forward`, or return why not. `found` is a string if it is not recognised."""
    if not on:
        return _OFF
    if isinstance(found, str):
        return found
    if swaps.foreign_forward(module):
        return "its forward has been replaced"
    swaps.put_forward(module, forward)
    return None


def _visit(module: nn.Module, on: dict[str, bool], for_head: dict[str, Any]) -> Iterator[Decision]:
    """Swap what can be swapped in this one module."""
    if known_experts.is_candidate(module):
        experts.register_experts()
        found = experts.recipe_of(module)
        by_name = experts.is_chosen_by_name(module) and not isinstance(found, str)
        yield "experts", None if by_name else _swap(module, on["experts"], found, experts.forward)
    elif known := next((k for k in (formulas, gated_norm, norm, glu) if k.is_candidate(module)), None):
        found = known.recipe_of(module)
        op, forward = (
            known.op_of(module, found),
            glu.tiled_forward if known is glu and on["tiled_mlp"] else known.forward,
        )
        yield op, _swap(module, on[op], found, forward)
    elif head.is_candidate(module):
        fused, plain = on["fused_linear_cross_entropy"], on["cross_entropy"]
        reasons = head.swap(module, fused, plain, for_head)
        yield "fused_linear_cross_entropy", reasons[0] if fused else _OFF
        yield "cross_entropy", reasons[1] if plain else _OFF
    elif attention.rotary_functions(module):
        yield "rope", _swap(module, on["rope"], attention.recipe_of(module), attention.forward)
    elif (missed := _missed(module)) is not None:
        yield missed


def _missed(module: nn.Module) -> Decision | None:
    """What users would expect us to reach, and no op of ours computes."""
    name = type(module).__name__
    if name.endswith("Experts") and any(p.dim() == 3 for p in module.parameters(recurse=False)):
        return "experts", "it does not go through transformers' ExpertsInterface"
    if any(word in name for word in ("DeltaNet", "Mamba", "LinearAttention")) and hasattr(module, "conv1d"):
        return "fusions", "we have no kernel for its scan, so it runs as transformers has it"
    return None


def _layers(model: nn.Module) -> list[nn.Module]:
    """Those in the lists of a decoder or a tower, and the model itself if it is a single layer."""
    lists = [module for module in model.modules() if isinstance(module, (nn.ModuleList, nn.Sequential))]
    candidates = dict.fromkeys([model, *(item for items in lists for item in items if item is not None)])
    return [
        m
        for m in candidates
        if DECIDED not in vars(m) and not isinstance(m, nn.Sequential) and layer.is_candidate(m)
    ]


def _plan_layers(model: nn.Module, on: bool) -> None:
    """After all other swaps, on which a plan builds. Layers that are alike are tried once."""
    foreseen: dict[Any, Any] = {}
    for module in _layers(model):
        kind = planning.kind_of(module) if on else None
        if on and kind not in foreseen:
            foreseen[kind] = planning.foreseen(module)
        found = foreseen.get(kind, _OFF)
        reason = _swap(module, on, found, planned.forward)
        if reason is not None and reason.startswith(COULD_NOT_RUN):  # perhaps only without its real arguments
            reason = (
                _swap(module, on, None, planned.forward) or "only its first call can tell: see liger.report"
            )
        vars(module)[DECIDED] = {"fusions": reason}
        for part in found.parts if reason is None else ():
            if part.reason is not None:
                vars(module.get_submodule(part.path)).setdefault(DECIDED, {}).setdefault(part.op, part.reason)


def _protect_inputs(model: nn.Module) -> None:
    """Our norm's backward reads its input, where the model's own may have kept a copy in fp32."""
    for module in model.modules():
        norms = [child for child in module.children() if swaps.swap_of(child) is norm.forward]
        if norms and updates_in_place(type(module).forward):
            for child in norms:
                vars(child)[norm.COPIES_INPUT] = True


def apply(
    model: nn.Module,
    *,
    rms_norm: bool = True,
    layer_norm: bool = True,
    rope: bool = True,
    swiglu: bool = True,
    geglu: bool = True,
    cross_entropy: bool = True,
    fused_linear_cross_entropy: bool = True,
    experts: bool = True,
    group_norm: bool = True,
    poly_norm: bool = True,
    dyt: bool = True,
    relu_squared: bool = True,
    fusions: bool = True,
    tiled_mlp: bool = False,
    scratch_bytes: int | None = None,
    skip_ignored: bool | None = None,
) -> Report:
    """Put our ops into `model`, wherever they compute what the model computes.

    Only this model changes, and its `state_dict` does not. A second call replaces the first.
    `cross_entropy` serves the loss whenever real logits exist, as in evaluation.
    `fusions` plans each layer: its swapped ops, projections, adapters and checkpointing then run as one.
    `tiled_mlp` makes the swapped MLPs keep only their input, at the price of recomputing.
    `scratch_bytes` and `skip_ignored` are those of `linear_cross_entropy`, for the fused head.
    """
    on = dict(locals())
    for_head = {name: on.pop(name) for name in ("scratch_bytes", "skip_ignored")}
    check_model(on.pop("model"))
    for switch, value in on.items():
        checks.one_of(switch, value, (True, False))
    if scratch_bytes is not None:
        checks.number("scratch_bytes", scratch_bytes, 1)
    checks.one_of("skip_ignored", skip_ignored, (None, True, False))

    revert(model)
    forget_shared()
    for module in model.modules():
        if decided := dict(_visit(module, on, for_head)):
            vars(module)[DECIDED] = decided
    _protect_inputs(model)
    _plan_layers(model, on["fusions"])
    swaps.hold(model)
    return report_of(
        model,
        (
            Entry(op, name, type(module).__name__, reason)
            for name, module in model.named_modules()
            for op, reason in vars(module).get(DECIDED, {}).items()
        ),
    )


def revert(model: nn.Module) -> None:
    """Undo `apply`. A model that it has not seen stays as it is."""
    check_model(model)
    for module in model.modules():
        swaps.strip(module)
