"""Planned layers with PEFT's adapters and bitsandbytes' weights, against the stock model."""

import copy

import pytest
import torch
from peft import LNTuningConfig, LoraConfig, get_peft_model

import liger
from support.compare import assert_close
from support.models import assert_planned, assert_same_step, quantized, small, step


def config(**options):
    return LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False, **options})


def both(model, lora):
    stock = get_peft_model(model, lora)
    ours = copy.deepcopy(stock)
    liger.apply(ours)
    return stock, ours


VARIANTS = {
    "all": config(),
    "queries and values": config(target_modules=["q_proj", "v_proj"]),
    "the last projection": config(target_modules=["down_proj"]),
    "the second layer": config(target_modules=["k_proj", "up_proj"], layers_to_transform=[1]),
    "ranks that differ": config(rank_pattern={"k_proj": 3, "up_proj": 20}, alpha_pattern={"v_proj": 1}),
    "rsLoRA": config(use_rslora=True),
    "trained biases": config(bias="all", lora_bias=True),
}


@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
@pytest.mark.parametrize(("variant", "family"), [*((name, "qwen3") for name in VARIANTS), ("all", "phi3")])
def test_lora_as_peft_makes_it(variant, family, device):
    stock, model = both(small(family, device, attention_bias=True), copy.deepcopy(VARIANTS[variant]))
    assert_same_step(step(model), step(stock))
    assert_planned(model)


def test_apply_before_the_adapters_come(reference_device):
    stock = small("llama")
    liger.apply(model := copy.deepcopy(stock))
    step(model)
    wrapped = []
    for m in (model, stock):
        torch.manual_seed(5)
        wrapped.append(get_peft_model(m, config()))
    assert_same_step(*map(step, wrapped))
    assert_planned(model)


def test_adapters_that_change_between_steps(reference_device):
    stock, model = both(small("llama"), config())

    def add(m):
        torch.manual_seed(5)
        m.add_adapter("other", config(r=4, target_modules=["q_proj", "gate_proj"]))

    def write_past_autograd(m):
        for name, parameter in m.named_parameters():
            parameter.data += 0.01 * ("lora_" in name)

    for change in (
        add,
        lambda m: m.set_adapter("other"),
        write_past_autograd,
        lambda m: m.get_decoder().layers[0].self_attn.q_proj.scale_layer(3.0),
        lambda m: m.double(),
        lambda m: (m.merge_adapter(), m.enable_input_require_grads()),
        lambda m: m.unmerge_adapter(),
        lambda m: m.base_model.disable_adapter_layers(),
        lambda m: m.base_model.enable_adapter_layers(),
        lambda m: m.set_adapter("default"),
    ):
        for m in (stock, model):
            change(m)
        for _ in range(2):  # the second finds the layers unchanged
            assert_same_step(step(model), step(stock))
        assert_planned(model)


def several(model):
    torch.manual_seed(5)
    model.add_adapter("other", config(target_modules=["v_proj"]))
    model.base_model.set_adapter(["default", "other"])


@pytest.mark.parametrize(
    ("lora", "change", "called", "reason"),
    [
        (
            config(use_dora=True, target_modules=["up_proj"]),
            lambda m: None,
            "mlp",
            "its up_proj is a variant of LoRA",
        ),
        (config(), several, "self_attn", "its v_proj has several active adapters"),
    ],
    ids=["DoRA", "several"],
)
def test_anything_else_is_called_and_reported(lora, change, called, reason, reference_device):
    stock, model = both(small("llama"), lora)
    for m in (stock, model):
        change(m)
    assert_same_step(step(model), step(stock))
    assert_planned(model, [called])
    assert all(reason in entry.reason for entry in liger.report(model).left if entry.op == "fusions")


SETUPS = {
    "fp32 adapters": (torch.bfloat16, None, None),
    "fp32 adapters under autocast": (torch.bfloat16, None, torch.bfloat16),
    "bf16 adapters": (torch.bfloat16, torch.bfloat16, None),
    "fp32 weights under autocast": (torch.float32, None, torch.bfloat16),
    "fp16 with a loss scale": (torch.float32, None, torch.float16),
}


def flat_gradient(model, device, autocast):
    def call(**inputs):
        with torch.autocast(device.type, autocast, autocast is not None):
            output = model(**inputs)
        output.loss = 1024 * output.loss
        return output

    return torch.cat([g.flatten() for name, g in step(model, call=call).items() if name != "loss"])


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("checkpointed", [False, True], ids=["kept", "recomputed"])
def test_in_16_bits_the_error_is_no_larger_than_stocks(setup, checkpointed, device):
    weights, adapters, autocast = SETUPS[setup]
    stock = get_peft_model(small("qwen3", device, weights), config())
    stock = stock.to(adapters) if adapters else stock
    model, truth = copy.deepcopy(stock), flat_gradient(copy.deepcopy(stock).double(), device, None)
    liger.apply(model)
    if checkpointed:
        model.activation_checkpointing_enable()
    assert_close("gradients", *(flat_gradient(m, device, autocast) for m in (model, stock)), truth, 2**-7)
    assert_planned(model)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("checkpointed", [False, True], ids=["kept", "recomputed"])
def test_qlora(kind, checkpointed, device, launches):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(get_peft_model(quantized(small("qwen3", device, hidden_size=64), kind), config()))
    stock, model = models
    liger.apply(model)
    if checkpointed:
        model.activation_checkpointing_enable()
    assert_same_step(step(model), step(stock))
    assert_planned(model)
    assert not launches or any(name.startswith("dequantize.") for name in launches)


def test_an_unchanged_layer_is_not_read_again(monkeypatch, reference_device):
    _, model = both(small("qwen3"), config())
    step(model)
    monkeypatch.setattr("liger.integrations.projections.describe", None)
    step(model.train())
    assert_planned(model)


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_tuned_norms_whose_wrappers_have_no_widths(reference_device):
    stock, ours = both(small("llama"), LNTuningConfig())
    assert_same_step(step(ours), step(stock))
