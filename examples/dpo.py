"""Teaches a chat model to answer sums with just the number, using TRL's DPOTrainer with liger.

make build && LOCAL_KERNELS=org/liger=build python examples/dpo.py
"""

from __future__ import annotations

import argparse

import torch
from datasets import Dataset
from kernels import get_kernel
from trl import DPOConfig, DPOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
args = parser.parse_args()

liger = get_kernel("org/liger", version=1, trust_remote_code=True)

pairs = [
    {
        "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "chosen": [{"role": "assistant", "content": f"{a + b}"}],
        "rejected": [{"role": "assistant", "content": f"The sum of {a} and {b} is {a + b}."}],
    }
    for a in range(10)
    for b in range(10)
]
gpu = torch.cuda.is_available()
config = DPOConfig(
    "out/dpo", max_steps=args.steps, per_device_train_batch_size=4, learning_rate=1e-5,
    bf16=gpu, use_cpu=not gpu, logging_steps=1, save_strategy="no", report_to=[],
)  # fmt: skip
trainer = DPOTrainer(args.model, args=config, train_dataset=Dataset.from_list(pairs))
liger.apply(trainer)  # covers the policy, the reference model and TRL's head
trainer.train()
