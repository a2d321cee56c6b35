"""The fused losses of fine-tuning and post-training, in bf16, against their GEMMs alone."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .head import DISTILLATION_SHAPE, cross_entropy, logits_of, make_inputs, peer_chunk_constant, pytorchs_own
from .measure import Later, elapsed, error, kernel_times, noise, peak_bytes, require

SEQUENCES, RANK, TOP_K = 8, 16, 64

#: Takes x, the weight and any adapter. Returns the loss, or a tuple of the loss and its metrics.
Loss = Callable[..., Any]
#: Takes x, the weight, the target and whether to compute the entropy. Returns (logp, entropy or None).
Head = Callable[[Tensor, Tensor, Tensor, bool], Any]


class Case(NamedTuple):
    #: How many of these GEMMs the loss needs: the logits, dX, dW, and a reference model's logits.
    gemms: int
    losses: dict[str, Loss]
    adapter: tuple[Tensor, ...] = ()  # LoRA's A and B, which get gradients too


def _eager_logp(x: Tensor, weight: Tensor, target: Tensor, entropy: bool) -> Any:
    logp = logits_of(x, weight).log_softmax(-1)
    return logp.gather(1, target[:, None])[:, 0], -(logp.exp() * logp).sum(1) if entropy else None


def _trls_head(
    x: Tensor, weight: Tensor, target: Tensor, outputs: tuple[str, ...], score_ids: Tensor | None = None
) -> Any:
    """TRL's own chunked LM head."""
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE, _ChunkedLogProbFunction

    return _ChunkedLogProbFunction.apply(
        x, weight, None, target, 1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, outputs, None, score_ids
    )


def _trl_logp(x: Tensor, weight: Tensor, target: Tensor, entropy: bool) -> Any:
    return _trls_head(x, weight, target, ("entropy",) if entropy else ())[:2]


def _cases(liger: Any, x: Tensor, weight: Tensor, target: Tensor) -> dict[str, Case]:
    from liger_kernel import chunked_loss as peer

    def ours(x: Tensor, weight: Tensor, target: Tensor, entropy: bool) -> Any:
        stats = liger.functional.token_stats(x, weight, target, stats=("entropy",) if entropy else ())
        return stats.logp, stats.entropy

    def batched(t: Tensor) -> Tensor:
        return t.unflatten(0, (SEQUENCES, -1))

    ref_x, ref_weight = x + noise(*x.shape, scale=0.02), weight.clone()
    old = _eager_logp(x, weight, target, False)[0]
    old[::10] -= 1  # so some ratios are clipped, and none is near enough to a bound for rounding to decide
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

    peers, homes = {"eager": _eager_logp, "trl": _trl_logp}, {"liger-kernel": peer, "ours": liger.nn}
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


def _with_baselines(formula: Loss, others: dict[str, Loss]) -> dict[str, Loss]:
    """The contenders `others`, after `formula` itself, eager and compiled."""
    return {"eager": formula, "torch.compile": torch.compile(formula, dynamic=False), **others}


def _cross_entropy_peers(x: Tensor, weight: Tensor, target: Tensor, **options: Any) -> dict[str, Loss]:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as peer

    tuned = peer_chunk_constant(len(x), x.shape[1], len(weight))
    heads = {
        "liger-kernel": peer,
        "liger-kernel tuned": partial(peer, chunk_mem_const=tuned),
        **pytorchs_own(),
    }
    return {name: partial(head, target=target, **options) for name, head in heads.items()}


def _sft(liger: Any, x: Tensor, weight: Tensor, target: Tensor) -> Case:
    """The loss, the mean entropy and the accuracy. liger-kernel and PyTorch compute only the loss."""
    evaluate = importlib.import_module(".ops.head.token_stats.op", liger.__name__).evaluate

    def logged(logp: Tensor, entropy: Tensor, is_top1: Tensor) -> Any:
        return -logp.sum() / len(logp), entropy.detach().mean(), is_top1.float().mean()

    def eager(x: Tensor, weight: Tensor) -> Any:
        logp = logits_of(x, weight).log_softmax(-1)
        with torch.no_grad():
            metrics = -(logp.exp() * logp).sum(1), logp.argmax(1) == target
        return logged(logp.gather(1, target[:, None])[:, 0], *metrics)

    def trl(x: Tensor, weight: Tensor) -> Any:
        logp, entropy, _, _, is_top1, _ = _trls_head(x, weight, target, ("entropy", "is_top1"))
        return logged(logp, entropy, is_top1)

    def ours(uniform: bool, x: Tensor, weight: Tensor) -> Any:  # as `integrations/trl_heads.py` calls it
        options = {"differentiable": True, "uniform": uniform, "skip_ignored": False}
        stats = evaluate(x, weight, target, ("entropy", "is_top1"), **options)[0]
        return logged(stats.logp, stats.entropy, stats.is_top1)

    own = {"ours": partial(ours, True), "ours, recomputing": partial(ours, False)}
    return Case(3, _with_baselines(eager, {"trl": trl, **_cross_entropy_peers(x, weight, target), **own}))


