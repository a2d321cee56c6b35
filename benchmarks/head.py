"""The losses that are fused with the LM head, forward and backward in bf16, against their GEMMs alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .measure import Later, Work, elapsed, error, kernel_times, noise, peak_bytes, require
from .rows import jsd

Shape = tuple[int, int, int]  # tokens, hidden, vocabulary
Loss = Callable[..., Tensor]  # takes (x, weight, target), or (x, weight, teacher_x, teacher_weight)

SHAPES = ((16384, 1024, 151936), (16384, 2048, 128256), (8192, 4096, 128256), (2048, 4096, 128256))
DISTILLATION_SHAPE = (8192, 2048, 151936)


def logits_of(x: Tensor, weight: Tensor) -> Tensor:
    return (x @ weight.T).to(torch.promote_types(x.dtype, torch.float32))


def cross_entropy(x: Tensor, weight: Tensor, target: Tensor, label_smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(logits_of(x, weight), target, label_smoothing=label_smoothing)


def pytorchs_own() -> dict[str, Loss]:
    """PyTorch's chunked `linear_cross_entropy` as a contender, if this release has one."""
    options = getattr(torch.nn, "LinearCrossEntropyOptions", None)
    return {} if options is None else {"PyTorch": partial(F.linear_cross_entropy, options=options())}


def _distillation_loss(
    divergence: Loss, x: Tensor, weight: Tensor, teacher_x: Tensor, teacher: Tensor
) -> Tensor:
    """`divergence` between the student's and the teacher's log-probabilities, unfused."""
    return divergence(logits_of(x, weight).log_softmax(-1), logits_of(teacher_x, teacher).log_softmax(-1))


def peer_chunk_constant(tokens: int, hidden: int, vocabulary: int) -> int:
    """The `chunk_mem_const` at which liger-kernel takes 2,048 tokens at a time, as we do."""
    return math.ceil(vocabulary / hidden * min(1, 2048 / tokens))


def make_inputs(shape: Shape, teacher: bool) -> list[Tensor]:
    """[x, weight, target], or with `teacher` [x, weight, teacher_x, teacher_weight].

    The logits have a standard deviation of 4 and the labels are drawn from their softmax, as in a trained
    model.
    """
    tokens, hidden, vocabulary = shape
    x, weight, *rest = (
        t
        for _ in range(1 + teacher)
        for t in (noise(tokens, hidden), noise(vocabulary, hidden, scale=4 / hidden**0.5))
    )
    if not teacher:
        rest = [
            torch.cat([logits_of(rows, weight).softmax(-1).multinomial(1)[:, 0] for rows in x.split(2048)])
        ]
    return [x.requires_grad_(), weight.requires_grad_(), *rest]


