"""Reads a `Projection` out of `nn.Linear`, PEFT's LoRA layers and bitsandbytes' 4-bit layers.

Adapters are added, switched, disabled and merged between steps, so nothing is cached here. To keep the CPU
overhead low, this code reads the modules' dictionaries and avoids `Module.__getattr__`. Neither library is
imported.

A reason has no subject ("has a hook"), so that the caller can put "it" or "its q_proj" before it.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..blocks.projection import (
    Adapter,
    Projection,
    Quantization,
    describe_linear,
    linear_tensors,
    why_must_be_called,
)
from ..core.modules import is_defined_in, is_plain_tensor
from ..core.torch_private import children_of, parameters_of
from ..ops.dequantize.reference import BLOCKS_PER_GROUP
from .peft_private import active_adapters, is_disabled

_LORA, _LORA_4BIT, _4BIT = "peft.tuners.lora.layer", "peft.tuners.lora.bnb", "bitsandbytes.nn.modules"
#: The releases whose `forward` is known to compute what `blocks/projection/` does.
_KNOWN_RELEASES = {"peft": ("0.17.", "0.18.", "0.19.", "0.20.", "0.21.", "0.22."), "bitsandbytes": ("0.51.",)}
#: The dtypes of what `_scales` returns, without and with double quantisation.
_SCALE_DTYPES = {False: [torch.float32] * 2, True: [torch.float32, torch.uint8, *[torch.float32] * 3]}


def describe(module: nn.Module, compiling: bool = False) -> Projection | str:
    """The projection that a call of the module computes now, or why the module must be called.

    The caller checks for global hooks, and the tensors' devices. With `compiling`, a 4-bit layer must be
    called, since Dynamo cannot trace its weight.
    """
    cls = type(module)
    if (cls.__module__, cls.__name__) in ((_LORA, "Linear"), (_LORA_4BIT, "Linear4bit")):
        return _describe_lora(module, compiling)
    return _describe_base(module, compiling)


def scopes_read() -> list[dict[str, Any]]:
    """The globals of the Python modules whose functions `describe` checks, for a guard to cover."""
    return [vars(module) for module in (F, sys.modules.get("bitsandbytes")) if module is not None]


def tensors_of(module: nn.Module, projection: Projection) -> list[Tensor]:
    """The tensors of a module that `describe` has just answered with `projection`.

    They are the weight, any quantisation scales and any bias, and then those of the adapter's A and B.
    """
    children, adapter = children_of(module), projection.adapter
    base = children["base_layer"] if type(module).__module__ in (_LORA, _LORA_4BIT) else module
    tensors = linear_tensors(base)
    if projection.quantization is not None:
        # `data` is a plain tensor, which avoids the CPU overhead of `Params4bit.__torch_function__`.
        tensors[:1] = tensors[0].data, *_scales(_quant_state(base))
    if adapter is not None:
        tensors += linear_tensors(children_of(children["lora_A"])[adapter.name])
        tensors += linear_tensors(children_of(children["lora_B"])[adapter.name])
    return tensors


def why_unknown(library: str) -> str | None:
    """A reason if the imported release of "peft" or "bitsandbytes" is not in `_KNOWN_RELEASES`."""
    version = sys.modules[library].__version__
    return (
        None
        if version.startswith(_KNOWN_RELEASES[library])
        else f"is from {library} {version}, which liger does not know"
    )


def _describe_base(module: nn.Module, compiling: bool) -> Projection | str:
    cls = type(module)
    if cls.__module__ != _4BIT or cls.__name__ not in ("Linear4bit", "LinearNF4", "LinearFP4"):
        return describe_linear(module)
    return "is in 4 bits, which the compiler cannot trace" if compiling else _describe_4bit(module)


def _quant_state(module: nn.Module) -> Any:
    """The weight's quantisation state. After FSDP has replaced the weight, only the module has a copy."""
    return parameters_of(module)["weight"].__dict__.get("quant_state") or module.__dict__["quant_state"]


def _scales(state: Any) -> tuple[Tensor, ...]:
    if not state.nested:
        return state.code, state.absmax
    return state.code, state.absmax, state.state2.code, state.state2.absmax, state.offset


