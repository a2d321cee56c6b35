"""TRL's real trainers on small models, with a tokenizer of single characters."""

import trl
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, set_seed

from support.models import TRAINING, small, tokenizer

WORDS = ["a", "head", "of", "no", "size", "is", "all", "ok"]
PROMPTS = [{"prompt": f"{word}:"} for word in WORDS]
DATA = {
    "SFT": [{**row, "completion": WORDS[i - 1]} for i, row in enumerate(PROMPTS)],
    "DPO": [{**row, "chosen": WORDS[i - 1], "rejected": WORDS[i - 2]} for i, row in enumerate(PROMPTS)],
    "KTO": [{**row, "completion": WORDS[i - 1], "label": i % 3 > 0} for i, row in enumerate(PROMPTS)],
    "Reward": [{**row, "chosen": WORDS[i - 1], "rejected": WORDS[i - 2]} for i, row in enumerate(PROMPTS)],
    "GRPO": PROMPTS,
    "Distillation": PROMPTS,
}


def letters(completions, **_):
    """A reward function: the number of letters in each completion."""
    return [float(sum(map(str.isalpha, text))) for text in completions]


def trainer(kind, folder, device, model_type="llama", prepare=None, parts=None, **options):
    """A seeded `trl.{kind}Trainer`. `prepare` gets the policy first, and `parts` go to the constructor."""
    set_seed(0)
    small(model_type).save_pretrained(folder / "policy")
    model = type(small(model_type)).from_pretrained(folder / "policy").to(device)
    if kind == "Reward":
        model = AutoModelForSequenceClassification.from_pretrained(folder / "policy", num_labels=1).to(device)
    other = small(model_type, device, **{"hidden_size": 48} if kind == "Distillation" else {})
    if prepare is not None:
        prepare(model)
    defaults = {
        **TRAINING,
        "max_steps": 2,
        "use_cpu": device.type == "cpu",
        "bf16": False,
    }
    config_class = getattr(trl, f"{kind}Config")
    if hasattr(config_class, "pad_to_multiple_of"):  # not in each config of an older TRL
        defaults["pad_to_multiple_of"] = None
    own, extras = {
        "DPO": ({}, {"ref_model": other}),
        "KTO": ({}, {"ref_model": other}),
        "GRPO": ({"num_generations": 2, "max_completion_length": 5}, {"reward_funcs": letters}),
        "Distillation": ({"max_completion_length": 5}, {"teacher_model": other}),
    }.get(kind, ({}, {}))
    config = config_class(str(folder), **{**defaults, **own, **options})
    return getattr(trl, f"{kind}Trainer")(
        model, args=config, train_dataset=Dataset.from_list(DATA[kind]), processing_class=tokenizer(),
        **{**extras, **(parts or {})},
    )  # fmt: skip


def train(trainer):
    """Trains, and returns each step's logged metrics without the timings."""
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [{k: v for k, v in entry.items() if "time" not in k and "per_s" not in k} for entry in steps]
