"""`apply` and `revert`: walk a model, and swap what is recognised."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .. import layers
from ..core import checks
from ..core.dispatch import uses_triton
from ..recognition import experts as known_experts
from ..recognition import formulas as known_formulas
from ..recognition import gated_norm as known_gated_norm
from ..recognition import glu as known_glu
from ..recognition import norm as known_norm
from ..recognition.probe import fingerprint
from ..recognition.verdict import VERDICT
from . import attention, head, residuals, rotary, swaps
from .experts import forward as experts_forward
from .experts import reason_to_leave, register_experts
from .report import Entry, Report

_OFF = "switched off"


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")


def _swap(module: nn.Module, on: bool, found: Any, forward: Any) -> str | None:
    """Give the module `forward`, or return why not. `found` is a string if it is not recognised."""
    if not on:
        return _OFF
    if isinstance(found, str):
        return found
    if swaps.foreign_forward(module):
        return "its forward has been replaced"
    swaps.put(module, "forward", forward)
    return None


def _recognised(module: nn.Module, recognise: Callable[[nn.Module], Any], seen: dict[Any, Any]) -> Any:
    """A model's layers are alike, so most are answered from `seen`."""
    key = fingerprint(module)
    if key not in seen:
        seen[key] = recognise(module)
    vars(module)[VERDICT] = seen[key]
    return seen[key]


def _visit(
    module: nn.Module, on: dict[str, bool], for_head: dict[str, Any], seen: dict[Any, Any]
) -> Iterator[tuple[str, str | None]]:
    """Swap what can be swapped in this one module. Yields each op, and why it was left."""
    if op := known_formulas.candidate_for(module):
        found = _recognised(module, known_formulas.recognise, seen)
        yield op, _swap(module, on[op], found, known_formulas.forward)
    elif known_experts.is_candidate(module):
        register_experts()
        found = _recognised(module, known_experts.recognise, seen)
        by_name = module.config._experts_implementation == "liger" and not isinstance(found, str)  # type: ignore[union-attr]
        found = reason_to_leave(module) or found
        yield "experts", None if by_name else _swap(module, on["experts"], found, experts_forward)
    elif known_gated_norm.is_candidate(module):
        found = _recognised(module, known_gated_norm.recognise, seen)
        yield "rms_norm", _swap(module, on["rms_norm"], found, layers.LigerRMSNormGated.forward)
    elif known_norm.is_candidate(module):
        found = _recognised(module, known_norm.recognise, seen)
        center = "LayerNorm" in type(module).__name__ if isinstance(found, str) else found.center
        op = "layer_norm" if center else "rms_norm"
        yield op, _swap(module, on[op], found, layers.LigerRMSNorm.forward)
    elif known_glu.is_candidate(module):
        found = _recognised(module, known_glu.recognise, seen)
        op = "swiglu" if isinstance(found, str) or found.activation == "silu" else "geglu"
        for name, _ in () if isinstance(found, str) else found.skipped:
            if swaps.foreign_forward(getattr(module, name)):
                found = f"the forward of its {name} has been replaced"
        layer = layers.LigerTiledSwiGLUMLP if on["tiled_mlp"] else layers.LigerSwiGLUMLP
        reason = _swap(module, on[op], found, layer.forward)
        if reason is None and not on["tiled_mlp"]:
            residuals.offer(module, found.projections[:-1])
        yield op, reason
    elif head.is_candidate(module):
        fused, plain = on["fused_linear_cross_entropy"], on["cross_entropy"]
        reasons = head.swap(module, fused, plain, for_head)
        yield "fused_linear_cross_entropy", reasons[0] if fused else _OFF
        yield "cross_entropy", reasons[1] if plain else _OFF
    elif rotary.called_functions(type(module)):
        yield from _visit_attention(module, on)
    else:
        yield from _visit_layer(module, on)


def _visit_attention(module: nn.Module, on: dict[str, bool]) -> Iterator[tuple[str, str | None]]:
    fused = attention.fused(type(module))
    code = fused.code if on["fusions"] and not isinstance(fused, str) else None
    forward = rotary.swapped_forward(type(module), code)
    reason = _swap(module, on["rope"], forward, forward)
    yield "rope", reason
    if reason is None and isinstance(fused, str):
        yield "fusions", fused
    elif reason is None and not isinstance(fused, str):
        if on["fusions"]:
            residuals.offer(module, fused.projections)
        if fused.norms:
            yield "fusions", None if on["fusions"] else _OFF


def _visit_layer(module: nn.Module, on: dict[str, bool]) -> Iterator[tuple[str, str | None]]:
    norms = {name for name, child in module.named_children() if known_norm.is_candidate(child)}
    stock = type(module).forward
    fused = residuals.fused(stock) if norms else None
    if fused is not None and (isinstance(fused, str) or norms.intersection(fused.norms)):
        yield (
            "fusions",
            _swap(module, on["fusions"], residuals.copy_of(stock), residuals.layer_forward(stock)),
        )


def _backend(model: nn.Module) -> str:
    device = next(model.parameters(), torch.empty(0)).device
    if not uses_triton(device):
        return f"plain PyTorch ({device.type})"
    return "Triton's interpreter (cpu)" if device.type == "cpu" else f"Triton ({device.type})"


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
    `fusions` joins swapped norms with the residual adds, projections and rotations beside them.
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
    seen: dict[Any, Any] = {}
    entries = [
        Entry(op, name, type(module).__name__, reason)
        for name, module in model.named_modules()
        for op, reason in _visit(module, on, for_head, seen)
    ]
    swaps.hold(model)
    swapped = tuple(entry for entry in entries if entry.reason is None)
    return Report(_backend(model), swapped, tuple(entry for entry in entries if entry.reason is not None))


def revert(model: nn.Module) -> None:
    """Undo `apply`. A model that it has not seen stays as it is."""
    check_model(model)
    for module in model.modules():
        swaps.undo(module)
        for name in [name for name in vars(module) if name.startswith("_liger_")]:
            del vars(module)[name]
