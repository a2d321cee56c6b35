"""Small models follow the stock loss curve on real text, and end at the same weights."""

from pydoc_data.topics import topics

import pytest
import torch
from peft import LoraConfig, get_peft_model

import liger
from support import families
from support.models import quantized

STEPS = 30
MODELS = [
    "text llama",
    "text qwen3",
    "text gemma3_text",
    "text phi3",
    "text qwen3_moe",
    "image qwen2_vl",
    "text qwen3 LoRA",
    "text llama QLoRA",
]
TEXT = torch.tensor(list(topics["assignment"].encode("ascii", "ignore"))) + 32  # clear of the special ids


def train(model, template):
    """The losses, and how far each weight has moved. Momentum, since Adam magnifies a gradient's noise."""
    device = model.device
    trained = [p for p in model.parameters() if p.requires_grad]
    start = [p.detach().float().clone() for p in trained]
    optimizer = torch.optim.SGD(trained, lr=0.05, momentum=0.9)
    inputs = {name: t.to(device) if torch.is_tensor(t) else t for name, t in template.items()}
    words, curve = inputs["input_ids"] >= 40, []
    for text in TEXT.to(device).split(int(words.sum()))[:STEPS]:
        ids = inputs["input_ids"].masked_scatter(words, text)
        loss = model(**{**inputs, "input_ids": ids, "labels": ids.masked_fill(~words, -100)}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.detach())
    return torch.stack(curve), torch.cat([(p.detach() - s).flatten() for p, s in zip(trained, start)])


def build(name, device, dtype=torch.float32):
    task, model_type, *tuning = name.split()
    model = families.tiny(task, model_type).to(device, dtype)
    if tuning:
        model = quantized(model) if tuning == ["QLoRA"] else model
        model.activation_checkpointing_enable()
        torch.manual_seed(1)
        config = LoraConfig(r=16, lora_alpha=64, target_modules="all-linear", modules_to_save=["lm_head"])
        model = get_peft_model(model, config)
    return model


def on_our_ops(model):
    assert {entry.op for entry in liger.apply(model).left} <= {
        "fusions"
    }  # a vision tower's attention is called
    return model


def template_for(name):
    return families.batch_for(families.tiny(*name.split()[:2]), length=32)


@pytest.mark.parametrize("name", MODELS)
def test_in_fp32_on_the_cpu(name, reference_device):
    stock, model, template = build(name, "cpu"), on_our_ops(build(name, "cpu")), template_for(name)
    (curve, moves), (expected_curve, expected_moves) = train(model, template), train(stock, template)
    assert expected_curve[-5:].mean() < expected_curve[0] - 1
    torch.testing.assert_close(curve, expected_curve, rtol=1e-4, atol=0)
    assert (moves - expected_moves).norm() <= 1e-3 * expected_moves.norm()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.long
def test_in_bf16(name, monkeypatch, triton_device, launches):
    """On the GPU if there is one. At most twice as far from the fp32 run as the stock model in bf16 is."""
    monkeypatch.setattr("liger.core.dispatch._INTERPRET", False)
    template = template_for(name)
    truth, eager = (
        train(build(name, triton_device, dtype), template) for dtype in (torch.float32, torch.bfloat16)
    )
    ours = train(on_our_ops(build(name, triton_device, torch.bfloat16)), template)
    for mine, theirs, exact in zip(ours, eager, truth):
        assert (mine - exact).norm() <= 2 * (theirs - exact).norm()
    assert launches["norm._backward"] >= STEPS or triton_device.type == "cpu"
