"""The contenders of the FP8 suites, and how each is applied to a model."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from kernels import get_kernel
from torch import Tensor

STOCK, BF16, FP8 = "stock bf16", "ours bf16", "ours FP8"
TENSORWISE, ROWWISE = "torchao tensorwise", "torchao rowwise"
WITH_16_BIT_DW, WITH_HEAD = "torchao rowwise_with_gw_hp", "torchao tensorwise with the head"


def package() -> Any:
    return get_kernel("org/liger", version=1, trust_remote_code=True)


def to_float8(module: Any, name: str, emulate: bool) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name(name.split()[1])
    convert_to_float8_training(module, config=dataclasses.replace(config, emulate=emulate))


def _to_torchao(model: Any, name: str) -> None:
    """Converts the projections that we run in FP8, and the head for `WITH_HEAD`. Compiles on a GPU."""
    layers, on_cpu = model.model.layers, model.device.type == "cpu"
    to_float8(model if name == WITH_HEAD else layers, name, emulate=on_cpu)
    if on_cpu:  # torchao casts its inputs only under CUDA's autocast
        for module in (module for path, module in layers.named_modules() if path.endswith("_proj")):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    else:
        for module in (*layers, *([model.lm_head] if name == WITH_HEAD else [])):
            module.compile(dynamic=False, fullgraph=True)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)


def converted(model: Any, name: str, fp8: bool | str = "force") -> Any:
    """Applies the named contender to `model` in place, and returns it."""
    if name.startswith("ours"):
        package().apply(model, fp8=name == FP8 and fp8)
    elif name.startswith("torchao"):
        _to_torchao(model, name)
    return model


def require_fp8(model: Any) -> None:
    """Raises unless every projection of every layer ran in FP8 in the model's last step."""
    report = package().report(model)
    if any(entry.op == "fp8" for entry in report.left) or all(entry.op != "fp8" for entry in report.swapped):
        raise RuntimeError(f"not every projection ran in FP8: {report}")


def cosine(a: Tensor, b: Tensor) -> float:
    return torch.cosine_similarity(a.double().flatten(), b.double().flatten(), 0, eps=1e-30).item()
