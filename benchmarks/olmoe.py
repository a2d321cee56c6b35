"""Forward and backward of OLMoE-1B-7B in bf16: built from its config, SDPA, no optimizer.

The routers are random, so the experts' loads are less even than a trained model's, for both contenders alike.
The stock model runs on `grouped_mm`, transformers' fastest back end. liger-kernel has no patch for OLMoE.
"""

from __future__ import annotations

import gc
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from .experts import LORA_TARGETS, require_our_experts, with_lora
from .measure import Later, elapsed, error, peak_bytes, require
from .models import sharing_parameters

BATCH = (4, 2048)
SIZES = {
    "vocab_size": 50304,
    "hidden_size": 2048,
    "intermediate_size": 1024,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_experts": 64,
    "num_experts_per_tok": 8,
}
CONTENDERS = ("grouped_mm", "ours")
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def _build() -> Any:
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.OlmoeConfig(**SIZES),
            dtype=torch.bfloat16,
            attn_implementation="sdpa",
            experts_implementation="grouped_mm",
        ).train()


def _step(model: Any, trained: list[Tensor], watched: list[Tensor], ids: Tensor, lora: bool) -> list[Tensor]:
    """The loss, and the gradients of `watched`. The fp32 adapters run under autocast, as in a trainer."""
    with torch.autocast("cuda", torch.bfloat16, enabled=lora):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    results: list[Any] = [loss.detach(), *(parameter.grad for parameter in watched)]
    for parameter in trained:
        parameter.grad = None
    return results


def _measure(name: str, stock: Any, lora: bool, liger: Any, ids: Tensor, expected: list[Tensor]) -> Any:
    gc.collect()  # frees the previous contender's adapters
    base = sharing_parameters(stock)
    model = with_lora(base, _ATTENTION, LORA_TARGETS) if lora else base
    if name == "ours":
        liger.apply(model)
    trained = {path: p for path, p in model.named_parameters() if p.requires_grad}
    # The first layer's gradients have passed through every other layer, so an error anywhere shows in them.
    watched = [next(p for path, p in trained.items() if part in path) for part in ("q_proj", "experts")]
    step = partial(_step, model, list(trained.values()), watched, ids, lora)
    results = step()
    if not expected:
        expected += results
    loss_gap, *gradient_gaps = map(error, results, expected)
    del results
    require(f"the loss on {name}", loss_gap, 1e-3)
    for gap in gradient_gaps:  # both carry every layer's bf16 rounding, which also changes the routing
        require(f"a gradient on {name}", gap, 5e-1)
    if name == "ours":
        require_our_experts(liger, model)
    ms, peak = elapsed({name: step}, rounds=1, repeats=5)[name], peak_bytes(step) / 2**30
    print(f"  {name:14} {ms:7.1f} ({peak:.1f}; {max(gradient_gaps):.1e})", flush=True)
    return {
        "ms": ms,
        "tokens_per_s": ids.numel() / ms * 1e3,
        "peak_gib": peak,
        "gradient_gap_to_stock": max(gradient_gaps),
    }


def _compare(liger: Any, lora: bool) -> dict[str, Any]:
    tuning = "LoRA of rank 16 on attention and experts" if lora else "all weights"
    title = f"OLMoE-1B-7B, {BATCH[0]} x {BATCH[1]}, {tuning}"
    print(f"\n{title}: ms a step (peak GiB above the weights; gradients' gap to the stock model's)")
    gc.collect()  # frees an earlier suite's model
    stock, ids = _build(), torch.randint(SIZES["vocab_size"], BATCH, device="cuda")
    expected: list[Tensor] = []
    return {title: {name: _measure(name, stock, lora, liger, ids, expected) for name in CONTENDERS}}


def run(liger: Any, later: Later) -> dict[str, Any]:
    return _compare(liger, lora=False)


def run_lora(liger: Any, later: Later) -> dict[str, Any]:
    return _compare(liger, lora=True)
