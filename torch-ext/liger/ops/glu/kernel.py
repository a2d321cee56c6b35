"""y = act(gate) * up, where act(x) = x * Φ(x): Φ is the sigmoid for SiLU, and the normal CDF for GELU.

Forward reads two tensors and writes one. Backward reads three and writes two, and can also recompute y, so
that the next projection does not have to save it for its weight's gradient.

Each of the two kernels is both forward and backward, and both get their values from `_load_and_gate`. They
differ in how they store. `_glu` is elementwise. `_glu_to_fp8` also casts to FP8, where a row's scale depends
on the whole row: it holds the row's results in registers, in 16 bits, until it knows their largest magnitude.

If `up` is None, gate and up are *packed*: the two halves of each row of `gate`. So are their gradients.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import as_rows, cdiv, hardware, launch_cached, power_of_two, warps
from ...core.kernels.tiles import rounded, row_and_columns
from ..fp8.kernel import scale_of
from .reference import halves

#: The elements that a program of `_glu` takes, and how many a thread of either kernel loads at once.
_BLOCK, _PER_THREAD = 1024, 8
#: The most elements of a row that a thread of `_glu_to_fp8` should hold. Backward has more results for each.
_HELD_IN_FORWARD, _HELD_IN_BACKWARD = 64, 32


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
        # (1 + tanh(u)) / 2 = sigmoid(2u), and 1.5957… = 2√(2/π). Φ is flat long before x² = 10⁴, and
        # clamping there avoids inf * 0 in the slope.
        square = tl.minimum(x * x, 1e4)
        e = tl.exp(-1.5957691216057308 * tl.abs(x) * (1 + 0.044715 * square))
        larger = 1 / (1 + e)  # of Φ and 1 - Φ; the smaller is e times it, since a subtraction would cancel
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
    """Forward and backward of y = g Φ(alpha g) * (u + lift), in fp32, where `d` is the gradient of y.

    Returns y's two factors, so that the caller can round the first as PyTorch would, and then dg and du.
    `alpha`, `lift` and `bounds` serve the experts' variants of the gate, and None switches each off. `bounds`
    are three clamps: of |u|, of g from above, and of g's activation from above.
    """
    if bounds is not None:
        u_limit, g_limit, active_limit = bounds
        g_clamped, u_clamped = g > g_limit, tl.abs(u) > u_limit
        g = tl.where(g_clamped, g_limit, g)
        u = tl.where(u_clamped, tl.where(u < 0, -u_limit, u_limit), u)
    scaled = g if alpha is None else alpha * g
    phi, slope = _phi(scaled, ACTIVATION)
    active, slope = g * phi, phi + scaled * slope
    if bounds is not None:
        slope = tl.where(g_clamped | (active > active_limit), 0.0, slope)
        active = tl.where(active > active_limit, active_limit, active)
    if lift is not None:
        u += lift
    du = d * active
    if bounds is not None:
        du = tl.where(u_clamped, 0.0, du)
    return active, u, d * u * slope, du


@triton.jit
def _load_and_gate(
    inputs: tl.tuple, strides: tl.tuple, row: tl.tensor, cols: tl.tensor, mask: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Loads those columns of a row of gate, up and dy (None in forward), and returns what `gated` does."""
    gate, up, dy = inputs
    gate_stride, up_stride, dy_stride = strides
    g = tl.load(gate + row * gate_stride + cols, mask, other=0.0).to(tl.float32)
    u = tl.load(up + row * up_stride + cols, mask, other=0.0).to(tl.float32)
    d = 0.0 if dy is None else tl.load(dy + row * dy_stride + cols, mask, other=0.0).to(tl.float32)
    return gated(g, u, d, None, None, None, ACTIVATION)


@triton.jit
def _glu(
    gate: tl.tensor, up: tl.tensor, dy: tl.tensor, y: tl.tensor, dgate: tl.tensor, dup: tl.tensor,
    strides: tl.tuple, gradient_stride: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one block of one row, and writes those of y, dgate and dup that are not None."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # in reverse: the GEMM's last rows are still in L2
    row, cols = row_and_columns(program, width, BLOCK, tl.int64)
    mask = cols < width
    active, u, dg, du = _load_and_gate((gate, up, dy), strides, row, cols, mask, ACTIVATION)
    if y is not None:
        tl.store(y + row * width + cols, rounded(active, gate) * u, mask)
    if dgate is not None:
        tl.store(dgate + row * gradient_stride + cols, dg, mask)
    if dup is not None:
        tl.store(dup + row * gradient_stride + cols, du, mask)


@triton.jit
def _narrowed(x: tl.tensor, like: tl.tensor, NVIDIA: tl.constexpr) -> tl.tensor:
    """`x` in the dtype that `like` points to. Converting in pairs packs two bf16 values into a register."""
    if NVIDIA and like.dtype.element_ty == tl.bfloat16:
        y = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, True, 2)
    else:
        y = x.to(like.dtype.element_ty)
    return y


