"""Draws a whole training set-up from a seed, and builds its model and its batches.

All set-ups have the same widths, so that a GPU compiles few kernels. None has dropout, because our masks are
not the stock model's.
"""

import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from peft import IA3Config, LoHaConfig, LoraConfig, get_peft_model

from support.checkpoints import KINDS, transformers_own
from support.models import SIZES, quantized, small

_WINDOW = {"sliding_window": 5}
_MIXED_LAYERS = {**_WINDOW, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
_ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.1}

#: Model type -> changes to its config. With SDPA, each layer of these can be replayed as a CUDA graph.
DENSE = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3": {"tie_word_embeddings": True},
    "mistral": _WINDOW,
    "gemma3_text": {**_MIXED_LAYERS, "query_pre_attn_scalar": 8},
}
EXPERTS = {
    "mixtral": {"num_local_experts": 4, **_ROUTER_LOSS},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 48, "mlp_only_layers": [0]},
    "gpt_oss": {"num_local_experts": 4, **_MIXED_LAYERS, **_ROUTER_LOSS},
}
FAMILIES = {
    **DENSE,
    **EXPERTS,
    "gemma2": {**_MIXED_LAYERS, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0},
    "granite": {"residual_multiplier": 0.7, "logits_scaling": 2.0, "attention_multiplier": 0.3},
    "phi3": {},  # its plan calls its dropout modules
    "olmo2": {},
    "cohere": {"logit_scale": 0.5},
}

_ATTENTION = ["q_proj", "v_proj", "qkv_proj", "o_proj"]


def lora(**options):
    return LoraConfig(**{"target_modules": "all-linear", "lora_alpha": 4, **options}, init_lora_weights=False)


#: Adapters that a planned layer computes itself.
FUSED_ADAPTERS = {
    "none": None,
    "LoRA": lora,
    "LoRA in the model's dtype": lora,
    "rsLoRA on attention": lambda: lora(target_modules=_ATTENTION, use_rslora=True, lora_alpha=2),
    "LoRA on the head": lambda: lora(target_modules=[*_ATTENTION, "lm_head"]),
    "LoRA on the embedding": lambda: lora(target_modules=[*_ATTENTION, "embed_tokens"]),
    "modules_to_save": lambda: lora(modules_to_save=["lm_head"]),
    "trainable tokens": lambda: lora(trainable_token_indices=[5, 17, 40]),
}
ADAPTERS = {
    **FUSED_ADAPTERS,
    "DoRA": lambda: lora(target_modules=_ATTENTION, use_dora=True),
    "IA3": lambda: IA3Config(target_modules=_ATTENTION, feedforward_modules=[], init_ia3_weights=False),
    "LoHa": lambda: LoHaConfig(target_modules=_ATTENTION, init_weights=False),
    "saved norms": lambda: lora(modules_to_save=["post_attention_layernorm", "input_layernorm"]),
}


class Precision(NamedTuple):
    weights: torch.dtype
    autocast: torch.dtype | None = None

    @property
    def eps(self):
        return torch.finfo(self.autocast or self.weights).eps


PRECISIONS = {
    "fp32": Precision(torch.float32),
    "bf16": Precision(torch.bfloat16),
    "bf16 under autocast": Precision(torch.bfloat16, torch.bfloat16),
    "fp32 under bf16 autocast": Precision(torch.float32, torch.bfloat16),
    "fp32 under fp16 autocast": Precision(torch.float32, torch.float16),
}
CHECKPOINTING = {
    "off": lambda model: model.activation_checkpointing_disable(),
    "non-reentrant": KINDS["stock"],
    "reentrant": KINDS["reentrant"],
    "every other layer": KINDS["every other layer"],
    "offloaded": transformers_own(offload=True),
}
PADDINGS = ["none", "right", "left", "packed"]
BUDGETS = [None, 0, 60_000, 200_000, float("inf"), "auto"]


class Setup(NamedTuple):
    family: str
    attention: str
    adapter: str
    quantisation: str | None
    precision: str
    checkpointing: str
    padding: str
    config_asks_for_cache: bool
    applied_before_adapter: bool
    recorded_at_call: int  # of a bound launch; the default is more than a short run would reach
    # The switches of `apply`:
    unpad: bool
    cuda_graphs: bool
    any_loss: bool
    activation_bytes: float | str | None
    scratch_bytes: int | None
    skip_ignored: bool | None

    @property
    def switches(self):
        return {name: getattr(self, name) for name in self._fields[self._fields.index("unpad") :]}

    @property
    def suits_graphs(self):
        """Whether each layer is all our own code on a GPU. Variable-length attention needs 16 bits there."""
        plain = self.family in DENSE and self.attention == "sdpa" and self.adapter in FUSED_ADAPTERS
        return plain and self.precision != "fp32" and self.unpad and self.cuda_graphs


