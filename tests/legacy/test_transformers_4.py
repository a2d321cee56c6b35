"""`apply` on the libraries that frameworks pin: the stock results, on our ops or with a reason."""

import contextlib
import copy

import pytest
import torch
import transformers
from peft import LoraConfig

import liger
from support import models
from support.models import assert_planned, assert_same_step, padded_batch, reason_left, step
from support.trl_runs import train, trainer

pytestmark = pytest.mark.every_case
FUSED = "fused_linear_cross_entropy"
NO_SEAM = "has no fused head that ours can replace"


def test_a_step_runs_on_triton(triton_device, launches):
    stock, ours = models.pair("qwen3", triton_device)
    liger.apply(ours)
    assert_same_step(step(ours), step(stock))
    assert_planned(ours)
    assert reason_left(ours, FUSED) is None
    assert launches["glu._glu"] >= 2


@pytest.mark.parametrize(
    ("family", "reentrant"), [("llama", True), ("gemma2", False), ("phi3", True), ("mixtral", False)]
)
def test_a_padded_step_with_checkpointing(family, reentrant, reference_device):
    stock, ours = models.pair(family)
    for model in (stock, ours):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    liger.apply(ours, unpad=True)
    inputs = padded_batch(reference_device)
    assert_same_step(step(ours, inputs), step(stock, inputs))
    assert_planned(ours)
    assert (reason_left(ours, FUSED), reason_left(ours, "unpad")) == (None, None)


@pytest.mark.parametrize("quantized", [False, True], ids=["lora", "qlora"])
def test_adapters_are_planned(quantized, reference_device):
    stock = models.small("llama", hidden_size=64, intermediate_size=128, head_dim=16)
    stock = models.with_lora(models.quantized(stock) if quantized else stock).train()
    expected = {name: value.clone() for name, value in step(stock).items()}
    liger.apply(stock)
    assert_same_step(step(stock), expected)
    assert_planned(stock)


def test_llama4s_experts_with_lora(reference_device):
    stock = models.small("llama4_text", num_local_experts=4, intermediate_size_mlp=48, num_hidden_layers=1)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    stock.add_adapter(LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False))
    expected = {name: value.clone() for name, value in step(stock).items()}
    liger.apply(stock)
    assert_same_step(step(stock), expected)
    assert reason_left(stock, "experts") is None
    assert "Llama4TextMoe" in {entry.kind for entry in liger.report(stock).swapped}


def test_a_routers_loss_keeps_the_padding_in_every_step(reference_device):
    """transformers 4 wraps a module's `forward` for each call that collects its outputs."""
    stock, ours = models.pair("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    liger.apply(ours, unpad=True)
    inputs = padded_batch(reference_device)
    for _ in range(70):  # more often than a module may change
        found = step(ours, inputs)
    assert_same_step(found, step(stock, inputs))
    assert_planned(ours)
    assert "expects the padded batch" in reason_left(ours, "unpad")


def test_router_logits_that_the_layers_return(reference_device):
    sizes = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    stock, ours = models.pair("qwen2_moe", output_router_logits=True, router_aux_loss_coef=1.0, **sizes)
    liger.apply(ours, unpad=True)
    inputs = padded_batch(reference_device)
    assert_same_step(step(ours, inputs), step(stock, inputs))
    assert_planned(ours)


@pytest.mark.parametrize("name", ["hidden_states", "attentions"])
def test_collected_outputs(name, reference_device):
    stock, ours = models.pair("llama", attn_implementation="eager")
    liger.apply(ours, unpad=True)
    inputs = padded_batch(reference_device)
    real = inputs["attention_mask"].bool()
    found, expected = (model(**inputs, **{f"output_{name}": True})[name] for model in (ours, stock))
    for pair in zip(found, expected, strict=True):
        torch.testing.assert_close(*(x.movedim(-2, 1)[real] for x in pair), rtol=1e-4, atol=1e-4)
    assert_same_step(step(ours, inputs), step(stock, inputs))
    assert_planned(ours)


def assert_same_run(ours, stock):
    runs = []
    for each in (ours, stock):
        transformers.set_seed(0)
        runs.append(train(each))
    assert runs[0] == [pytest.approx(entry, rel=2e-4, abs=2e-4, nan_ok=True) for entry in runs[1]]
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=1e-4, atol=2e-5)


def test_transformers_trainer(tmp_path, reference_device):
    encode = models.tokenizer()
    data = [encode("abcdefghij"[: 2 + i]) for i in range(8)]
    options = {**models.TRAINING, "max_steps": 2, "gradient_accumulation_steps": 2, "use_cpu": True}
    stock, ours = (
        transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, **options),
            transformers.DataCollatorForLanguageModeling(encode, mlm=False),
            data,
        )
        for model in models.pair("qwen3")
    )
    liger.apply(ours)
    assert_same_run(ours, stock)
    assert_planned(ours)
    assert (reason_left(ours, FUSED), reason_left(ours, "unpad")) == (None, None)


@pytest.mark.parametrize(
    ("kind", "options", "unpads"),
    [
        ("SFT", {"parts": {"peft_config": LoraConfig(init_lora_weights=False)}}, True),
        ("DPO", {}, False),
        ("GRPO", {"per_device_train_batch_size": 6}, False),
        ("Reward", {}, True),
    ],
    ids=["sft", "dpo", "grpo", "reward"],
)
def test_trl_keeps_its_head_and_we_say_so(kind, options, unpads, tmp_path, reference_device):
    stock, ours = (trainer(kind, tmp_path, reference_device, **copy.deepcopy(options)) for _ in range(2))
    with contextlib.nullcontext() if kind == "Reward" else pytest.warns(UserWarning, match=NO_SEAM):
        liger.apply(ours)
    assert_same_run(ours, stock)
    assert_planned(ours)
    assert kind == "Reward" or NO_SEAM in reason_left(ours, FUSED)
    assert (reason_left(ours, "unpad") is None) == unpads
    liger.revert(ours)
    assert not any(name.startswith("_liger") for module in ours.model.modules() for name in vars(module))


def test_the_head_is_fused_where_trl_reads_no_logits(tmp_path, reference_device):
    ours = trainer("SFT", tmp_path, reference_device)
    ours.args.use_liger_kernel = True
    liger.apply(ours)
    ours.training_step(ours.model, next(iter(ours.get_train_dataloader())), torch.tensor(4))
    assert reason_left(ours, FUSED) is None


def test_kernelize_names_the_way_that_works():
    with pytest.raises(ImportError, match=r"transformers 4\.57.* call liger\.apply"):
        liger.kernelize(models.small("llama"))