def _describe_4bit(module: nn.Module) -> Projection | str:
    if reason := why_unknown("bitsandbytes") or why_must_be_called(module, _4BIT):
        return reason
    if not is_defined_in(
        sys.modules["bitsandbytes"].matmul_4bit, "bitsandbytes.autograd._functions", "matmul_4bit"
    ):
        return "calls a patched matmul_4bit"
    attributes, parameters = module.__dict__, parameters_of(module)
    weight, bias = parameters.get("weight"), parameters.get("bias")
    if weight is None or "bias" not in parameters:
        return "has a weight or a bias that is not a parameter"
    if not (type(weight) is sys.modules[_4BIT].Params4bit or is_plain_tensor(weight)) or not (
        bias is None or is_plain_tensor(bias)
    ):
        return "has a parameter of a tensor subclass"
    state = _quant_state(module)
    if state is None:
        return "is not quantised yet"
    shape, double = state.shape, state.nested
    if (
        shape != (attributes["out_features"], attributes["in_features"])
        or state.quant_type not in ("nf4", "fp4")
        or state.blocksize % 8
        or state.__dict__.get("packing_format_for_cpu")
        or (double and state.state2.blocksize != BLOCKS_PER_GROUP)
        or [getattr(t, "dtype", None) for t in _scales(state)] != _SCALE_DTYPES[double]
    ):
        return "stores its 4-bit weight in a layout that liger does not know"
    if attributes["compute_dtype"] is not None and not attributes["compute_type_is_set"]:
        return "chooses its compute dtype in its first call"
    quantization = Quantization(state.blocksize, double)
    return Projection(shape[1], shape[0], attributes["compute_dtype"], bias is not None, quantization)


def _dropout_of(module: nn.Module) -> float | str:
    """The probability with which an adapter's dropout module drops now, or why it must be called."""
    cls = type(module)
    if cls is nn.Identity:
        return why_must_be_called(module, "torch.nn.modules.linear") or 0.0
    if cls is not nn.Dropout:
        return f"is a {cls.__name__}"
    attributes = module.__dict__
    if attributes["inplace"] or not is_defined_in(F.dropout, "torch.nn.functional", "dropout"):
        return "works in place, or calls a patched F.dropout"
    if not 0 <= attributes["p"] <= 1:
        return f"has a probability of {attributes['p']}"
    return why_must_be_called(module, "torch.nn.modules.dropout") or (
        float(attributes["p"]) if attributes["training"] else 0.0
    )


def _describe_lora(module: nn.Module, compiling: bool) -> Projection | str:
    """A batch that mixes adapters needs no check here: PEFT passes their names through a hook."""
    python_module = type(module).__module__
    if reason := why_unknown("peft") or why_must_be_called(module, python_module):
        return reason
    attributes, children = module.__dict__, children_of(module)
    base = _describe_base(children["base_layer"], compiling)
    if isinstance(base, str):
        return f"has a base layer that {base}"
    if attributes["fan_in_fan_out"] or (base.quantization is None) != (python_module == _LORA):
        return "has a base layer of another kind than it expects"
    if attributes["merged_adapters"]:
        return "unmerges its adapters in its next call" if is_disabled(module) else base
    lora_as = children_of(children["lora_A"])
    names = [name for name in active_adapters(module) if name in lora_as]
    if is_disabled(module) or not names:
        return base
    if len(names) > 1:
        return "has several active adapters"
    name = names[0]
    if name in attributes["lora_variant"]:
        return f"is a variant of LoRA ({type(attributes['lora_variant'][name]).__name__})"
    a, b = describe_linear(lora_as[name]), describe_linear(children_of(children["lora_B"])[name])
    dropout, scale = _dropout_of(children_of(children["lora_dropout"])[name]), attributes["scaling"][name]
    if isinstance(a, str):
        return f"has a lora_A that {a}"
    if isinstance(b, str):
        return f"has a lora_B that {b}"
    if isinstance(dropout, str):
        return f"has a lora_dropout that {dropout}"
    if not isinstance(scale, (int, float)):
        return f"has a scaling that is a {type(scale).__name__}"
    if not attributes["cast_input_dtype_enabled"]:
        return "does not cast its input for its adapter"
    widths = a.in_features, a.out_features, b.out_features
    if a.bias or a.dtype != b.dtype or widths != (base.in_features, b.in_features, base.out_features):
        return "has a lora_A and a lora_B that do not fit each other or the base layer"
    return Projection(*base[:-1], Adapter(a.out_features, float(scale), dropout, b.bias, name))
