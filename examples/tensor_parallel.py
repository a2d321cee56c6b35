"""Fine-tunes a model whose layers and head are split over the ranks. No rank ever holds logits.

    make build
    LOCAL_KERNELS=org/liger=build torchrun --nproc-per-node 3 examples/tensor_parallel.py

The number of ranks has to divide the model's key heads, of which SmolLM2-135M has 3.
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
    split = DistributedConfig(tp_size=ranks)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, distributed_config=split)
    report = liger.apply(model.train())
    leads = dist.get_rank() == 0
    if leads:
        print(report)

    # Every rank works on the same tokens. They are from Python's own manual.
    text = "\n".join(topics.values())[: 8 * args.steps * args.length]
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids
    # Only some weights are split, and `foreach` cannot mix the two kinds.
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, foreach=False)
    for step, ids in enumerate(tokens.to(model.device).split(args.length, 1)[: args.steps], 1):
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if leads:
            print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
