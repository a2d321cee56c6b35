"""Hyper-connections, attention residuals and the research attention ops, at the sizes of a 7B model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .measure import Later, noise
from .rows import Case, copy_ceiling, leaves, measure, rms_norm

TOKENS, WIDTH, STREAMS, SOURCES = 8192, 4096, 4, 8
HEADS, LENGTH, VOCABULARY = 32, 2048, 32000


def _weights(x: Tensor, phi: Tensor, bias: Tensor, *scales: Tensor) -> tuple[Tensor, ...]:
    """A hyper-connection's mixing weights: pre, post, and the residual matrix after Sinkhorn's iteration."""
    flat, sizes = x.flatten(-2).float(), [STREAMS, STREAMS, STREAMS**2]
    projected = flat @ phi.float() * (flat.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    pre, post, matrix = (p * s + b for p, s, b in zip(projected.split(sizes, -1), scales, bias.split(sizes)))
    matrix = matrix.unflatten(-1, (STREAMS, STREAMS)).softmax(-1) + 1e-6
    for dim in (-2, *(-1, -2) * 19):
        matrix = matrix / (matrix.sum(dim, keepdim=True) + 1e-6)
    return pre.sigmoid(), 2 * post.sigmoid(), matrix


def _collapse(x: Tensor, pre: Tensor) -> Tensor:
    return (pre[..., None] * x).sum(-2).to(x.dtype)


def _expand(x: Tensor, y: Tensor, post: Tensor, residual: Tensor) -> Tensor:
    return post.to(x.dtype)[..., None] * y[..., None, :] + residual.to(x.dtype) @ x


def _connection(x: Tensor, layer: Callable[[Tensor], Tensor], *parameters: Tensor) -> Tensor:
    pre, post, residual = _weights(x, *parameters)
    return _expand(x, layer(_collapse(x, pre)), post, residual)


def _with_three_scales(function: Callable[..., Any], *layer: Any) -> Callable[..., Any]:
    """Passes the three scales as one vector. Checked singly, one's gradient may happen to be near 0."""
    return lambda x, phi, bias, scales: function(x, *layer, phi, bias, *scales)


def _attention_residual(sources: Tensor, query: Tensor, weight: Tensor) -> Tensor:
    scores = (rms_norm(sources, weight).float() * query).sum(-1, keepdim=True)
    return (scores.softmax(0) * sources).sum(0).to(sources.dtype)


def _multi_token(scores: Tensor, weight: Tensor) -> Tensor:
    causal = torch.ones_like(scores[0, 0], dtype=torch.bool).tril()
    shares = scores.masked_fill(~causal, -torch.inf).softmax(-1)
    return F.conv2d(F.pad(shares, (2, 2, 4, 0)), weight, groups=HEADS).tril()


def _neighborhood(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    positions = torch.arange(LENGTH, device=query.device)
    return F.scaled_dot_product_attention(query, key, value, (positions[:, None] - positions).abs() <= 3)


def _random_leaf(scale: float, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return noise(*shape, scale=scale).to(dtype).requires_grad_()


def _streams_and_parameters() -> list[Tensor]:
    logits = STREAMS * (STREAMS + 2)
    phi, bias = _random_leaf(0.01, STREAMS * WIDTH, logits), _random_leaf(1, logits, dtype=torch.float32)
    return [*leaves((TOKENS, STREAMS, WIDTH)), phi, bias, torch.ones(3, device="cuda", requires_grad=True)]


def _streams_and_weights(vector: bool, *shapes: tuple[int, ...]) -> list[Tensor]:
    """The residual streams, a layer's output if `vector`, and per-token fp32 weights of the given shapes."""
    weights = [_random_leaf(1, TOKENS, *shape, dtype=torch.float32) for shape in shapes]
    return [*leaves((TOKENS, STREAMS, WIDTH), *[(TOKENS, WIDTH)] * vector), *weights]


def _table_and_tokens(exponent: float) -> list[Tensor]:
    """The frequency of the k-th token is k to the minus `exponent`: 0 is uniform, and 1 is like text."""
    frequencies = torch.arange(1.0, VOCABULARY + 1, device="cuda") ** -exponent
    return [*leaves((VOCABULARY, WIDTH)), frequencies.multinomial(TOKENS, replacement=True)]


def cases(liger: Any) -> list[Case]:
    """Minimal traffic is counted in `vector`s, one hidden state for each token.

    A whole hyper-connection's is that of its collapse plus that of its expansion.
    """
    from liger_kernel.ops import LigerEmbeddingFunction
    from liger_kernel.transformers import functional

    def both(name: str, **options: Any) -> list[Any]:
        return [
            partial(getattr(home, f"liger_{name}"), **options) for home in (functional, liger.nn.functional)
        ]

    n, vector = STREAMS, 2 * TOKENS * WIDTH
    return [
        Case("hyper-connection", (8 * n + 5) * vector, _streams_and_parameters,
             *(_with_three_scales(f, torch.nn.Identity()) for f in (_connection, *both("mhc_forward")))),
        Case("its weights", 3 * n * vector, _streams_and_parameters,
             *map(_with_three_scales, (_weights, *both("mhc_coeffs")))),
        Case("its collapse", (3 * n + 2) * vector, partial(_streams_and_weights, False, (n,)),
             _collapse, *both("mhc_pre")),
        Case("its expansion", (5 * n + 3) * vector, partial(_streams_and_weights, True, (n,), (n, n)),
             _expand, *both("mhc_post_res")),
        Case("attention residual", (3 * SOURCES + 2) * vector,
             lambda: [*leaves((SOURCES, 4, TOKENS // 4, WIDTH)),
                      _random_leaf(0.02, WIDTH), _random_leaf(1, WIDTH)],
             _attention_residual, *both("attn_res")),
        Case("multi-token attention", 10 * HEADS * LENGTH**2,
             partial(leaves, (1, HEADS, LENGTH, LENGTH), (HEADS, 1, 5, 5)),
             _multi_token, *both("multi_token_attention", padding=2, groups=HEADS)),
        Case("neighbourhood attention", 11 * vector, partial(leaves, *[(4, HEADS, LENGTH, 128)] * 3),
             _neighborhood, *both("fused_neighborhood_attention")),
        *(Case(name, 3 * vector + 2 * VOCABULARY * WIDTH, partial(_table_and_tokens, exponent),
               lambda weight, ids: F.embedding(ids, weight), LigerEmbeddingFunction.apply,
               lambda weight, ids: liger.functional.embedding(ids, weight))
          for name, exponent in (("embedding", 0), ("embedding, Zipf", 1))),
    ]  # fmt: skip


def run(liger: Any, later: Later) -> dict[str, Any]:
    ceiling = copy_ceiling()
    print(
        f"\nMilliseconds busy (share of the copy ceiling, {ceiling / 1e9:.2f} TB/s; MiB at the peak; error)"
    )
    figures: dict[str, Any] = {}
    for case in cases(liger):
        found = figures[case.name] = measure(case, ceiling, 1.0)
        cells = (
            f"{name} {f['ms']:.2f} ({f['share']:.0%}; {f['peak_mib']:.0f}; {f['error']:.0e}) "
            for name, f in found.items()
        )
        print(f"{case.name:24}", *cells, flush=True)
    return figures
