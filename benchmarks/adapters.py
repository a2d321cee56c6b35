"""Forward and backward with PEFT's LoRA and QLoRA: fp32 adapters on bf16 weights, under autocast."""

from __future__ import annotations

import gc
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .measure import Later, elapsed, error, kernel_times, peak_bytes, require
from .models import Case, build, contender, floor_ms


class Tuning(NamedTuple):
    """One way to fine-tune with adapters."""

    name: str
    checkpointing: bool = False
    dropout: float = 0.0
    nf4: bool = False


CONTENDERS = ("eager", "torch.compile", "liger-kernel", "ours")
LORA, CHECKPOINTED = Tuning("LoRA"), Tuning("LoRA, checkpointing", checkpointing=True)
QWEN = Case("Qwen3-1.7B", (8, 384), "qwen3", 151936, 2048, 6144, 28, 16, 8, 128, True)
LLAMA = Case("Llama-3-8B", (8, 384), "llama", 128256, 4096, 14336, 32, 32, 8, 128, False)
CASES = {
    QWEN: (
        LORA,
        CHECKPOINTED,
        Tuning("LoRA, dropout 0.05", dropout=0.05),
    ),
    LLAMA: (
        LORA,
        CHECKPOINTED,
        Tuning("QLoRA, checkpointing", checkpointing=True, nf4=True),
    ),
}


def quantize(model: Any) -> None:
    """NF4 with double quantisation, as `BitsAndBytesConfig` would load it."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for parent in list(model.model.layers.modules()):
        for name, linear in parent.named_children():
            if isinstance(linear, nn.Linear):
                sizes = linear.in_features, linear.out_features
                small = Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4", device="meta")
                small.weight = Params4bit(linear.weight.data, False, quant_type="nf4", module=small)
                setattr(parent, name, small.to(linear.weight.device))
    model.is_loaded_in_4bit = True


def adapted(tuning: Tuning, model: Any) -> Any:
    """The model with LoRA of rank 16 on all seven projections. B is random, so that A has a gradient too."""
    from peft import LoraConfig, get_peft_model

    if tuning.nf4:
        quantize(model)
    if tuning.checkpointing:
        model.activation_checkpointing_enable()
    with torch.device("cuda"):
        wrapped = get_peft_model(
            model, LoraConfig(r=16, lora_dropout=tuning.dropout, target_modules="all-linear")
        )
    torch.manual_seed(1)
    for name, parameter in wrapped.named_parameters():
        if "lora_" in name:
            nn.init.normal_(parameter, std=0.01)
    return wrapped.train()


def _loss(model: Any, ids: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16):
        return model(input_ids=ids, labels=ids, use_cache=False).loss


def step_of(model: Any, parameters: list[Tensor], ids: Tensor) -> list[Any]:
    """Forward and backward. Returns the loss and the first parameter's gradient, which passes every layer."""
    loss = _loss(model, ids)
    loss.backward()
    results = [loss.detach(), parameters[0].grad]
    for parameter in parameters:  # as an optimizer does it; `model.zero_grad` would walk every module
        parameter.grad = None
    return results


def trained(model: Any) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _measure(
    name: str, case: Case, tuning: Tuning, liger: Any, ids: Tensor, expected: list[Tensor]
) -> dict[str, Any]:
    """One contender's figures. The first contender fills `expected`, and the others must agree with it."""
    with contender(name, case, liger, wrap=partial(adapted, tuning)) as model:
        step = partial(step_of, model, trained(model), ids)
        results = step()
        if not expected:
            expected += results
        loss_gap, gradient_gap = map(error, results, expected)
        # Each contender draws its own dropout masks, so with dropout the gradients agree only roughly.
        require(f"the loss on {name}", loss_gap, 1e-3)
        require(f"a gradient on {name}", gradient_gap, 5e-1 if tuning.dropout else 2e-1)
        if name == "ours" and (left := liger.report(model).left):
            require(f"the number of fusions that were left, {left},", sum(e.op == "fusions" for e in left), 0)
        ms, peak = elapsed({name: step}, rounds=1, repeats=7)[name], peak_bytes(step)
        before, loss = torch.cuda.memory_allocated(), _loss(model, ids)
        held = torch.cuda.memory_allocated() - before
        loss.backward()
        return {
            "ms": ms,
            "held_gib": held / 2**30,
            "peak_gib": peak / 2**30,
            "gradient_gap_to_eager": gradient_gap,
        }


def _profile(case: Case, liger: Any, ids: Tensor, figures: dict[str, Any]) -> None:
    """Adds our kernel times, and the floor: the frozen model's GEMMs and attention, with no recomputation."""
    gc.collect()
    model = build(case).train().requires_grad_(False)
    embeddings = model.get_input_embeddings().weight.requires_grad_(not case.tie_word_embeddings)
    model.enable_input_require_grads()
    figures["floor_ms"] = floor_ms(partial(step_of, model, [embeddings], ids))
    del model, embeddings
    with contender("ours", case, liger, wrap=partial(adapted, LORA)) as model:
        kernels = kernel_times(partial(step_of, model, trained(model), ids), 1)
    busy = sum(kernels.values())
    figures[LORA.name]["ours"].update(busy_ms=busy, kernels=dict(list(kernels.items())[:24]))
    print(f"{case.name}: floor {figures['floor_ms']:.1f} ms, our busy time with LoRA {busy:.1f} ms")


def run(liger: Any, later: Later) -> dict[str, Any]:
    print("\nA step with adapters in ms (GiB above the weights: at the end of forward, and at the peak)")
    figures: dict[str, Any] = {}
    for case, tunings in CASES.items():
        ids, of_case = (
            torch.randint(case.vocab_size, case.batch, device="cuda"),
            figures.setdefault(case.name, {}),
        )
        for tuning in tunings:
            expected: list[Tensor] = []
            # Dynamo cannot trace a stock layer into one graph under transformers' checkpointing.
            names = [name for name in CONTENDERS if not (tuning.checkpointing and name == "torch.compile")]
            found = of_case[tuning.name] = {n: _measure(n, case, tuning, liger, ids, expected) for n in names}
            cells = (
                f"{n} {f['ms']:.1f} ({f['held_gib']:.2f}, {f['peak_gib']:.2f}) " for n, f in found.items()
            )
            print(f"{case.name + ', ' + tuning.name:34}", *cells, flush=True)
        later.append(partial(_profile, case, liger, ids, of_case))
    return figures
