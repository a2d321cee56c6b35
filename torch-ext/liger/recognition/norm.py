"""Recognises an RMSNorm or a LayerNorm, its offset and its rounding order."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..ops.norm import reference
from ..ops.norm.op import CASTING_MODES, Norm, norm
from . import probe

_DTYPES = (
    (torch.bfloat16, torch.bfloat16),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.bfloat16),
)
#: Tried for a module that has its eps in its code.
_USUAL_EPS = (1e-5, 1e-6)


class Recipe(NamedTuple):
    eps: str | float  # an attribute's name, whose value is read at each call; or the constant
    offset: int
    center: bool
    casting_mode: str = "none"
    rounds_offset: bool = False  # it adds the offset in the weight's dtype, which in bf16 is another weight
    follows_autocast: bool = False  # it returns what `F.layer_norm` returns, which autocast widens on a GPU

    def _arguments(self, module: nn.Module) -> tuple[Any, Any, float, int, bool]:
        weight, bias = _vectors(module)
        eps = getattr(module, self.eps) if isinstance(self.eps, str) else self.eps
        if self.rounds_offset:
            return self.offset + weight, bias, eps, 0, self.center
        return weight, bias, eps, self.offset, self.center

    def of(self, module: nn.Module) -> Norm:
        return Norm(*self._arguments(module), self.casting_mode, self.follows_autocast)

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        """The recognised module, on our op."""
        return norm(x, self.of(module))

    def reference(self, module: nn.Module, x: Tensor) -> Tensor:
        weight, bias, *numbers = self._arguments(module)
        s = reference.NormSettings(*reference.rounding(x.dtype, weight, self.casting_mode), *numbers)  # type: ignore[arg-type]
        return reference.norm(x, weight, bias, s)


def _vectors(module: nn.Module) -> tuple[Any, Any]:
    return getattr(module, "weight", None), getattr(module, "bias", None)


def eps_names(module: nn.Module) -> list[str]:
    return [name for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]


def _shape(module: nn.Module) -> Any:
    shapes = [probe.shape(v) for v in _vectors(module) if v is not None]
    return shapes[0] if shapes else getattr(module, "normalized_shape", (96,))


def width(module: nn.Module) -> int:
    return _shape(module)[0]


def is_candidate(module: nn.Module) -> bool:
    if module._modules:
        return type(module).__name__.endswith(("RMSNorm", "LayerNorm"))
    return (
        "RMSNorm" in type(module).__name__ or "LayerNorm" in type(module).__name__ or bool(eps_names(module))
    )


def recognise(module: nn.Module) -> Recipe | str:
    state = [name for name, _ in itertools.chain(module.named_parameters(), module.named_buffers())]
    others = [name for name in (*state, *module._modules) if name not in ("weight", "bias")]
    if others:
        return f"it holds {others[0]} beside a weight and a bias"
    shape = _shape(module)
    if not isinstance(shape, (tuple, list)) or len(shape) != 1:
        return f"it norms over the shape {shape}, not over the last dimension"
    if probe.inputs(module) != 1:
        return "its forward takes more than one input"
    if len(eps_names(module)) > 1:
        return "it has more than one eps attribute"
    return probe.isolated(lambda generator: _probe(module, generator))


class _LastLayerNorm(TorchFunctionMode):
    result = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.result = result if function is F.layer_norm and torch.is_autocast_enabled("cpu") else None
        return result


def _probe(module: nn.Module, generator: torch.Generator) -> Recipe | str:
    twin = probe.specimen(module)
    x = probe.rows_of_every_size(generator, width(module))
    vectors = [None if v is None else probe.noise(generator, width(module)) for v in _vectors(module)]
    leaves = [t.requires_grad_() for t in (x, *vectors) if t is not None]

    def holding(dtype: torch.dtype) -> nn.Module:
        vars(twin).update(zip(("weight", "bias"), (None if v is None else v.to(dtype) for v in vectors)))
        return twin

    expected = probe.behaviour([holding(torch.float32)(x)], leaves)
    epsilons: Any = eps_names(module) or _USUAL_EPS
    for eps, offset, center in itertools.product(epsilons, (0, 1), (False, True)):
        recipe = Recipe(eps, offset, center)
        if probe.agree(expected, probe.behaviour([recipe.reference(twin, x)], leaves)):
            break
    else:
        return "it computes something other than an RMSNorm or a LayerNorm"

    with torch.autocast("cpu", torch.bfloat16), _LastLayerNorm() as last:
        y = twin(x)
    if y.dtype != torch.float32:
        return "it casts by itself under autocast"

    trials = []
    for x_dtype, dtype in _DTYPES:
        # What PyTorch's own norms refuse, a model cannot be relying on.
        with contextlib.suppress(RuntimeError) if x_dtype != dtype else contextlib.nullcontext():
            trials.append((x.to(x_dtype), dtype, holding(dtype)(x.to(x_dtype))))
    for rounds_offset, mode in itertools.product((False, True)[: 1 + offset], CASTING_MODES):
        recipe = Recipe(eps, offset, center, mode, rounds_offset, last.result is y)
        if all(probe.agree([y], [recipe.reference(holding(dtype), x)], 0.02) for x, dtype, y in trials):
            return recipe
    return "it rounds in an order that no casting mode has"
