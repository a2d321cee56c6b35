"""Token statistics, GRPO and DPO through the head, in bf16, against their bare GEMMs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .head import DISTILLATION_SHAPE, logits_of, make_inputs
from .measure import Later, elapsed, error, kernel_times, noise, peak_bytes, require

SEQUENCES = 8

Loss = Callable[[Tensor, Tensor], Tensor]  # of x and the weight
Head = Callable[
    [Tensor, Tensor, Tensor, bool], Any
]  # of those, the target and `entropy`; gives logp and that


class Case(NamedTuple):
    gemms: int  # with 1 nothing takes a gradient, and with 2 only x; the fourth is a reference's
    losses: dict[str, Loss]


def _eager(x: Tensor, weight: Tensor, target: Tensor, entropy: bool) -> Any:
    logp = logits_of(x, weight).log_softmax(-1)
    return logp.gather(1, target[:, None])[:, 0], -(logp.exp() * logp).sum(1) if entropy else None


def _trl(x: Tensor, weight: Tensor, target: Tensor, entropy: bool) -> Any:
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE, _ChunkedLogProbFunction

    outputs = ("entropy",) if entropy else ()
    return _ChunkedLogProbFunction.apply(
        x, weight, None, target, 1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, outputs, None, None
    )[:2]


def _cases(liger: Any, x: Tensor, weight: Tensor, target: Tensor) -> dict[str, Case]:
    from liger_kernel import chunked_loss as peer

    def ours(x: Tensor, weight: Tensor, target: Tensor, entropy: bool) -> Any:
        stats = liger.functional.token_stats(x, weight, target, stats=("entropy",) if entropy else ())
        return stats.logp, stats.entropy

    def batched(t: Tensor) -> Tensor:
        return t.unflatten(0, (SEQUENCES, -1))

    ref_x, ref_weight = x + noise(*x.shape, scale=0.02), weight.clone()
    old = _eager(x, weight, target, False)[0]
    old[::10] -= 1  # some are clipped, and none is so near the bound that rounding decides
    advantages, mask = torch.linspace(-1, 2, SEQUENCES, device=x.device), torch.ones_like(batched(target))

    def statistics(head: Head, entropy: bool, x: Tensor, weight: Tensor) -> Tensor:
        logp, h = head(x, weight, target, entropy)
        return -(logp if h is None else logp + 0.1 * h).mean()

    def grpo(head: Head, x: Tensor, weight: Tensor) -> Tensor:
        gap, a = batched(old - head(x, weight, target, False)[0]), advantages[:, None]
        ratio = (-gap).exp()
        return (0.04 * (gap.expm1() - gap) - torch.minimum(ratio * a, ratio.clamp(0.8, 1.2) * a)).mean()

    def grpo_module(module: Any, x: Tensor, weight: Tensor) -> Tensor:
        logps = batched(old)
        return module(batched(x), weight, batched(target), mask, advantages, None, logps, logps)[0]

    def dpo(head: Head, x: Tensor, weight: Tensor) -> Tensor:
        ratios = head(x, weight, target, False)[0] - head(ref_x, ref_weight, target, False)[0]
        return -F.logsigmoid(0.01 * torch.sub(*batched(ratios).sum(1).chunk(2))).mean()

    def dpo_module(module: Any, x: Tensor, weight: Tensor) -> Tensor:
        return module(weight, batched(x), batched(target), None, batched(ref_x), ref_weight)[0]

    peers, homes = {"eager": _eager, "trl": _trl}, {"liger-kernel": peer, "ours": liger.nn}
    with_entropy, logp = (
        {name: partial(statistics, head, entropy) for name, head in {**peers, "ours": ours}.items()}
        for entropy in (True, False)
    )
    grpos = {name: partial(grpo, head) for name, head in peers.items()}
    grpos.update(
        {name: partial(grpo_module, home.LigerFusedLinearGRPOLoss()) for name, home in homes.items()}
    )
    grpos["ours, logits kept"] = partial(
        grpo_module, liger.nn.LigerFusedLinearGRPOLoss(scratch_bytes=3 << 30)
    )
    dpos = {name: partial(dpo, head) for name, head in peers.items()}
    dpos.update(
        {name: partial(dpo_module, home.LigerFusedLinearDPOLoss(beta=0.01)) for name, home in homes.items()}
    )
    return {
        "log-probabilities and entropy, no gradient": Case(1, dict(with_entropy)),
        "log-probabilities and entropy": Case(3, dict(with_entropy)),
        "log-probabilities, frozen head": Case(2, dict(logp)),
        "GRPO": Case(3, dict(grpos)),
        "DPO with a reference head": Case(4, dict(dpos)),
    }


def _step(loss: Loss, x: Tensor, weight: Tensor, gemms: int) -> tuple[Tensor, ...]:
    x, weight = x.detach().requires_grad_(gemms > 1), weight.detach().requires_grad_(gemms > 2)
    value = loss(x, weight)
    return value.detach(), *(torch.autograd.grad(value, (x, weight)[: gemms - 1]) if gemms > 1 else ())


def _measure(title: str, case: Case, x: Tensor, weight: Tensor, later: Later) -> dict[str, Any]:
    works = {name: partial(_step, loss, x, weight, case.gemms) for name, loss in case.losses.items()}
    truth = [t.float() for t in _step(case.losses["eager"], x.float(), weight.float(), case.gemms)]
    gradient_bytes = sum(t.nbytes for t in (x, weight)[: case.gemms - 1])
    figures: dict[str, Any] = {}
    for name, work in works.items():
        worst = max(map(error, work(), truth))
        require(f"{title}, {name},", worst, 1e-1)
        figures[name] = {"error": worst, "scratch_mib": (peak_bytes(work) - gradient_bytes) / 2**20}

    g = noise(len(x), len(weight)).softmax(-1)
    products = [(x, weight.T), (g, weight), (g.T, x), (x, weight.T)][: case.gemms]
    times = elapsed({**works, "gemms": lambda: [a @ b for a, b in products]}, rounds=3, repeats=3)
    print(f"{title}: {case.gemms} GEMMs in {times['gemms']:.1f} ms")
    for name, f in figures.items():
        f.update(ms=times[name], over_gemms=times[name] / times["gemms"])
        print(f"  {name:20} {f['over_gemms']:5.2f} ({f['scratch_mib']:.0f}; {f['error']:.1e})", flush=True)
    later.append(
        lambda: figures["ours"].update(kernels=dict(list(kernel_times(works["ours"], 3).items())[:10]))
    )
    return {"gemms_ms": times["gemms"], "contenders": figures}


def run(liger: Any, later: Later) -> dict[str, Any]:
    print(
        f"\nPost-training at {DISTILLATION_SHAPE}: time over the bare GEMMs (scratch in MiB; error from fp32)"
    )
    x, weight, target = (t.detach() for t in make_inputs(DISTILLATION_SHAPE, teacher=False))
    return {
        title: _measure(title, case, x, weight, later)
        for title, case in _cases(liger, x, weight, target).items()
    }
