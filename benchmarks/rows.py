"""The memory-bound ops, forward and backward in bf16, as a share of a plain copy's bandwidth."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .measure import Later, error, kernel_times, noise, require

LOGITS = (4096, 128256)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    half = q.shape[-1] // 2
    return [x * cos[:, None] + torch.cat((-x[..., half:], x[..., :half]), -1) * sin[:, None] for x in (q, k)]


def jsd(student: Tensor, teacher: Tensor) -> Tensor:
    s, t = (side.to(torch.promote_types(side.dtype, torch.float32)) for side in (student, teacher))
    m = torch.logaddexp(s, t) - math.log(2)
    return (s.exp() * (s - m) + t.exp() * (t - m)).sum() / (2 * len(s))


def _distributions(first: Callable[..., Tensor], second: Callable[..., Tensor]) -> list[Tensor]:
    return [first(noise(*LOGITS, scale=4), -1).requires_grad_(), second(noise(*LOGITS, scale=4), -1)]


def _logits_and_labels() -> list[Tensor]:
    return [noise(*LOGITS, scale=4).requires_grad_(), torch.randint(LOGITS[1], LOGITS[:1], device="cuda")]


def _leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [noise(*shape).requires_grad_() for shape in shapes]


def _rope_inputs() -> list[Tensor]:
    q, k = (noise(8, 2048, heads, 128).transpose(1, 2).requires_grad_() for heads in (32, 8))
    angles = noise(1, 2048, 64, scale=3).repeat(1, 1, 2)
    return [q, k, angles.cos(), angles.sin()]


class Case(NamedTuple):
    name: str
    fewest_bytes: int  # each input read once and each output written once, both ways
    inputs: Callable[[], list[Tensor]]
    eager: Callable[..., Any]
    liger_kernel: Callable[..., Any]
    ours: Callable[..., Any]


def layer_cases(liger: Any) -> list[Case]:
    from liger_kernel.transformers import functional as peer
    from liger_kernel.transformers import liger_rotary_pos_emb

    ours, mlp = liger.functional, (16384, 14336)
    gated = (16 * mlp[0] * mlp[1], partial(_leaves, mlp, mlp))
    return [
        *(
            Case(
                f"RMSNorm {rows} x {width}",
                10 * rows * width,
                partial(_leaves, (rows, width), (width,)),
                rms_norm,
                partial(peer.liger_rms_norm, eps=1e-6),
                ours.rms_norm,
            )
            for rows, width in ((16384, 4096), (16384, 1024), (262144, 128))
        ),
        Case(
            "LayerNorm 16384 x 4096",
            10 * 16384 * 4096,
            partial(_leaves, (16384, 4096), (4096,), (4096,)),
            lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
            partial(peer.liger_layer_norm, eps=1e-5),
            ours.layer_norm,
        ),
        Case("SwiGLU 16384 x 14336", *gated, lambda g, u: F.silu(g) * u, peer.liger_swiglu, ours.swiglu),
        Case(
            "GeGLU 16384 x 14336",
            *gated,
            lambda g, u: F.gelu(g, approximate="tanh") * u,
            peer.liger_geglu,
            ours.geglu,
        ),
        Case(
            "rotary 16384 x (32 + 8) x 128",
            8 * 16384 * 40 * 128,
            _rope_inputs,
            rope,
            liger_rotary_pos_emb,
            ours.rope,
        ),
    ]


def loss_cases(liger: Any) -> list[Case]:
    """The fewest bytes are those of a loss that forms its gradient while it reads its inputs."""
    import liger_kernel.transformers as peer

    ours, elements, size = liger.functional, math.prod(LOGITS), "{} x {}".format(*LOGITS)
    log, plain = torch.log_softmax, torch.softmax
    return [
        Case(
            f"cross entropy {size}",
            4 * elements,
            _logits_and_labels,
            lambda logits, target: F.cross_entropy(logits.float(), target),
            peer.LigerCrossEntropyLoss(),
            ours.cross_entropy,
        ),
        Case(
            f"KL {size}",
            6 * elements,
            partial(_distributions, log, plain),
            partial(F.kl_div, reduction="batchmean"),
            peer.LigerKLDIVLoss(reduction="batchmean"),
            ours.kl_div,
        ),
        Case(
            f"TVD {size}",
            6 * elements,
            partial(_distributions, plain, plain),
            lambda p, q: (p - q).abs().sum() / (2 * len(p)),
            peer.LigerTVDLoss(),
            ours.tvd,
        ),
        Case(f"JSD {size}", 6 * elements, partial(_distributions, log, log), jsd, peer.LigerJSD(), ours.jsd),
    ]


def both_ways(function: Callable[..., Any], inputs: list[Tensor], upstream: list[Tensor]) -> list[Tensor]:
    outputs = tree_leaves(function(*inputs))
    return [*outputs, *torch.autograd.grad(outputs, [t for t in inputs if t.requires_grad], upstream)]


def copy_ceiling() -> float:
    """Bytes read plus written per millisecond."""
    source = noise(1 << 30)
    target = torch.empty_like(source)
    return 2 * source.nbytes / sum(kernel_times(partial(target.copy_, source), 10).values())


def _measure(case: Case, ceiling: float, scale: float) -> dict[str, Any]:
    inputs = case.inputs()
    upstream = [
        torch.randn_like(y) if y.dim() else torch.full_like(y, scale)
        for y in tree_leaves(case.eager(*inputs))
    ]
    wide = [
        t.detach().float().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in inputs
    ]
    truth = [t.detach() for t in both_ways(case.eager, wide, [g.float() for g in upstream])]
    torch.compiler.reset()
    contenders = {
        "eager": case.eager,
        "torch.compile": torch.compile(case.eager, dynamic=False),
        "liger-kernel": case.liger_kernel,
        "ours": case.ours,
    }
    figures: dict[str, Any] = {}
    for name, function in contenders.items():
        # Copies, because liger-kernel writes over its inputs and incoming gradients.
        copies = [t.detach().clone().requires_grad_(t.requires_grad) for t in inputs]
        work = partial(both_ways, function, copies, [g.clone() for g in upstream])
        require(f"{case.name}, {name},", max(map(error, work(), truth)), 2e-2)
        kernels = kernel_times(work, 10)
        busy = sum(kernels.values())
        figures[name] = {"ms": busy, "share": case.fewest_bytes / busy / ceiling}
    figures["ours"]["kernels"] = kernels
    return figures


def run(liger: Any, later: Later) -> dict[str, Any]:
    ceiling = copy_ceiling()
    print(f"\nShare of the copy ceiling, {ceiling / 1e9:.2f} TB/s")
    figures: dict[str, Any] = {"ceiling_tb_per_s": ceiling / 1e9}
    # A loss that forms its gradient in forward has less to do if the incoming gradient is 1.
    runs = [(case.name, case, 1.0) for case in layer_cases(liger)]
    runs += [
        (f"{case.name}, times {scale}", case, scale) for case in loss_cases(liger) for scale in (0.5, 1.0)
    ]
    for title, case, scale in runs:
        found = figures[title] = _measure(case, ceiling, scale)
        print(f"{title:40}", *(f"{name} {f['share']:4.0%} " for name, f in found.items()), flush=True)
    return figures