@triton.jit
def _store_held_row(
    blocks: tl.tuple, scale: tl.tensor, out: tl.tensor, start: tl.tensor, out_fp8: tl.tensor,
    fp8_start: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Stores a row that is held as `blocks`: as it is in `out`, and over `scale` in `out_fp8`, if given."""
    for i in tl.static_range(len(blocks)):
        cols, values = i * BLOCK + tl.arange(0, BLOCK), blocks[i]
        if out is not None:
            tl.store(out + start + cols, values, cols < WIDTH)
        if out_fp8 is not None:
            mask, pointers = cols < WIDTH, out_fp8 + fp8_start + cols
            tl.store(pointers, (values.to(tl.float32) * (1.0 / scale)).to(tl.float8e4nv), mask)


@triton.jit
def _glu_to_fp8(
    gate: tl.tensor, up: tl.tensor, dy: tl.tensor, y: tl.tensor, dgate: tl.tensor, dup: tl.tensor,
    d_fp8: tl.tensor, d_scales: tl.tensor, y_fp8: tl.tensor, y_scales: tl.tensor,
    strides: tl.tuple, gradient_stride: tl.tensor,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a whole row, and writes the outputs that are not None.

    A row of `d_fp8` is dgate followed by dup, under one scale, as the GEMMs of their projections take them.
    """
    row = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)  # in reverse, as in `_glu`
    ys, dgs, dus = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    y_largest, d_largest = tl.zeros((BLOCK // 8,), tl.float32), tl.zeros((BLOCK // 8,), tl.float32)
    for i in tl.static_range((WIDTH + BLOCK - 1) // BLOCK):
        cols = i * BLOCK + tl.arange(0, BLOCK)
        active, u, dg, du = _load_and_gate((gate, up, dy), strides, row, cols, cols < WIDTH, ACTIVATION)
        product = _narrowed(active, gate, NVIDIA).to(tl.float32) * u
        ys += (_narrowed(product, gate, NVIDIA),)
        dgs += (_narrowed(dg, gate, NVIDIA),)
        dus += (_narrowed(du, gate, NVIDIA),)
        # Each thread reduces its own eight elements, which takes one register and no barrier.
        y_largest = tl.maximum(y_largest, tl.max(tl.reshape(tl.abs(product), (BLOCK // 8, 8)), 1))
        larger = tl.maximum(tl.abs(dg), tl.abs(du))
        d_largest = tl.maximum(d_largest, tl.max(tl.reshape(larger, (BLOCK // 8, 8)), 1))
    y_scale, d_scale = scale_of(rounded(tl.max(y_largest), gate)), scale_of(rounded(tl.max(d_largest), gate))
    if y_scales is not None:
        tl.store(y_scales + row, y_scale)
    if d_scales is not None:
        tl.store(d_scales + row, d_scale)
    _store_held_row(ys, y_scale, y, row * WIDTH, y_fp8, row * WIDTH, WIDTH, BLOCK)
    _store_held_row(dgs, d_scale, dgate, row * gradient_stride, d_fp8, 2 * row * WIDTH, WIDTH, BLOCK)
    _store_held_row(dus, d_scale, dup, row * gradient_stride, d_fp8, (2 * row + 1) * WIDTH, WIDTH, BLOCK)


def _launch(
    gate: Tensor, up: Tensor | None, dy: Tensor | None, activation: str, y: Tensor | None,
    dgate: Tensor | None, dup: Tensor | None, fp8: tuple[Tensor | None, ...] = (),
) -> None:  # fmt: skip
    """Launches `_glu`, or `_glu_to_fp8` if `fp8` has that kernel's four FP8 outputs."""
    packed = up is None
    if up is None:
        gate, up = halves(gate, None)
        if dgate is not None:
            dgate, dup = halves(dgate, None)
    elements = gate.numel()
    contiguous = gate.is_contiguous() and up.is_contiguous() and (dy is None or dy.is_contiguous())
    if contiguous and not packed and not fp8:
        width, strides, block = elements, (0, 0, 0), _BLOCK  # as one long row, which wastes no lanes
    else:
        width = gate.shape[-1]
        (gate, gate_stride), (up, up_stride) = as_rows(gate), as_rows(up)
        dy, dy_stride = (None, 0) if dy is None else as_rows(dy)
        strides, block = (gate_stride, up_stride, dy_stride), min(_BLOCK, power_of_two(width))
    tensors, rows = (gate, up, dy, y, dgate, dup), elements // width
    gradient_stride = 2 * width if packed else width
    if fp8:
        num_warps = warps(power_of_two(width), _HELD_IN_FORWARD if dy is None else _HELD_IN_BACKWARD)
        launch_cached(
            _glu_to_fp8, (rows,), (*tensors, *fp8), strides, gradient_stride, activation, width,
            32 * num_warps * _PER_THREAD, hardware(gate.device).nvidia, num_warps=num_warps,
        )  # fmt: skip
    else:
        launch_cached(
            _glu, (rows * cdiv(width, block),), tensors, strides, gradient_stride, width, activation, block,
            num_warps=warps(block, _PER_THREAD),
        )  # fmt: skip


def forward(
    gate: Tensor,
    up: Tensor | None,
    activation: str,
    y: Tensor | None,
    y_fp8: Tensor | None = None,
    y_scales: Tensor | None = None,
) -> None:
    """Fills the output of `op.forward`. `ops/fp8/producers.py` also asks for y in FP8."""
    _launch(gate, up, None, activation, y, None, None, () if y_fp8 is None else (None, None, y_fp8, y_scales))


def backward(
    gate: Tensor, up: Tensor | None, dy: Tensor, activation: str, needs: list[bool],
    dgate: Tensor | None, dup: Tensor | None, y: Tensor | None, *fp8: Tensor | None,
) -> None:  # fmt: skip
    """Fills the outputs of `op.backward`. `fp8` is empty, or data and scales of the gradients, then of y."""
    _launch(gate, up, dy, activation, y, dgate, dup, fp8)
