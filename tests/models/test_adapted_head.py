"""LoRA on the head, a head in 4 bits and trainable tokens stay fused, and agree with PEFT."""

import copy

import pytest
import torch
import torch.nn.functional as F
from peft import IA3Config, LoraConfig, TrainableTokensConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

import liger
from support.models import SIZES, assert_same_step, batch, reason_left, small, step

FUSED = "fused_linear_cross_entropy"
ONLY_THE_HEAD = {"rms_norm": False, "rope": False, "swiglu": False, "fusions": False}


def in_4_bits(model):
    from bitsandbytes.nn import Linear4bit, Params4bit

    weight = model.requires_grad_(False).lm_head.weight.data
    head = Linear4bit(*weight.shape[::-1], False, weight.dtype, quant_type="nf4", device="meta")
    head.weight = Params4bit(weight, False, quant_type="nf4", module=head)
    head.compute_type_is_set = True
    model.lm_head, model.is_loaded_in_4bit = head.to(weight.device), True
    return model


def lora(*targets, **options):
    return LoraConfig(r=3, target_modules=["q_proj", *targets], init_lora_weights=False, **options)


#: PEFT's config, whether the embeddings are tied, and whether the head is in 4 bits.
HEADS = {
    "LoRA": (lora("lm_head"), False, False),
    "LoRA with dropout and a bias": (lora("lm_head", lora_dropout=0.3, lora_bias=True), False, False),
    "4 bits": (lora(), False, True),
    "LoRA on 4 bits": (lora("lm_head"), False, True),
    "trainable tokens": (lora(trainable_token_indices=[5, 90, 17]), True, False),
    "only trainable tokens": (TrainableTokensConfig(token_indices=[5, 90]), True, False),
}


def adapted(model, name):
    config, _, quantised = HEADS[name]
    torch.manual_seed(3)
    model = get_peft_model(in_4_bits(model) if quantised else model, copy.deepcopy(config))
    with torch.no_grad():
        for path, parameter in model.named_parameters():
            if "trainable_tokens_delta" in path:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def both(name, device, order="after", **switches):
    stock = small(
        "gemma2", device, num_hidden_layers=1, tie_word_embeddings=HEADS[name][1], final_logit_softcapping=4.0
    )
    model = copy.deepcopy(stock)
    if order == "before":
        liger.apply(model, **ONLY_THE_HEAD, **switches)
    stock, model = adapted(stock, name), adapted(model, name)
    if order == "after":
        assert FUSED in [entry.op for entry in liger.apply(model, **ONLY_THE_HEAD, **switches).swapped]
    return stock, model


def seeded_step(model):
    torch.manual_seed(1)
    return step(model)


@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|lora_bias|tie_word_embeddings)")
@pytest.mark.parametrize(("order", "any_loss"), [("after", False), ("before", False), ("before", True)])
@pytest.mark.parametrize("name", HEADS)
def test_it_trains_as_peft_does(name, order, any_loss, reference_device, built_logits):
    stock, model = both(name, reference_device, order, any_loss=any_loss)
    assert_same_step(seeded_step(model), seeded_step(stock))
    assert (built_logits, reason_left(model, FUSED)) == ([], None)
    ours, theirs = ((torch.manual_seed(1), m(**batch("cpu")).logits)[1] for m in (model, stock))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["LoRA on 4 bits", "trainable tokens"])
def test_on_the_kernels_under_autocast(name, triton_device, built_logits):
    stock, model = both(name, triton_device)
    exact = step(stock)
    with torch.autocast(triton_device.type, torch.bfloat16):
        ours, theirs = step(model), step(stock)
    assert built_logits == []
    for key, value in exact.items():
        assert (ours[key] - value).norm() <= 1.5 * (theirs[key] - value).norm() + 2**-7 * value.norm(), key


def test_the_frozen_weight_gets_no_gradient(reference_device):
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if torch.is_tensor(result) and not function.is_view:
                seen.add(tuple(result.shape))
            return result

    seen, model = set(), both("LoRA", reference_device)[1]
    with Shapes():
        step(model)
    assert (SIZES["vocab_size"], 3) in seen
    assert (SIZES["vocab_size"], SIZES["hidden_size"]) not in seen


@pytest.mark.parametrize("name", ["LoRA", "trainable tokens"])
def test_disabled_merged_and_unloaded(name, reference_device, built_logits):
    def losses(model):
        found = [model(**batch("cpu")).loss]
        with model.disable_adapter():
            found.append(model(**batch("cpu")).loss)
        return [*found, model.merge_and_unload()(**batch("cpu")).loss]

    stock, model = both(name, reference_device, "before")
    torch.testing.assert_close(losses(model), losses(stock))
    assert built_logits == []


def test_a_loss_while_the_adapter_is_disabled_still_trains_it(reference_device):
    def gradients(model):
        inputs = batch("cpu")
        logits = model(input_ids=inputs["input_ids"]).logits
        with model.disable_adapter():  # this freezes it
            loss = F.cross_entropy(logits.flatten(0, 1), inputs["labels"].flatten())
        loss.backward()
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    stock, model = both("LoRA", reference_device, any_loss=True)
    assert_same_step(gradients(model), gradients(stock))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lora("lm_head", use_dora=True), "its head is a variant of LoRA"),
        (IA3Config(target_modules=["lm_head"], feedforward_modules=[]), "its head is a peft.tuners.ia3"),
    ],
    ids=["DoRA", "IA3"],
)
def test_another_kind_of_adapter_is_called(config, reason, reference_device):
    stock = get_peft_model(small("llama", num_hidden_layers=1), config)
    model = copy.deepcopy(stock)
    left = {entry.op: entry.reason for entry in liger.apply(model, **ONLY_THE_HEAD).left}
    assert reason in left[FUSED]
    assert_same_step(step(model), step(stock))
