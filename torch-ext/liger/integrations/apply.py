"""`apply` and `revert`: walk a model, and swap what is recognised."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .. import layers
from ..ops import checks
from ..ops.dispatch import uses_triton
from ..recognition import gated_norm as known_gated_norm
from ..recognition import glu as known_glu
from ..recognition import norm as known_norm
from ..recognition.probe import fingerprint
from ..recognition.verdict import VERDICT
from . import head, rotary, swaps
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
    module: nn.Module, on: dict[str, bool], scratch_bytes: int | None, seen: dict[Any, Any]
) -> Iterator[tuple[str, str | None]]:
    """Swap what can be swapped in this one module. Yields each op, and why it was left."""
    if known_gated_norm.is_candidate(module):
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
        yield op, _swap(module, on[op], found, layer.forward)
    elif head.is_candidate(module):
        fused, plain = on["fused_linear_cross_entropy"], on["cross_entropy"]
        reasons = head.swap(module, fused, plain, scratch_bytes)
        yield "fused_linear_cross_entropy", reasons[0] if fused else _OFF
        yield "cross_entropy", reasons[1] if plain else _OFF
    elif rotary.called_functions(type(module)):
        found = rotary.swapped_forward(type(module))
        yield "rope", _swap(module, on["rope"], found, found)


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
    tiled_mlp: bool = False,
    scratch_bytes: int | None = None,
) -> Report:
    """Put our ops into `model`, wherever they compute what the model computes.

    Only this model changes, and its `state_dict` does not. A second call replaces the first.
    `cross_entropy` serves the loss whenever real logits exist, as in evaluation.
    `tiled_mlp` makes the swapped MLPs keep only their input, at the price of recomputing.
    `scratch_bytes` bounds the logits that the fused head holds at a time.
    """
    check_model(model)
    on = {
        "rms_norm": rms_norm,
        "layer_norm": layer_norm,
        "rope": rope,
        "swiglu": swiglu,
        "geglu": geglu,
        "cross_entropy": cross_entropy,
        "fused_linear_cross_entropy": fused_linear_cross_entropy,
        "tiled_mlp": tiled_mlp,
    }
    for switch, value in on.items():
        checks.one_of(switch, value, (True, False))
    if scratch_bytes is not None:
        checks.number("scratch_bytes", scratch_bytes, 1)

    revert(model)
    seen: dict[Any, Any] = {}
    entries = [
        Entry(op, name, type(module).__name__, reason)
        for name, module in model.named_modules()
        for op, reason in _visit(module, on, scratch_bytes, seen)
    ]
    swaps.hold(model)
    swapped = tuple(entry for entry in entries if entry.reason is None)
    return Report(_backend(model), swapped, tuple(entry for entry in entries if entry.reason is not None))


def revert(model: nn.Module) -> None:
    """Undo `apply`. A model that it has not seen stays as it is."""
    check_model(model)
    for module in model.modules():
        swaps.undo(module)
        head.forget(module)
        vars(module).pop(VERDICT, None)
