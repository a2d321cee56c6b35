"""Cross entropy and its gradient from the epilogue of the logits' GEMM, on Hopper in bf16.

The GEMM (`ops/gemm/logits_kernel.py`) stores exp(z - shift), which is dlogits up to one factor for each row.
The caller folds those factors into the GEMMs for dX and dW, so no pass over the logits is left.

An epilogue sees one tile, so the shift must be known before the row's maximum is. It is the label's logit,
which `_label_logits` computes first. If another logit exceeds it by more than `_HEADROOM`, the exponentials
would leave bf16's range. `_raise_shifts` then gives that row its true maximum as the shift, and a second
launch of the GEMM redoes the chunk. That launch is always made, but normally finds zero rows and exits at
once, so the decision needs no host sync.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.kernels.elementary import exp
from ....core.kernels.launch import as_rows, hardware, launch_cached, power_of_two
from ...cross_entropy.kernel import finish_row
from ...cross_entropy.reference import TermOptions, TokenBuffers
from ...gemm.logits_kernel import LogitsGemm, TilePartials
from ...logits.kernel import scale_and_softcap, times_exp
from ...logits.reference import LogitTransform
from ..products import Chunk
from ..token_stats.reference import Moments

# e⁵⁰ is 2⁷², which keeps a row's factor, 1 / (sum * tokens), far above fp32's smallest normal, 2⁻¹²⁶.
_HEADROOM = 50.0


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The dot product of two vectors, in fp32."""
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        values = tl.load(a + cols, cols < WIDTH, other=0.0).to(tl.float32)
        products += values * tl.load(b + cols, cols < WIDTH, other=0.0).to(tl.float32)
    return tl.sum(products)


@triton.jit(do_not_specialize_on_alignment=["labels", "used"])
def _label_logits(
    x: tl.tensor,
    w: tl.tensor,
    low_x: tl.tensor,
    low_w: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    label_raw: tl.tensor,
    shifts: tl.tensor,
    used: tl.tensor,
    row_counts: tl.tensor,
    w_stride: tl.tensor,
    low_w_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """label_raw = x · w[label] + low_x · low_w[label] + bias[label], and shift = its transform.

    Reads x and one row of w for each token. It also sets `row_counts`, the rows for each of the GEMM's two
    launches: all used rows for the first, and none for the second.
    """
    token = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + token)
    column = tl.maximum(label, 0)
    raw = _dot(x + token * HIDDEN, w + column * w_stride, HIDDEN, BLOCK)
    if low_x is not None:
        raw += _dot(low_x + token * RANK, low_w + column * low_w_stride, RANK, 128)
    if bias is not None:
        raw += tl.load(bias + column).to(tl.float32)
    tl.store(label_raw + token, raw)
    z, _ = scale_and_softcap(raw, scale, softcap)
    tl.store(shifts + token, tl.where(label < 0, float("inf"), z))  # an ignored row's exponentials become 0
    if token == 0:
        tl.store(row_counts, tl.num_programs(0) if used is None else tl.load(used))
        tl.store(row_counts + 1, 0)


