"""Trains on short batches with the whole step (forward, backward and optimizer) in one CUDA graph.

make build && LOCAL_KERNELS=org/liger=build python examples/cuda_graph.py
"""

from __future__ import annotations

import argparse
import inspect
import time

import torch
from kernels import get_kernel
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--length", type=int, default=512)
parser.add_argument("--learning-rate", type=float, default=1e-4)
args = parser.parse_args()
if not torch.cuda.is_available():
    parser.exit(1, "A CUDA graph needs a CUDA device, and this machine has none.\n")

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).cuda().train()
liger = get_kernel("org/liger", version=1, trust_remote_code=True)
liger.apply(model)  # without `unpad` and `cuda_graphs`, so the step has no host sync
optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, capturable=True, fused=True)

# The training text is a source file of Python's, so there is nothing to download.
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(inspect.getsource(argparse)).input_ids).cuda()
batches = tokens.unfold(0, args.length, args.length)

ids = batches[:1].clone()  # the graph's static input: each batch is copied into it


def step() -> torch.Tensor:
    optimizer.zero_grad()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    return loss.detach()


# A warm-up step compiles the kernels and allocates the optimizer's state. Neither may happen in a capture.
side_stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
side_stream.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side_stream):
    step()
with torch.cuda.graph(graph, stream=side_stream):
    loss = step()

start = time.perf_counter()
for i in range(args.steps):
    ids.copy_(batches[i % len(batches)])
    graph.replay()
    print(f"step {i} loss {loss.item():.3f}")
print(f"{(time.perf_counter() - start) / args.steps * 1e3:.1f} ms a step")
