"""Forward and backward of XLM-RoBERTa base as a masked language model, in bf16, with its dropout.

The peers have no hook into this model's loss, so the benchmark calls the head's layers and their loss itself.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from .head import peer_chunk_constant
from .measure import Later, elapsed, error, kernel_times, peak_bytes, require

BATCH, MASKED = (32, 512), 0.15
VOCABULARY = 250002
CONTENDERS = ("eager", "torch.compile", "liger-kernel tuned", "ours", "ours layer_norm=False")

Loss = Callable[[Tensor, Tensor], Tensor]  # takes the ids and the labels


def _with_head_loss(model: Any, head_loss: Callable[..., Tensor]) -> Loss:
    """The model's forward pass written out, with `head_loss` for the last projection and the loss."""

    def loss(ids: Tensor, labels: Tensor) -> Tensor:
        head = model.lm_head
        hidden = head.layer_norm(F.gelu(head.dense(model.roberta(ids).last_hidden_state)))
        return head_loss(head.decoder.weight, hidden.flatten(0, 1), labels.flatten(), head.decoder.bias)

    return loss


def _plain_loss(weight: Tensor, x: Tensor, labels: Tensor, bias: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight, bias), labels)


def _loss_of(name: str, model: Any, liger: Any) -> Loss:
    if name == "torch.compile":
        for layer in model.roberta.encoder.layer:
            layer.compile(dynamic=False)
        return _with_head_loss(model, torch.compile(_plain_loss, dynamic=False))
    if name == "liger-kernel tuned":
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as peer

        constant = peer_chunk_constant(BATCH[0] * BATCH[1], model.config.hidden_size, VOCABULARY)
        return _with_head_loss(model, lambda w, x, y, bias: peer(x, w, y, bias, chunk_mem_const=constant))
    if name.startswith("ours"):
        liger.apply(model, any_loss=True, layer_norm=name == "ours")
    return lambda ids, labels: model(input_ids=ids, labels=labels).loss


def _step(model: Any, loss_of: Loss, ids: Tensor, labels: Tensor) -> list[Tensor]:
    loss = loss_of(ids, labels)
    loss.backward()
    results = [loss.detach().float(), model.lm_head.dense.weight.grad]
    model.zero_grad()
    return results


def _measure(
    name: str, liger: Any, batch: tuple[Tensor, Tensor], expected: list[Tensor], later: Later
) -> Any:
    """One contender's figures. The first contender fills `expected`, and the others must agree with it."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.XLMRobertaConfig(vocab_size=VOCABULARY, max_position_embeddings=514)
        model = transformers.AutoModelForMaskedLM.from_config(config, dtype=torch.bfloat16)
    weights = torch.cuda.memory_allocated() - before
    step = partial(_step, model, _loss_of(name, model, liger), *batch)
    model.eval()  # compare without dropout, because the contenders draw different masks
    with torch.compiler.set_stance("force_eager"):
        results = step()
    expected += [] if expected else results
    loss_gap, gradient_gap = map(error, results, expected)
    require(f"the loss on {name}", loss_gap, 2**-7)  # the stock loss is in bf16
    require(f"a gradient on {name}", gradient_gap, 5e-2)
    model.train()
    require(f"the loss with dropout on {name}", error(step()[0], expected[0]), 2e-2)
    figures: dict[str, Any] = {
        "ms": elapsed({name: step}, 4, 9)[name],
        "peak_gib": (weights + peak_bytes(step)) / 2**30,
    }
    if name == "ours":
        figures["report"] = str(liger.report(model))
        later.append(lambda: figures.update(kernels=dict(list(kernel_times(step, 1).items())[:16])))
    return figures


def run(liger: Any, later: Later) -> dict[str, Any]:
    print("\nA masked-LM step of XLM-RoBERTa base in ms (GiB at the peak, with the weights)")
    ids = torch.randint(5, VOCABULARY, BATCH, device="cuda")
    labels = ids.masked_fill(torch.rand(BATCH, device="cuda") >= MASKED, -100)
    expected: list[Tensor] = []
    figures = {}
    for name in CONTENDERS:
        found = figures[name] = _measure(name, liger, (ids, labels), expected, later)
        print(f"{name:21} {found['ms']:6.1f} ({found['peak_gib']:.2f})", flush=True)
    return figures
