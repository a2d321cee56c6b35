"""Distils one model into another that shares its tokenizer, without the logits of either.

With `--top-k 64` the student learns from the teacher's stored log-probabilities, as an inference server
returns them, and the teacher is not needed during training.

make build && LOCAL_KERNELS=org/liger=build python examples/distil.py
"""

from __future__ import annotations

import argparse
import pydoc_data.topics

import torch
from kernels import get_kernel
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--teacher", default="openai-community/gpt2")
parser.add_argument("--student", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=128)
parser.add_argument("--top-k", type=int, help="store this many of the teacher's log-probabilities a token")
args = parser.parse_args()

liger = get_kernel("org/liger", version=1, trust_remote_code=True)
device = "cuda" if torch.cuda.is_available() else "cpu"
teacher, student = (
    AutoModelForCausalLM.from_pretrained(name).to(device) for name in (args.teacher, args.student)
)
teacher.requires_grad_(False)  # the fused loss refuses a teacher that asks for gradients
for model in (teacher, student):
    liger.apply(model)

text = "\n".join(pydoc_data.topics.topics.values())
ids = torch.tensor(
    AutoTokenizer.from_pretrained(args.student)(text, verbose=False)["input_ids"], device=device
)
pieces = ids.unfold(0, args.length, args.length)
torch.manual_seed(0)
held_out, *batches = pieces[torch.randperm(len(pieces))].split(4)[: args.steps + 1]


def divergence(batch: torch.Tensor) -> torch.Tensor:
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        x, teacher_x = (
            model.base_model(batch, use_cache=False).last_hidden_state for model in (student, teacher)
        )
        return liger.functional.linear_kl_div(x, student.lm_head.weight, teacher_x, teacher.lm_head.weight)


def top_k_of(batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Stands in for the server: each token's likeliest classes, and their log-probabilities."""
    logp, classes = teacher(batch, use_cache=False).logits.float().log_softmax(-1).topk(args.top_k)
    return classes, logp


def stored_divergence(batch: torch.Tensor, classes: torch.Tensor, logp: torch.Tensor) -> torch.Tensor:
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        x = student.base_model(batch, use_cache=False).last_hidden_state
        return liger.functional.linear_topk_kl_div(x, student.lm_head.weight, classes, logp, tail=True)


stored = [top_k_of(batch) for batch in batches] if args.top_k else None
with torch.no_grad():
    print(f"held-out KL before: {divergence(held_out):.4f}")
optimizer = torch.optim.AdamW(student.parameters(), 5e-5)
for step, batch in enumerate(batches, 1):
    loss = stored_divergence(batch, *stored[step - 1]) if stored else divergence(batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step:3}  KL {loss.item():.4f}")
with torch.no_grad():
    print(f"held-out KL after: {divergence(held_out):.4f}")
