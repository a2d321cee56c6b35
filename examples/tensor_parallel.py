"""Fine-tunes a model with tensor parallelism. The LM head stays sharded, and no rank gathers the logits.

    make build
    LOCAL_KERNELS=org/liger=build torchrun --nproc-per-node 3 examples/tensor_parallel.py

The number of ranks must divide the model's number of key-value heads, which is 3 for SmolLM2-135M.
"""

from __future__ import annotations

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from kernels import get_kernel
from transformers import AutoModelForCausalLM, AutoTokenizer, DistributedConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    args = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks < 2:
        parser.error("start it with torchrun and at least two ranks")

    liger = get_kernel("org/liger", version=1, trust_remote_code=True)
    config = DistributedConfig(tp_size=ranks)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, distributed_config=config)
    report = liger.apply(model.train())
    is_main_rank = dist.get_rank() == 0
    if is_main_rank:
        print(report)

    # Under tensor parallelism every rank gets the same tokens. The text is Python's manual.
    text = "\n".join(topics.values())[: 8 * args.steps * args.length]
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids
    # Only some parameters are DTensors, and `foreach` cannot mix those with plain tensors.
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, foreach=False)
    for step, ids in enumerate(tokens.to(model.device).split(args.length, 1)[: args.steps], 1):
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if is_main_rank:
            print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
