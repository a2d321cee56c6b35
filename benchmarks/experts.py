"""One MoE layer's experts, forward and backward in bf16, against dense GEMMs with the same FLOPs."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .measure import Later, Work, elapsed, error, kernel_times, noise, peak_bytes, require
from .models import sharing_parameters

TOKENS = 8192
#: hidden size, number of experts, intermediate size, top-k
LAYERS = {"Qwen3-30B-A3B": (2048, 128, 768, 8), "Mixtral": (4096, 8, 14336, 2)}
LORA_TARGETS = ["experts.gate_up_proj", "experts.down_proj"]


def make_layer(hidden: int, count: int, inner: int, choices: int) -> tuple[Any, list[Tensor]]:
    """transformers' experts module, and [x, expert indices, routing weights, dy] with random routing."""
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    with torch.device("meta"):
        layer = MixtralExperts(
            MixtralConfig(hidden_size=hidden, intermediate_size=inner, num_local_experts=count)
        )
    layer.gate_up_proj = torch.nn.Parameter(noise(count, 2 * inner, hidden, scale=hidden**-0.5))
    layer.down_proj = torch.nn.Parameter(noise(count, hidden, inner, scale=inner**-0.5))
    logits, index = torch.randn(TOKENS, count, device="cuda").topk(choices)
    x, weights = noise(TOKENS, hidden).requires_grad_(), logits.softmax(-1).bfloat16().requires_grad_()
    return layer, [x, index, weights, noise(TOKENS, hidden)]


def both_ways(layer: Any, forward: Any, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    """Forward and backward. Returns the output and every gradient."""
    x, index, weights, dy = inputs
    y = forward(layer, x, index, weights)
    return y.detach(), *torch.autograd.grad(y, (x, weights, *layer.parameters()), dy)


def _forward_on_back_end(name: str, layer: Any, *inputs: Tensor) -> Tensor:
    layer.config._experts_implementation = name
    return layer(*inputs)


def _dense_gemms(layer: Any, choices: int) -> Work:
    """The six GEMMs of forward and backward, as if one expert got all the tokens."""
    up, down = layer.gate_up_proj[0].detach(), layer.down_proj[0].detach()
    x, inner, active = (noise(TOKENS * choices, width) for width in (up.shape[1], len(up), down.shape[1]))
    products = ((x, up.T), (active, down.T), (x, down), (inner, up), (inner.T, x), (x.T, active))
    return lambda: [(a @ b).shape for a, b in products]


def _measure(title: str, liger: Any, later: Later) -> dict[str, Any]:
    from liger_kernel.transformers import LigerExperts

    layer, inputs = make_layer(*LAYERS[title])
    forwards = {
        "eager": partial(_forward_on_back_end, "eager"),
        "grouped_mm": partial(_forward_on_back_end, "grouped_mm"),
        "liger-kernel": LigerExperts.forward,
        "ours": partial(_forward_on_back_end, "liger"),
    }
    works = {name: partial(both_ways, layer, forward, inputs) for name, forward in forwards.items()}
    wide = [t.detach().float().requires_grad_() if t.is_floating_point() else t for t in inputs]
    truth = both_ways(layer.float(), forwards["eager"], wide)
    layer.bfloat16()
    gradient_bytes = sum(t.nbytes for t in (inputs[0], *layer.parameters()))
    figures: dict[str, Any] = {}
    for name, work in works.items():
        worst = max(map(error, work(), truth))
        require(f"{title}, {name},", worst, 3e-2)
        figures[name] = {"error": worst, "scratch_mib": (peak_bytes(work) - gradient_bytes) / 2**20}

    # Many repeats, because these calls are short, and the CPU is slow for a few calls after a long host sync.
    times = elapsed({**works, "gemms": _dense_gemms(layer, LAYERS[title][3])}, rounds=2, repeats=20)
    print(f"{title}: dense GEMMs {times['gemms']:.2f} ms")
    for name, f in figures.items():
        f.update(ms=times[name], over_gemms=times[name] / times["gemms"])
        print(f"  {name:20} {f['over_gemms']:5.2f} ({f['scratch_mib']:.0f}; {f['error']:.1e})", flush=True)

    def profile() -> None:
        layer, inputs = make_layer(*LAYERS[title])
        figures["ours"]["kernels"] = kernel_times(partial(both_ways, layer, forwards["ours"], inputs), 3)

    later.append(profile)
    return {"gemms_ms": times["gemms"], "contenders": figures}


def shorten_peers_search() -> None:
    """Prunes liger-kernel's autotuning, 240 configs for each layer, to the larger tiles and pipelines."""
    from liger_kernel.ops import fused_moe_kernels
    from triton.runtime import Autotuner

    def likely(candidate: Any) -> bool:
        sizes = candidate.kwargs
        if "BLOCK_H" in sizes:
            return sizes["BLOCK_H"] == 512 and sizes["BLOCK_K"] in (2, 8) and candidate.num_warps == 4
        if "BLOCK_M" in sizes:
            return sizes["BLOCK_N"] == 128 and sizes["BLOCK_K"] == 32
        return sizes["BLOCK_K"] == 64 and candidate.num_stages in (3, 4)

    for kernel in vars(fused_moe_kernels).values():
        if isinstance(kernel, Autotuner):
            kernel.configs = list(filter(likely, kernel.configs))


def run(liger: Any, later: Later) -> dict[str, Any]:
    liger.register_experts()
    shorten_peers_search()
    print(f"\nExperts at {TOKENS} tokens: time over dense GEMMs (scratch in MiB; error from fp32)")
    return {title: _measure(title, liger, later) for title in LAYERS}


# With LoRA


def with_lora(model: Any, modules: list[str], parameters: list[str]) -> Any:
    """The model with LoRA of rank 16 in fp32, as PEFT has it. B is random, so A has a gradient too."""
    from peft import LoraConfig, get_peft_model

    with torch.device("cuda"):
        wrapped = get_peft_model(
            model, LoraConfig(r=16, target_modules=modules, target_parameters=parameters)
        )
    torch.manual_seed(1)
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.02)
    return wrapped.train()


