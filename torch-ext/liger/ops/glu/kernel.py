"""y = act(gate) * up, where act(x) = x * Φ(x) and Φ is what tells the activations apart.

Forward reads two tensors and writes one. Backward reads three and writes two, and y again if a
projection's gradient needs it.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import as_rows, cdiv, launch_often, power_of_two, warps
from ...core.kernels.tiles import rounded, row_and_columns
from .reference import halves

_BLOCK = 1024
_PER_THREAD = 8


@triton.jit
def _phi(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Φ(x) and its derivative."""
    if ACTIVATION == "silu":
        phi = tl.sigmoid(x)
        slope = phi * (1 - phi)
    elif ACTIVATION == "identity":
        phi, slope = tl.full(x.shape, 1.0, tl.float32), tl.zeros(x.shape, tl.float32)
    elif ACTIVATION == "relu_squared":
        phi = tl.where(x <= 0, 0.0, x)
        slope = tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 = sigmoid(2u), and 1.5957… = 2√(2/π). Φ is flat long before x² = 10⁴;
        # the bound keeps an infinite square from meeting a zero.
        square = tl.minimum(x * x, 1e4)
        e = tl.exp(-1.5957691216057308 * tl.abs(x) * (1 + 0.044715 * square))
        larger = 1 / (1 + e)  # of Φ and 1 - Φ; the other, formed by subtraction, would lose its digits
        phi = tl.where(x < 0, e * larger, larger)
        slope = e * larger * larger * 1.5957691216057308 * (1 + 3 * 0.044715 * square)
    else:
        phi = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return phi, slope


@triton.jit
def gated(
    g: tl.tensor, u: tl.tensor, d: tl.tensor, alpha: tl.tensor, lift: tl.tensor, bounds: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The two factors of y = g Φ(alpha g) * (u + lift), then dg and du for the gradient d of y. All in fp32.

    `bounds` are those of |u|, of g and of g's activation. None switches them off, as it does alpha and lift.
    """
    if bounds is not None:
        limit, before, after = bounds
        g_clamped, u_clamped = g > before, tl.abs(u) > limit
        g, u = tl.where(g_clamped, before, g), tl.where(u_clamped, tl.where(u < 0, -limit, limit), u)
    scaled = g if alpha is None else alpha * g
    phi, slope = _phi(scaled, ACTIVATION)
    active, slope = g * phi, phi + scaled * slope
    if bounds is not None:
        slope = tl.where(g_clamped | (active > after), 0.0, slope)
        active = tl.where(active > after, after, active)
    if lift is not None:
        u += lift
    du = d * active
    if bounds is not None:
        du = tl.where(u_clamped, 0.0, du)
    return active, u, d * u * slope, du


@triton.jit
def _glu(
    gate: tl.tensor,
    up: tl.tensor,
    dy: tl.tensor,
    y: tl.tensor,
    dgate: tl.tensor,
    dup: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    dy_stride: tl.tensor,
    gradient_stride: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes those of y, dgate and dup that are not None."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # what the GEMM wrote last is still in L2
    row, cols = row_and_columns(program, width, BLOCK, tl.int64)
    mask = cols < width
    g = tl.load(gate + row * gate_stride + cols, mask).to(tl.float32)
    u = tl.load(up + row * up_stride + cols, mask).to(tl.float32)
    d = 0.0 if dy is None else tl.load(dy + row * dy_stride + cols, mask).to(tl.float32)
    active, u, dg, du = gated(g, u, d, None, None, None, ACTIVATION)
    if y is not None:
        tl.store(y + row * width + cols, rounded(active, gate) * u, mask)
    if dgate is not None:
        tl.store(dgate + row * gradient_stride + cols, dg, mask)
    if dup is not None:
        tl.store(dup + row * gradient_stride + cols, du, mask)


def _launch(
    inputs: tuple[Tensor, ...], outputs: tuple[Tensor | None, ...], activation: str, packed: bool
) -> None:
    elements = inputs[0].numel()
    if not packed and all(t.is_contiguous() for t in inputs):  # one long row wastes no lane at a row's end
        width, rows = elements, [(t, 0) for t in inputs]
        block = _BLOCK
    else:
        width, rows = inputs[0].shape[-1], [as_rows(t) for t in inputs]
        block = min(_BLOCK, power_of_two(width))
    tensors, strides = zip(*[*rows, (None, 0)][:3])
    launch_often(
        _glu, (elements // width * cdiv(width, block),),
        (*tensors, *outputs), *strides, 2 * width if packed else width, width, activation, block,
        num_warps=warps(block, _PER_THREAD),
    )  # fmt: skip


def forward(gate: Tensor, up: Tensor | None, activation: str, y: Tensor) -> None:
    _launch(halves(gate, up), (y, None, None), activation, up is None)


def backward(
    gate: Tensor,
    up: Tensor | None,
    dy: Tensor,
    activation: str,
    needs: list[bool],
    dgate: Tensor | None,
    dup: Tensor | None,
    y: Tensor | None,
) -> None:
    gradients = halves(dgate, dup) if up is None else (dgate, dup)
    _launch((*halves(gate, up), dy), (y, *gradients), activation, up is None)
