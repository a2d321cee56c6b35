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

from .measure import Later, error, kernel_times, noise, peak_bytes, require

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


def leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [noise(*shape).requires_grad_() for shape in shapes]


def _rope_inputs() -> list[Tensor]:
    q, k = (noise(8, 2048, heads, 128).transpose(1, 2).requires_grad_() for heads in (32, 8))
    angles = noise(1, 2048, 64, scale=3).repeat(1, 1, 2)
    return [q, k, angles.cos(), angles.sin()]


class Case(NamedTuple):
    """One op: how to make its inputs, and its three implementations."""

    name: str
    fewest_bytes: int  # forward and backward, if each input is read once and each output written once
    inputs: Callable[[], list[Tensor]]
    eager: Callable[..., Any]
    liger_kernel: Callable[..., Any] | None  # None for an op that it lacks
    ours: Callable[..., Any]


def layer_cases(liger: Any) -> list[Case]:
    """The ops of a usual decoder layer."""
    from liger_kernel.transformers import functional as peer
    from liger_kernel.transformers import liger_rotary_pos_emb

    ours, mlp = liger.functional, (16384, 14336)
    gated = (16 * mlp[0] * mlp[1], partial(leaves, mlp, mlp))
    return [
        *(
            Case(
                f"RMSNorm {rows} x {width}",
                10 * rows * width,
                partial(leaves, (rows, width), (width,)),
                rms_norm,
                partial(peer.liger_rms_norm, eps=1e-6),
                ours.rms_norm,
            )
            for rows, width in ((16384, 4096), (16384, 1024), (262144, 128))
        ),
        Case(
            "LayerNorm 16384 x 4096",
            10 * 16384 * 4096,
            partial(leaves, (16384, 4096), (4096,), (4096,)),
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


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    summed = x + residual
    return rms_norm(summed, weight), summed


def _poly_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    powers = [x.float() ** power for power in (3, 2, 1)]
    normed = (p * torch.rsqrt(p.square().mean(-1, keepdim=True) + 1e-6) for p in powers)
    return (bias + sum(w * n for w, n in zip(weight, normed))).to(x.dtype)


def _sparsemax(x: Tensor) -> Tensor:
    z, ranks = x.float(), torch.arange(1, x.shape[-1] + 1, device=x.device)
    tau = ((z.sort(descending=True).values.cumsum(-1) - 1) / ranks).max(-1, keepdim=True).values
    return (z - tau).relu().to(x.dtype)


def _cross_entropy_tvd(logits: Tensor, target: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    log_q = logits.float().log_softmax(-1)
    return -log_q.gather(1, target[:, None])[:, 0], (log_q.exp() - teacher.float().softmax(-1)).abs().sum(
        -1
    ) / 2


def smaller_cases(liger: Any) -> list[Case]:
    """The less common ops. Most are in `liger.nn.functional` with liger-kernel's names and arguments."""
    import liger_kernel.transformers as peer
    from liger_kernel.transformers import functional

    def case(
        title: str, name: str, eager: Any, *shapes: tuple[int, ...], each: int = 10, **options: Any
    ) -> Case:
        both = (
            partial(getattr(home, f"liger_{name}"), **options) for home in (functional, liger.nn.functional)
        )
        size = " x ".join(map(str, shapes[0]))
        return Case(f"{title} {size}", each * math.prod(shapes[0]), partial(leaves, *shapes), eager, *both)

    rows, vector, scale = (16384, 4096), (4096,), (8, 1, 4096)
    return [
        case("add and RMSNorm", "fused_add_rms_norm", _add_rms_norm, rows, rows, vector, each=16, eps=1e-6),
        *(
            case(
                f"GroupNorm in {groups},", "group_norm",
                lambda x, w, b, groups=groups: F.group_norm(x, groups, w, b),
                shape, shape[1:2], shape[1:2], num_channels=shape[1], num_groups=groups, eps=1e-5,
            )
            for shape, groups in (((128, 1024, 512), 256), ((32, 512, 64, 64), 32), ((32, 512, 63, 63), 32))
        ),
        case("PolyNorm", "poly_norm", _poly_norm, rows, (3,), ()),
        case("DyT", "dyt", lambda x, alpha, w, b: w * torch.tanh(alpha * x) + b, rows, (1,), vector, vector),
        case(
            "modulated RMSNorm", "modulated_rms_norm", lambda x, w, a, b: rms_norm(x, w) * (1 + a) + b,
            (8, 2048, 4096), vector, scale, scale,
        ),
        case("squared ReLU", "relu_squared", lambda x: x.relu().square(), (16384, 14336)),
        case("softmax", "softmax", partial(torch.softmax, dim=-1), rows),
        case("sparsemax", "sparsemax", _sparsemax, rows),
        Case(
            "cross entropy and TVD {} x {}".format(*LOGITS),
            10 * math.prod(LOGITS),
            lambda: [*_logits_and_labels(), noise(*LOGITS, scale=4)],
            _cross_entropy_tvd,
            lambda logits, target, teacher: peer.LigerFusedCETVDLoss()(logits, teacher, target),
            lambda logits, target, teacher: liger.functional.cross_entropy_tvd(logits, teacher, target),
        ),
    ]  # fmt: skip


def loss_cases(liger: Any) -> list[Case]:
    """The losses on logits. `fewest_bytes` assumes one pass that reads the inputs and writes the gradient."""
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
    """Forward and backward. Returns the outputs and every gradient."""
    outputs = tree_leaves(function(*inputs))
    return [*outputs, *torch.autograd.grad(outputs, [t for t in inputs if t.requires_grad], upstream)]


def copy_ceiling() -> float:
    """The bandwidth of a plain copy, in bytes read plus written per millisecond."""
    source = noise(1 << 30)
    target = torch.empty_like(source)
    return 2 * source.nbytes / sum(kernel_times(partial(target.copy_, source), 10).values())


def measure(case: Case, ceiling: float, scale: float) -> dict[str, Any]:
    """Each contender's error, GPU time, share of `ceiling` and peak memory.

    `scale` is the upstream gradient of a scalar output. Only our own error is enforced.
    """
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
        if function is None:
            continue
        # Copies, because liger-kernel writes over its inputs and incoming gradients.
        copies = [t.detach().clone().requires_grad_(t.requires_grad) for t in inputs]
        work = partial(both_ways, function, copies, [g.clone() for g in upstream])
        worst = max(map(error, work(), truth))
        if name == "ours":
            require(case.name, worst, 2e-2)
        kernels = kernel_times(work, 10)
        busy = sum(kernels.values())
        figures[name] = {"error": worst, "ms": busy, "share": case.fewest_bytes / busy / ceiling}
        figures[name]["peak_mib"] = peak_bytes(work) / 2**20
    figures["ours"]["kernels"] = kernels
    return figures


def run(liger: Any, later: Later) -> dict[str, Any]:
    ceiling = copy_ceiling()
    print(f"\nShare of the copy ceiling, {ceiling / 1e9:.2f} TB/s")
    figures: dict[str, Any] = {"ceiling_tb_per_s": ceiling / 1e9}
    # A loss that computes its gradient in forward need not rescale it if the upstream gradient is 1.
    runs = [(case.name, case, 1.0) for case in (*layer_cases(liger), *smaller_cases(liger))]
    runs += [
        (f"{case.name}, times {scale}", case, scale) for case in loss_cases(liger) for scale in (0.5, 1.0)
    ]
    for title, case, scale in runs:
        found = figures[title] = measure(case, ceiling, scale)
        # A peer that accumulates a parameter's gradient in bf16 can be far off, and is marked as inexact.
        cells = (
            f"{name} {f['share']:4.0%}{'' if f['error'] <= 2e-2 else ' (inexact)'} "
            for name, f in found.items()
        )
        print(f"{title:40}", *cells, flush=True)
    return figures