_CHOICES = {
    "family": list(FAMILIES),
    "attention": ["sdpa", "sdpa", "eager"],
    "adapter": ["none", "none", *ADAPTERS],
    "quantisation": [None, None, None, "nf4", "fp4"],
    "precision": ["fp32"] * 7 + list(PRECISIONS),  # fp32 shows the smallest faults
    "checkpointing": ["non-reentrant", "non-reentrant", *CHECKPOINTING],
    "padding": PADDINGS,
    "config_asks_for_cache": [False, True],
    "applied_before_adapter": [False, True],
    "recorded_at_call": [1, 2, 12],
    "unpad": [False, True, True],
    "cuda_graphs": [False, True],
    "any_loss": [False, True],
    "activation_bytes": BUDGETS,
    "scratch_bytes": [None, 1 << 14],
    "skip_ignored": [None, False, True],
}
_CHOICES_FOR_GRAPHS = {
    **_CHOICES,
    "family": list(DENSE),
    "attention": ["sdpa"],
    "adapter": ["none", *FUSED_ADAPTERS],
    "precision": ["bf16", *(name for name in PRECISIONS if name != "fp32")],
    "unpad": [True],
    "cuda_graphs": [True],
}


def dealt(name, options, number):
    """Deals from shuffled decks, so that `len(options)` numbers in a row get every option."""
    deck, position = divmod(number, len(options))
    return random.Random(f"{name} {deck}").sample(options, len(options))[position]


def draw(seed):
    """Every third seed suits CUDA graphs."""
    thirds, rest = divmod(seed, 3)
    choices, number = (_CHOICES_FOR_GRAPHS, thirds) if rest == 2 else (_CHOICES, 2 * thirds + rest)
    setup = Setup(**{name: dealt(name, options, number) for name, options in choices.items()})
    if setup.family in ("gemma2", "gpt_oss"):  # SDPA has no softcap and no sinks
        setup = setup._replace(attention="eager")
    if setup.adapter in ("none", "LoHa", "IA3"):  # the stock model does not train in 4 bits with these
        setup = setup._replace(quantisation=None)
    return setup


def base_model(setup, device):
    changes = dict(FAMILIES[setup.family])
    if setup.family in EXPERTS:
        # Rounding to 16 bits would change which experts are the top two, and with that whole gradients.
        changes["num_experts_per_tok"] = 2 if setup.precision == "fp32" else 4
    model = small(
        setup.family, device, hidden_size=64, num_hidden_layers=3, initializer_range=0.08,
        attn_implementation=setup.attention, use_cache=setup.config_asks_for_cache, **changes,
    ).to(PRECISIONS[setup.precision].weights)  # fmt: skip
    if setup.quantisation:
        for module in quantized(model, setup.quantisation).modules():
            # bitsandbytes would repack a weight for inference on some CPUs, after which it cannot train.
            vars(module).update(
                {"support_avx512bf16_for_cpu": False} if hasattr(module, "quant_state") else {}
            )
    return model


def with_adapter(model, adapter):
    if ADAPTERS[adapter] is None:
        return model
    return get_peft_model(model, ADAPTERS[adapter](), autocast_adapter_dtype="model's dtype" not in adapter)


def draw_batch(rng, padding, device):
    """Most batches fit one bucket of 64 tokens, and so share their CUDA graphs. Some need a larger one."""
    rows, length = rng.choice([(1, 9), (2, 9), (3, 9), (3, 9), (2, 16), (2, 16), (3, 40)])
    rows = max(rows, 2) if padding in ("left", "right") else rows
    ids = torch.tensor([[rng.randrange(3, SIZES["vocab_size"]) for _ in range(length)] for _ in range(rows)])
    columns, inputs = torch.arange(length).expand(rows, -1), {}
    if padding == "packed":
        starts = torch.tensor([[rng.randrange(3, length - 2)] for _ in range(rows)])
        positions = inputs["position_ids"] = torch.where(columns < starts, columns, columns - starts)
    elif padding == "none":
        positions = columns
    else:
        lengths = torch.tensor(
            rng.sample([length, *(rng.randrange(3, length) for _ in range(rows - 1))], rows)
        )
        real = columns < lengths[:, None]
        real = real if padding == "right" else real.flip(1)
        ids, inputs["attention_mask"], positions = ids * real, real.long(), real.cumsum(1) * real - 1
        if rng.random() < 0.3:
            inputs["position_ids"] = positions.clamp(min=0)
    labels = ids.masked_fill(positions < 2, -100)  # a prompt of two tokens
    if rows > 1 and rng.random() < 0.2:  # a sequence that was cut off before its answer
        labels[rng.randrange(rows)] = -100
    inputs.update(input_ids=ids, labels=labels)
    return {name: t.to(device) for name, t in inputs.items()}


def real_positions(inputs):
    return inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()


def next_tokens(inputs):
    return F.pad(inputs["labels"][:, 1:], (0, 1), value=-100)
