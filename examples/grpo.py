"""Rewards a chat model for short answers, using TRL's GRPOTrainer with liger.

make build && LOCAL_KERNELS=org/liger=build python examples/grpo.py
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
from datasets import Dataset
from kernels import get_kernel
from trl import GRPOConfig, GRPOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
args = parser.parse_args()

liger = get_kernel("org/liger", version=1, trust_remote_code=True)


def brevity(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """The reward: minus the number of characters in each answer."""
    return [-float(len(messages[0]["content"])) for messages in completions]


questions = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}]} for a in range(10) for b in range(10)
]
gpu = torch.cuda.is_available()
config = GRPOConfig(
    "out/grpo", max_steps=args.steps, per_device_train_batch_size=8, num_generations=4, learning_rate=2e-5,
    max_completion_length=24, bf16=gpu, use_cpu=not gpu, logging_steps=1, save_strategy="no", report_to=[],
)  # fmt: skip
trainer = GRPOTrainer(args.model, brevity, args=config, train_dataset=Dataset.from_list(questions))
liger.apply(trainer)  # covers the policy and TRL's head
trainer.train()
