"""Distils a teacher into a student with the same tokenizer. The loss never materialises the full logits.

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
parser.add_argument("--top-k", type=int, help="store the teacher's top k log-probabilities for each token")
args = parser.parse_args()

liger = get_kernel("org/liger", version=1, trust_remote_code=True)
device = "cuda" if torch.cuda.is_available() else "cpu"
teacher, student = (
    AutoModelForCausalLM.from_pretrained(name).to(device) for name in (args.teacher, args.student)
)
teacher.requires_grad_(False)  # the fused loss raises an error if the teacher requires gradients
for model in (teacher, student):
    liger.apply(model)

# The training text is Python's manual, cut into batches of 4 sequences.
text = "\n".join(pydoc_data.topics.topics.values())
tokenizer = AutoTokenizer.from_pretrained(args.student)
ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"], device=device)
sequences = ids.unfold(0, args.length, args.length)
torch.manual_seed(0)
held_out, *batches = sequences[torch.randperm(len(sequences))].split(4)[: args.steps + 1]


def full_kl(batch: torch.Tensor) -> torch.Tensor:
    """KL(teacher ‖ student) over the whole vocabulary, from both models' last hidden states."""
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        x = student.base_model(batch, use_cache=False).last_hidden_state
        teacher_x = teacher.base_model(batch, use_cache=False).last_hidden_state
        return liger.functional.linear_kl_div(x, student.lm_head.weight, teacher_x, teacher.lm_head.weight)


def teacher_top_k(batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What an inference server would return: each token's top k classes, and their log-probabilities."""
    logp, classes = teacher(batch, use_cache=False).logits.float().log_softmax(-1).topk(args.top_k)
    return classes, logp


def top_k_kl(batch: torch.Tensor, classes: torch.Tensor, logp: torch.Tensor) -> torch.Tensor:
    """KL(teacher ‖ student) over the stored classes. `tail` lumps all other classes into one more."""
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        x = student.base_model(batch, use_cache=False).last_hidden_state
        return liger.functional.linear_topk_kl_div(x, student.lm_head.weight, classes, logp, tail=True)


stored = [teacher_top_k(batch) for batch in batches] if args.top_k else None
with torch.no_grad():
    print(f"held-out KL before: {full_kl(held_out):.4f}")
optimizer = torch.optim.AdamW(student.parameters(), 5e-5)
for step, batch in enumerate(batches, 1):
    loss = top_k_kl(batch, *stored[step - 1]) if stored else full_kl(batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step:3}  KL {loss.item():.4f}")
with torch.no_grad():
    print(f"held-out KL after: {full_kl(held_out):.4f}")