@triton.jit
def _raise_shifts(
    max_z: tl.tensor,
    shifts: tl.tensor,
    row_counts: tl.tensor,
    HEADROOM: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Raises a row's shift to its maximum if that is too far above, and then enables the second launch.

    Reads one number for each of the row's TILES column tiles.
    """
    token = tl.program_id(0).to(tl.int64)
    tiles = tl.arange(0, BLOCK)
    shift = tl.load(shifts + token)
    z_max = tl.max(tl.load(max_z + token * TILES + tiles, tiles < TILES, other=-float("inf")))
    if z_max - shift > HEADROOM:
        tl.store(shifts + token, z_max)
        tl.store(row_counts + 1, tl.load(row_counts))


@triton.jit(do_not_specialize_on_alignment=["labels", "weights", "terms"])
def _finish(
    sum_exp: tl.tensor,
    out: tl.tensor,
    label_raw: tl.tensor,
    shifts: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    out_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    BY_PROBABILITY: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums a row's partial Σ exp(z - shift), and stores its terms, its factor and the label's entry of `out`.

    The factor is exp_coef, so the label's entry is label_grad / exp_coef. Touches no other element of `out`.
    """
    token = tl.program_id(0).to(tl.int64)
    tiles = tl.arange(0, BLOCK)
    others = tl.sum(tl.load(sum_exp + token * TILES + tiles, tiles < TILES, other=0.0))
    z, slope = scale_and_softcap(tl.load(label_raw + token), scale, softcap)
    exp_coef, label_grad, _ = finish_row(
        terms + 3 * token, weights + 3 * token, z, tl.load(shifts + token), others,
        0.0, None, BY_PROBABILITY,
    )  # fmt: skip
    if out is not None:
        label = tl.load(labels + token)
        # With a z-loss, exp_coef can cancel to 0 while label_grad does not. A tiny factor keeps the latter.
        exp_coef = tl.where(exp_coef == 0, label_grad * 1e-8 / (1 + others), exp_coef)
        tl.store(factors + token, tl.where(label < 0, 0.0, exp_coef))
        label_entry = tl.where(exp_coef == 0, 0.0, label_grad / exp_coef * slope)
        tl.store(out + token * out_stride + label, label_entry, label >= 0)


@triton.jit(do_not_specialize_on_alignment=["moments"])
def _moments(
    sum_exp: tl.tensor,
    max_z: tl.tensor,
    sum_d_exp: tl.tensor,
    sum_z: tl.tensor,
    label_raw: tl.tensor,
    shifts: tl.tensor,
    moments: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Reduces a row's `TilePartials` and its label's logit to the five `Moments`.

    If the label ties with another class, it does not count as the argmax.
    """
    token = tl.program_id(0).to(tl.int64)
    offsets, inside = token * TILES + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < TILES
    z, _ = scale_and_softcap(tl.load(label_raw + token), scale, softcap)
    shift = tl.load(shifts + token)
    label_exp = exp(z - shift)
    moments += 5 * token
    tl.store(moments, shift)
    tl.store(moments + 1, label_exp + tl.sum(tl.load(sum_exp + offsets, inside, other=0.0)))
    if sum_d_exp is not None:
        tl.store(
            moments + 2,
            times_exp(z - shift, label_exp) + tl.sum(tl.load(sum_d_exp + offsets, inside, other=0.0)),
        )
    if sum_z is not None:
        tl.store(moments + 3, tl.sum(tl.load(sum_z + offsets, inside, other=0.0)))
    tl.store(moments + 4, (z > tl.max(tl.load(max_z + offsets, inside, other=-float("inf")))).to(tl.float32))


def supports(weight: Tensor, options: TermOptions) -> bool:
    """Label smoothing needs the logits themselves, and TMA needs 16-byte-aligned rows."""
    return (
        hardware(weight.device).hopper
        and weight.dtype == torch.bfloat16
        and not options.smooth
        and weight.stride(1) == 1
        and weight.stride(0) >= weight.shape[1]
        and weight.shape[1] % 8 == weight.stride(0) % 8 == weight.data_ptr() % 16 == 0
    )


def _gemm(chunk: Chunk, transform: LogitTransform, out: Tensor | None) -> LogitsGemm:
    return LogitsGemm(chunk.x, chunk.weight, chunk.low_x, chunk.low_weight, transform, out)


def gradient_from_coefs(
    chunk: Chunk, transform: LogitTransform, labels: Tensor, coefs: Tensor, out: Tensor
) -> None:
    """Fills `out` with dlogits. `coefs` is (tokens, 5): cross entropy's four, and then `entropy_coef`."""
    _gemm(chunk, transform, out).gradient(labels, coefs, chunk.used)


def loss_and_gradient(
    chunk: Chunk,
    transform: LogitTransform,
    tokens: TokenBuffers,
    options: TermOptions,
    out: Tensor | None,
    moments: Moments | None = None,
) -> Tensor:
    """Fills `tokens.terms`, and `moments` and `out` if given. Returns `factors`, one for each row.

    dlogits is `factors[:, None] * out`.
    """
    x, weight, low_x = chunk.x, chunk.weight, chunk.low_x
    low_weight, low_stride = (None, 0) if low_x is None else as_rows(chunk.low_weight)
    bias, scale, softcap = transform
    n_rows, hidden = x.shape
    gemm = _gemm(chunk, transform, out)
    tiles = gemm.column_tiles
    row = tiles, power_of_two(tiles)  # TILES and BLOCK
    label_raw, shifts, factors = (x.new_empty(n_rows, dtype=torch.float32) for _ in range(3))
    sum_exp, max_z = (x.new_empty((n_rows, tiles), dtype=torch.float32) for _ in range(2))
    sum_d_exp = torch.empty_like(sum_exp) if moments and moments.entropy else None
    sum_z = torch.empty_like(sum_exp) if moments and moments.mean else None
    row_counts = x.new_empty(2, dtype=torch.int32)
    partials = TilePartials(sum_exp, max_z, sum_d_exp, sum_z)

    launch_cached(
        _label_logits, (n_rows,),
        (x, weight, low_x, low_weight, bias, tokens.labels, label_raw, shifts, chunk.used, row_counts),
        weight.stride(0), low_stride, scale, softcap,
        hidden, 0 if low_x is None else low_x.shape[1], min(power_of_two(hidden), 2048),
    )  # fmt: skip
    gemm.exponentials(tokens.labels, shifts, partials, row_counts)
    launch_cached(_raise_shifts, (n_rows,), (max_z, shifts, row_counts), _HEADROOM, *row, num_warps=1)
    gemm.exponentials(tokens.labels, shifts, partials, row_counts[1:])
    launch_cached(
        _finish, (n_rows,),
        (sum_exp, out, label_raw, shifts, tokens.labels, tokens.weights, tokens.terms, factors),
        0 if out is None else out.stride(0), scale, softcap, options.by_probability, *row, num_warps=1,
    )  # fmt: skip
    if moments is not None:
        launch_cached(
            _moments, (n_rows,), (*partials, label_raw, shifts, moments.values),
            scale, softcap, *row, num_warps=1,
        )  # fmt: skip
    return factors