def _lora(liger: Any, x: Tensor, weight: Tensor, target: Tensor) -> Case:
    """LoRA on the head, merged into the weight for the fused peers, which take no adapter. TRL refuses it."""

    def eager(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return F.cross_entropy((x @ weight.T + x @ a.T @ b.T).float(), target)

    def merged(head: Loss, x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return head(x, torch.addmm(weight, b, a))

    def ours(x: Tensor, weight: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
        return liger.functional.linear_cross_entropy(x, weight, target, low_rank=(x @ a.T, b), **options)

    peers = {name: partial(merged, head) for name, head in _cross_entropy_peers(x, weight, target).items()}
    own: dict[str, Loss] = {"ours": ours, "ours, not skipping": partial(ours, skip_ignored=False)}
    adapter = noise(RANK, x.shape[1], scale=x.shape[1] ** -0.5), noise(len(weight), RANK, scale=0.1)
    return Case(2, _with_baselines(eager, {**peers, **own}), adapter)


def _smoothed(liger: Any, x: Tensor, weight: Tensor, target: Tensor) -> Case:
    options: dict[str, Any] = {"target": target, "label_smoothing": 0.1}
    ours = partial(liger.functional.linear_cross_entropy, **options)
    own = {"ours": ours, "ours, skipping": partial(ours, skip_ignored=True)}
    return Case(
        3,
        _with_baselines(
            partial(cross_entropy, **options), {**_cross_entropy_peers(x, weight, **options), **own}
        ),
    )


def _top_k(liger: Any, x: Tensor, weight: Tensor, target: Tensor, tail: bool = False) -> Case:
    """Top-k distillation, from the student itself with noise on its hidden states.

    TRL's head returns only the log-probabilities at the teacher's ids, and `divergence` does the rest.
    """
    taught = (x + noise(*x.shape, scale=0.3)).split(2048)
    logp, ids = map(torch.cat, zip(*(logits_of(t, weight).log_softmax(1).topk(TOP_K) for t in taught)))

    def divergence(scores: Tensor) -> Tensor:
        losses = (logp.exp() * (logp - scores)).sum(1)
        if tail:
            p, q = ((1 - side.exp().sum(1)).clamp(min=1e-7) for side in (logp, scores))
            losses = losses + p * (p / q).log()
        return losses.mean()

    def eager(x: Tensor, weight: Tensor) -> Tensor:
        return divergence(logits_of(x, weight).log_softmax(1).gather(1, ids))

    others: dict[str, Loss] = {
        "trl": lambda x, weight: divergence(_trls_head(x, weight, target, (), ids)[5]),
        "ours": partial(liger.functional.linear_topk_kl_div, ids=ids, teacher_logp=logp, tail=tail),
        "ours, log_probs_at": lambda x, weight: divergence(liger.functional.log_probs_at(x, weight, ids)),
    }
    return Case(3, _with_baselines(eager, others))


LOSSES: dict[str, Callable[..., Case]] = {
    "SFTTrainer's loss and metrics": _sft,
    f"cross entropy, LoRA of rank {RANK} on the head": _lora,
    "cross entropy with label smoothing": _smoothed,
    f"top-{TOP_K} distillation": _top_k,
    f"top-{TOP_K} distillation with the tail": partial(_top_k, tail=True),
}


def _step(loss: Loss, x: Tensor, weight: Tensor, gemms: int, *adapter: Tensor) -> tuple[Tensor, ...]:
    """The loss, its gradients, and its metrics."""
    x, weight = x.detach().requires_grad_(gemms > 1), weight.detach().requires_grad_(gemms > 2)
    adapter = tuple(t.detach().to(x.dtype).requires_grad_() for t in adapter)
    found = loss(x, weight, *adapter)
    value, *metrics = found if isinstance(found, tuple) else (found,)
    leaves = *(x, weight)[: gemms - 1], *adapter
    return value.detach(), *(torch.autograd.grad(value, leaves) if leaves else ()), *metrics


def _measure(title: str, case: Case, x: Tensor, weight: Tensor, later: Later) -> dict[str, Any]:
    works = {
        name: partial(_step, loss, x, weight, case.gemms, *case.adapter) for name, loss in case.losses.items()
    }
    truth = [
        t.float() for t in _step(case.losses["eager"], x.float(), weight.float(), case.gemms, *case.adapter)
    ]
    gradient_bytes = sum(t.nbytes for t in (*(x, weight)[: case.gemms - 1], *case.adapter))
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


def run_losses(liger: Any, later: Later) -> dict[str, Any]:
    print(f"\nLosses at {DISTILLATION_SHAPE}: time over the bare GEMMs (scratch in MiB; error from fp32)")
    x, weight, target = (t.detach() for t in make_inputs(DISTILLATION_SHAPE, teacher=False))
    return {
        title: _measure(title, make(liger, x, weight, target), x, weight, later)
        for title, make in LOSSES.items()
    }
