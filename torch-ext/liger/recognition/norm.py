"""Recognises an RMSNorm or a LayerNorm, its offset and its rounding order."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..ops.norm import CASTING_MODES, norm
from ..reference import norm as reference
from . import probe

_DTYPES = (
    (torch.bfloat16, torch.bfloat16),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.bfloat16),
)


class Recipe(NamedTuple):
    eps: str  # the attribute's name: its value is read at each call
    offset: int
    center: bool
    casting_mode: str
    follows_autocast: bool  # it returns what `F.layer_norm` returns, which autocast widens on a GPU

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        """The recognised module, on our op."""
        (weight, bias), eps = _vectors(module), getattr(module, self.eps)
        return norm(x, weight, bias, eps, self.offset, self.center, self.casting_mode, self.follows_autocast)


def _vectors(module: nn.Module) -> tuple[Any, Any]:
    return getattr(module, "weight", None), getattr(module, "bias", None)


def _eps_names(module: nn.Module) -> list[str]:
    return [name for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]


def is_candidate(module: nn.Module) -> bool:
    name = type(module).__name__
    return "RMSNorm" in name or "LayerNorm" in name or (not module._modules and bool(_eps_names(module)))


def recognise(module: nn.Module) -> Recipe | str:
    state = [name for name, _ in itertools.chain(module.named_parameters(), module.named_buffers())]
    others = [name for name in (*state, *module._modules) if name not in ("weight", "bias")]
    if others:
        return f"it holds {', '.join(others)} beside a weight and a bias"
    shapes = [tuple(getattr(module, name).shape) for name in state]
    shape = shapes[0] if shapes else getattr(module, "normalized_shape", (96,))
    if not isinstance(shape, (tuple, list)) or len(shape) != 1:
        return f"it norms over the shape {shape}, not over the last dimension"
    if not probe.takes_one_input(module):
        return "its forward takes more than one input"
    names = _eps_names(module)
    if len(names) != 1:
        return "it has no single eps attribute"
    return probe.isolated(lambda generator: _probe(module, names[0], shape[0], generator))


class _LastLayerNorm(TorchFunctionMode):
    result = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.result = result if function is F.layer_norm and torch.is_autocast_enabled("cpu") else None
        return result


def _probe(module: nn.Module, eps_name: str, width: int, generator: torch.Generator) -> Recipe | str:
    twin, eps = probe.specimen(module), getattr(module, eps_name)
    vectors = [None if v is None else probe.noise(generator, width) for v in _vectors(module)]
    inputs: list[Any] = [probe.rows_of_every_size(generator, width), *vectors]
    leaves = [t.requires_grad_() for t in inputs if t is not None]

    def theirs(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        vars(twin).update(weight=weight, bias=bias)
        return twin(x)

    def ours(tensors: list[Any], offset: int, center: bool, mode: str) -> Tensor:
        x, weight, bias = tensors
        return reference.norm(x, weight, bias, eps, offset, center, *reference.rounding(x, weight, mode))

    expected = probe.behaviour([theirs(*inputs)], leaves)
    for offset, center in itertools.product((0, 1), (False, True)):
        if probe.agree(expected, probe.behaviour([ours(inputs, offset, center, "none")], leaves)):
            break
    else:
        return "it computes something other than an RMSNorm or a LayerNorm"

    with torch.autocast("cpu", torch.bfloat16), _LastLayerNorm() as last:
        y = theirs(*inputs)
    follows_autocast = last.result is y
    if y.dtype != torch.float32:
        return "it casts by itself under autocast"

    trials = []
    for x_dtype, dtype in _DTYPES:
        cast: list[Any] = [
            inputs[0].detach().to(x_dtype),
            *(None if v is None else v.detach().to(dtype) for v in vectors),
        ]
        # What PyTorch's own norms refuse, a model cannot be relying on.
        with contextlib.suppress(RuntimeError) if x_dtype != dtype else contextlib.nullcontext():
            trials.append((cast, theirs(*cast)))
    for mode in CASTING_MODES:
        if all(probe.agree([result], [ours(cast, offset, center, mode)], 0.02) for cast, result in trials):
            return Recipe(eps_name, offset, center, mode, follows_autocast)
    return "it rounds in an order that no casting mode has"
