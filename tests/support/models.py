"""Small transformers models, and one training step of them."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}

#: What every trainer in the tests is given: plain steps, each logged, and nothing written.
TRAINING = {
    "per_device_train_batch_size": 2,
    "optim": "sgd",
    "learning_rate": 0.1,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


def small(model_type, device="cpu", dtype=torch.float32, **changes):
    """A small model in training mode. Norm weights are random: their initial values hide a wrong offset."""
    config = transformers.AutoConfig.for_model(model_type, **{**SIZES, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.3 * torch.randn_like(parameter)
    return model.to(device, dtype).train()


def tokenizer():
    """A character-level tokenizer with a chat template."""
    special = ["<pad>", "<s>", "</s>"]
    pieces = [*special, *map(chr, range(32, 32 + SIZES["vocab_size"] - len(special)))]
    characters = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    characters.decoder = decoders.Fuse()
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters,
        pad_token="<pad>",
        eos_token="</s>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )


def pair(*args, **kwargs):
    """A stock model, and a copy to change."""
    stock = small(*args, **kwargs)
    return stock, copy.deepcopy(stock)


def batch(device, length=6):
    """Two sequences whose positions differ, with some labels ignored."""
    ids = torch.randint(3, SIZES["vocab_size"], (2, length), generator=torch.Generator().manual_seed(2))
    labels = ids.clone()
    labels[0, :3] = -100
    positions = torch.arange(length) + torch.tensor([[0], [5]])
    inputs = {
        "input_ids": ids,
        "labels": labels,
        "position_ids": positions,
        "attention_mask": torch.ones_like(ids),
    }
    return {name: t.to(device) for name, t in inputs.items()}


def step(model, inputs=None, call=None):
    """Forward and backward. Returns the loss and every gradient, by name."""
    model.zero_grad()
    inputs = inputs or batch(next(model.parameters()).device)
    loss = (model if call is None else call)(**inputs, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach(), **{n: p.grad for n, p in model.named_parameters() if p.grad is not None}}


def assert_same_step(ours, stock):
    """Asserts that two results of `step` on fp32 models agree to a relative error of 2e-5."""
    assert ours.keys() == stock.keys()
    for name, expected in stock.items():
        assert (ours[name] - expected).norm() <= 2e-5 * expected.norm() + 1e-8, name


def forward_launches(launches):
    """(norms, rotations, activations, losses) that ran on Triton in a forward pass of an fp32 model."""
    names = ("norm._forward", "rope._rope", "glu._glu", "cross_entropy._statistics")
    return tuple(launches[name] for name in names)


def count_launches(model, launches):
    launches.clear()
    with torch.no_grad():
        model(**batch(next(model.parameters()).device))
    return forward_launches(launches)


def assert_planned(model, called=()):
    """Asserts that the last step ran planned layers, which called only the children in `called`."""
    import liger

    report = liger.report(model)
    assert any(entry.op == "fusions" for entry in report.swapped), report
    assert {entry.name.rpartition(".")[2] for entry in report.left if entry.op == "fusions"} == {*called}, (
        report
    )


def quantized(model, kind="nf4"):
    """The layers' projections in 4 bits with double quantisation, as `BitsAndBytesConfig` would load them."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for parent in list(model.get_decoder().layers.modules()):
        for name, linear in parent.named_children():
            if type(linear) is torch.nn.Linear:
                weight, sizes = linear.weight.data, (linear.in_features, linear.out_features)
                packed = Linear4bit(*sizes, False, weight.dtype, quant_type=kind, device="meta")
                packed.weight = Params4bit(weight, False, quant_type=kind, module=packed)
                packed.bias = linear.bias
                setattr(parent, name, packed.to(weight.device))
    model.is_loaded_in_4bit = True
    return model


def padded_batch(device, lengths=(9, 4, 7), side="right", seed=2):
    """A padded batch. Each sequence's first two labels are ignored, so none is predicted from padding."""
    ids = torch.randint(
        3, SIZES["vocab_size"], (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed)
    )
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask if side == "right" else mask.flip(1)
    labels = ids.masked_fill(~mask | (mask.cumsum(1) <= 2), -100)
    inputs = {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}
    return {name: t.to(device) for name, t in inputs.items()}


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False, **options))


def reason_left(model, op):
    """Why that switch did not run in the last step; None if it did."""
    import liger

    report = liger.report(model)
    (reason,) = {entry.reason for entry in report.swapped + report.left if entry.op == op}
    return reason