def require_our_experts(liger: Any, model: Any) -> None:
    report = liger.report(model)
    ran, left = ([entry for entry in part if entry.op == "experts"] for part in (report.swapped, report.left))
    if left or not ran:
        raise RuntimeError(f"the experts did not run on our op alone:\n{report}")


def _adapted(layer: Any, back_end: str) -> Any:
    """A copy of `layer` that shares its weights, wrapped by PEFT. Every copy gets the same adapters."""
    block: Any = torch.nn.ModuleDict({"experts": sharing_parameters(layer)})
    block["experts"].config._experts_implementation = back_end
    return with_lora(block, [], LORA_TARGETS).get_base_model()["experts"]


def _lora_forward_backward(layer: Any, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    x, index, weights, dy = inputs
    y, trained = layer(x, index, weights), [p for p in layer.parameters() if p.requires_grad]
    return y.detach(), *torch.autograd.grad(y, (x, weights, *trained), dy)


def run_lora(liger: Any, later: Later) -> dict[str, Any]:
    """Against PEFT on transformers' back ends, except `batched_mm`, which copies an expert for each token."""
    title = "Qwen3-30B-A3B"
    layer, inputs = make_layer(*LAYERS[title])
    wide = [t.detach().float().requires_grad_() if t.is_floating_point() else t for t in inputs]
    truth = _lora_forward_backward(_adapted(copy.deepcopy(layer).float(), "eager"), wide)
    layers = {name: _adapted(layer, name) for name in ("eager", "grouped_mm")}
    liger.apply(layers.setdefault("ours", _adapted(layer, "grouped_mm")))
    works = {name: partial(_lora_forward_backward, adapted, inputs) for name, adapted in layers.items()}
    held = sum(t.nbytes for t in (*inputs, *layers["ours"].parameters()))

    figures: dict[str, Any] = {}
    for name, work in works.items():
        errors = list(map(error, work(), truth))
        for found in errors:
            require(f"{title} with LoRA, {name},", found, 3e-2)
        peak = peak_bytes(work)
        figures[name] = {"error": max(errors), "peak_mib": peak / 2**20, "total_mib": (peak + held) / 2**20}
    require_our_experts(liger, layers["ours"])
    times = elapsed({"eager": works.pop("eager")}, rounds=1, repeats=2) | elapsed(works, rounds=2, repeats=20)

    print(f"\n{title}'s experts with LoRA of rank 16, {TOKENS} tokens: ms")
    print("(peak MiB above the weights and inputs, and with them; error from fp32)")
    for name, f in figures.items():
        f["ms"] = times[name]
        print(f"  {name:12} {f['ms']:7.2f} ({f['peak_mib']:.0f}, {f['total_mib']:.0f}; {f['error']:.1e})")
    best = min(("eager", "grouped_mm"), key=times.__getitem__)
    speed, memory = times[best] / times["ours"], figures["ours"]["peak_mib"] / figures[best]["peak_mib"]
    print(f"  ours has {speed:.2f} x the speed of PEFT on {best}, in {memory:.2f} x its peak", flush=True)

    def profile() -> None:
        layer, inputs = make_layer(*LAYERS[title])
        liger.apply(adapted := _adapted(layer, "grouped_mm"))
        figures["ours"]["kernels"] = kernel_times(partial(_lora_forward_backward, adapted, inputs), 3)

    later.append(profile)
    return {title: {"speed_over_peft": speed, "peak_over_peft": memory, "contenders": figures}}