def _forward_backward(loss: Loss, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    value = loss(*inputs)
    return value.detach(), *torch.autograd.grad(value, inputs[:2])


def _in_float64(formula: Loss, inputs: list[Tensor]) -> list[Tensor]:
    """The reference loss, dX and dW. It takes 1,024 tokens at a time, so that the logits fit in memory."""
    x, weight, per_token, *teacher = (t.detach().double() if t.is_floating_point() else t for t in inputs)
    total, chunks = x.new_zeros(()), torch.arange(len(x), device=x.device).split(1024)
    x, weight = x.requires_grad_(), weight.requires_grad_()
    for rows in chunks:
        loss = formula(x[rows], weight, per_token[rows], *teacher) / len(chunks)
        loss.backward()
        total += loss.detach()
    return [t.float() for t in (total, x.grad, weight.grad) if t is not None]


def _bare_gemms(inputs: list[Tensor]) -> Work:
    """The lower bound: the GEMMs for the logits, dX and dW, and for the teacher's logits if there is one."""
    x, weight, *rest = (t.detach() for t in inputs)
    g = noise(len(x), len(weight)).softmax(-1)
    return lambda: (x @ weight.T, g @ weight, g.T @ x, rest[0] @ rest[1].T if len(rest) > 1 else None)


def _profile(ours: Loss, fresh_inputs: Callable[[], list[Tensor]], figures: dict[str, Any]) -> None:
    figures["kernels"] = dict(
        list(kernel_times(partial(_forward_backward, ours, fresh_inputs()), 3).items())[:10]
    )


def _measure(
    title: str, formula: Loss, losses: dict[str, Loss], fresh_inputs: Callable[[], list[Tensor]], later: Later
) -> dict[str, Any]:
    inputs = fresh_inputs()
    truth = _in_float64(formula, inputs)
    torch.compiler.reset()
    losses = {"eager": formula, "torch.compile": torch.compile(formula, dynamic=False), **losses}
    works = {name: partial(_forward_backward, loss, inputs) for name, loss in losses.items()}
    figures: dict[str, Any] = {}
    for name, work in works.items():
        errors = dict(zip(("loss_error", "dx_error", "dw_error"), map(error, work(), truth)))
        require(f"{title}, {name},", max(errors.values()), 1e-1)
        scratch = peak_bytes(work) - inputs[0].nbytes - inputs[1].nbytes
        figures[name] = {**errors, "scratch_mib": scratch / 2**20}

    times = elapsed({**works, "gemms": _bare_gemms(inputs)}, rounds=3, repeats=3)
    print(f"{title}: GEMMs {times['gemms']:.1f} ms")
    for name, f in figures.items():
        f.update(ms=times[name], over_gemms=times[name] / times["gemms"])
        errors_text = f"{f['dx_error']:.1e}, {f['dw_error']:.1e}"
        print(f"  {name:20} {f['over_gemms']:5.2f} ({f['scratch_mib']:.0f}; {errors_text})", flush=True)
    later.append(partial(_profile, losses["ours"], fresh_inputs, figures["ours"]))
    return {"gemms_ms": times["gemms"], "contenders": figures}


def _with_random_labels(ours: Loss, inputs: list[Tensor]) -> dict[str, float]:
    """Our time as at the start of training, when a label's logit is far below the largest."""
    inputs = [*inputs[:2], torch.randint_like(inputs[2], len(inputs[1]))]
    work = partial(_forward_backward, ours, inputs)
    require("random labels", max(map(error, work(), _in_float64(cross_entropy, inputs))), 1e-1)
    times = elapsed({"ours": work, "gemms": _bare_gemms(inputs)}, rounds=3, repeats=3)
    print(f"{SHAPES[0]} with random labels: {times['ours'] / times['gemms']:.2f}")
    return {"over_gemms": times["ours"] / times["gemms"]}


def _with_ten_times_the_tokens(ours: Loss, inputs: list[Tensor]) -> dict[str, float]:
    """How time and memory scale with ten times the tokens.

    The short call is repeated ten times, so that the GPU is equally hot for both.
    """
    x, weight, target = inputs
    long = [x.detach().repeat(10, 1).requires_grad_(), weight, target.repeat(10)]
    require(
        "ten times the tokens",
        error(_forward_backward(ours, long)[2], _forward_backward(ours, inputs)[2]),
        1e-2,
    )
    works: dict[str, Work] = {
        "short": lambda: [_forward_backward(ours, inputs)[0] for _ in range(10)],
        "long": partial(_forward_backward, ours, long),
    }
    times = elapsed(works, rounds=2, repeats=2)
    scratch = peak_bytes(works["long"]) - long[0].nbytes - weight.nbytes
    figures = {
        "time": 10 * times["long"] / times["short"],
        "dw_in_fp32_mib": 2 * weight.nbytes / 2**20,
        "other_scratch_mib": (scratch - 2 * weight.nbytes) / 2**20,
    }
    print(f"Ten times the tokens of {SHAPES[1]}: {figures}")
    return figures


def run(liger: Any, later: Later) -> dict[str, Any]:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as peer

    print("\nCross entropy: time over three bare GEMMs (scratch in MiB; relative error of dX, dW)")
    figures: dict[str, Any] = {}
    for shape in SHAPES:
        title = " x ".join(map(str, shape))
        losses = {
            "liger-kernel": peer,
            "liger-kernel tuned": partial(peer, chunk_mem_const=peer_chunk_constant(*shape)),
            **pytorchs_own(),
            "ours": partial(liger.functional.linear_cross_entropy, skip_ignored=False),
            "ours skipping": partial(liger.functional.linear_cross_entropy, skip_ignored=True),
        }
        figures[title] = _measure(title, cross_entropy, losses, partial(make_inputs, shape, False), later)
        ours = liger.functional.linear_cross_entropy
        figures[title].update(skipping("skipping", ours, make_inputs(shape, False), (0.6,)))
    figures["random labels"] = _with_random_labels(losses["ours"], make_inputs(SHAPES[0], False))
    figures["ten times the tokens"] = _with_ten_times_the_tokens(
        losses["ours"], make_inputs(SHAPES[1], False)
    )
    return figures


def run_distillation(liger: Any, later: Later) -> dict[str, Any]:
    from fla.modules.fused_kl_div import fused_kl_div_loss
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss
    from liger_kernel.transformers import LigerFusedLinearJSD

    labels = torch.zeros(DISTILLATION_SHAPE[0], dtype=torch.long, device="cuda")
    chunked = LigerFusedLinearJSDLoss(weight_hard_loss=0, weight_soft_loss=1)
    cases: dict[str, tuple[Loss, dict[str, Loss]]] = {
        "forward KL": (
            partial(F.kl_div, reduction="batchmean", log_target=True),
            {
                "liger-kernel": partial(LigerFusedLinearJSD(jsd_beta=0), shift_labels=None),
                "fla": lambda x, w, tx, tw: fused_kl_div_loss(x, tx, w, tw, accumulate_grad_in_fp32=False),
                "ours": liger.functional.linear_kl_div,
                "ours fp32_logits": partial(liger.functional.linear_kl_div, fp32_logits=True),
            },
        ),
        "JSD": (
            jsd,
            {
                "liger-kernel": partial(LigerFusedLinearJSD(), shift_labels=None),
                "liger-kernel chunked": partial(chunked, true_labels=labels),
                "ours": liger.functional.linear_jsd,
                "ours fp32_logits": partial(liger.functional.linear_jsd, fp32_logits=True),
            },
        ),
    }
    print(f"\nDistillation at {DISTILLATION_SHAPE}: time over four bare GEMMs, and as above")
    fresh_inputs = partial(make_inputs, DISTILLATION_SHAPE, True)
    return {
        title: _measure(title, partial(_distillation_loss, divergence), losses, fresh_inputs, later)
        for title, (divergence, losses) in cases.items()
    }


def skipping_heads(liger: Any, shape: Shape) -> dict[str, Loss]:
    """Each fused loss that can skip ignored tokens, as a function of (x, weight, target, skip_ignored)."""
    ops, (tokens, hidden, vocabulary) = liger.functional, shape
    teacher = noise(tokens, hidden), noise(vocabulary, hidden, scale=4 / hidden**0.5)
    ids = torch.randint(vocabulary, (tokens, 64), device=teacher[0].device)
    top_k = ids, noise(tokens, 64).float().log_softmax(1)
    return {
        "cross entropy": ops.linear_cross_entropy,
        "label smoothing": partial(ops.linear_cross_entropy, label_smoothing=0.1),
        "token_stats": lambda *head, **skip: ops.token_stats(*head, stats=(), **skip).logp.mean(),
        "KL": lambda x, w, target, **skip: ops.linear_kl_div(x, w, *teacher, labels=target, **skip),
        "top-k": lambda x, w, target, **skip: ops.linear_topk_kl_div(x, w, *top_k, labels=target, **skip),
    }


def skipping(title: str, head: Loss, inputs: list[Tensor], shares: tuple[float, ...]) -> dict[str, float]:
    """For each share of ignored tokens, the time with `skip_ignored` divided by the time without it."""
    x, weight, target = inputs
    draws, figures = torch.rand_like(target, dtype=torch.float32), {}
    for share in shares:
        masked = [x, weight, target.masked_fill(draws < share, -100)]
        works = {
            name: partial(_forward_backward, partial(head, skip_ignored=name == "skipping"), masked)
            for name in ("dense", "skipping")
        }
        require(f"{title}, skipping,", max(map(error, works["skipping"](), works["dense"]())), 1e-2)
        times = elapsed(works, rounds=2, repeats=3)
        figures[f"{share:.0%} ignored"] = times["skipping"] / times["dense"]
    print(f"  {title:20}", ", ".join(f"{name}: {ratio:.2f}" for name, ratio in figures.items()), flush=True)
    return figures


def run_skipping(liger: Any, later: Later) -> dict[str, Any]:
    print(f"\nSkipping the ignored tokens at {DISTILLATION_SHAPE}: time over that without")
    inputs, heads = make_inputs(DISTILLATION_SHAPE, False), skipping_heads(liger, DISTILLATION_SHAPE)
    return {title: skipping(title, head, inputs, (0, 0.6)) for title, head in heads.items()}
