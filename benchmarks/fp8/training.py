"""The accuracy studies' training loop. Weights are fp32 under autocast, so no update is rounded away."""

from __future__ import annotations

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from ..models import captured


def split(tokens: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Rows of text to train on, and every tenth row, which is held out."""
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    held_out = torch.arange(len(rows)) % 10 == 9
    return rows[~held_out], rows[held_out]


def batches_of(rows: Tensor, steps: int, batch: int, seed: int) -> Tensor:
    """Shuffled batches, of the shape (steps, batch, length). Each epoch takes every row once."""
    generator = torch.Generator().manual_seed(seed)
    epochs = [torch.randperm(len(rows), generator=generator) for _ in range(steps * batch // len(rows) + 1)]
    return rows[torch.cat(epochs)[: steps * batch]].view(steps, batch, -1)


def loss_of(model: Any, ids: Tensor, autocast: bool = True) -> Tensor:
    # transformers builds this mask only during a graph capture, which would make compiled layers recompile.
    length, mask = ids.shape[1], None
    if ids.is_cuda:
        mask = ids.new_ones((len(ids), 1, length, length), dtype=torch.bool).tril()
    with torch.autocast(ids.device.type, torch.bfloat16, autocast, cache_enabled=False):
        return model(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model: Any, batches: Tensor) -> float:
    return statistics.fmean(loss_of(model, ids).item() for ids in batches)


def train(model: Any, batches: Tensor, peak_rate: float) -> list[float]:
    """AdamW with clipping, a warm-up and a cosine decay. On a GPU each step replays one CUDA graph."""
    on_gpu, steps = batches.is_cuda, len(batches)
    ids, rate = batches[0].clone(), torch.zeros((), device=batches.device)
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), fused=True, capturable=on_gpu)

    def step() -> Tensor:
        loss = loss_of(model, ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
        return loss.detach()

    run, losses = captured(step) if on_gpu else step, []  # the warm-up's learning rate is 0
    for i, batch in enumerate(batches):
        ids.copy_(batch)
        rate.fill_(peak_rate * min((i + 1) / max(1, steps // 10), (1 + math.cos(math.pi * i / steps)) / 2))
        losses.append(run().clone())
    return torch.stack(losses).tolist()
