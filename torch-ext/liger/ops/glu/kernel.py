"""y = act(gate) * up, where act(x) = x * Φ(x) and Φ is what tells the activations apart.

Forward reads two tensors and writes one. Backward reads three and writes two, and y again if a
projection's gradient needs it.

In FP8 a row's scale needs the whole row. `_glu_to_fp8` holds a row's results in registers, as 16-bit pairs,
until it knows their largest magnitudes.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import as_rows, cdiv, hardware, launch_often, power_of_two, warps
from ...core.kernels.tiles import rounded, row_and_columns
from ...core.tensors import Maybe
from ..fp8.kernel import scale_of
from .reference import halves

_BLOCK = 1024
_PER_THREAD = 8
#: Of `_glu_to_fp8`: the most elements of a row that a thread should hold, in forward and in backward.
_HELD = (64, 32)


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


@triton.jit
def _narrowed(x: tl.tensor, like: tl.tensor, NVIDIA: tl.constexpr) -> tl.tensor:
    """`x` in the dtype that `like` points to. Converted in pairs, bf16 takes half the registers."""
    if NVIDIA and like.dtype.element_ty == tl.bfloat16:
        y = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, True, 2)
    else:
        y = x.to(like.dtype.element_ty)
    return y


@triton.jit
def _store_held(
    held: tl.tuple, scale: tl.tensor, wide: tl.tensor, wide_start: tl.tensor, data: tl.tensor,
    start: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for i in tl.static_range(len(held)):
        cols, values = i * BLOCK + tl.arange(0, BLOCK), held[i]
        if wide is not None:
            tl.store(wide + wide_start + cols, values, cols < WIDTH)
        if data is not None:
            tl.store(
                data + start + cols, (values.to(tl.float32) * (1.0 / scale)).to(tl.float8e4nv), cols < WIDTH
            )


@triton.jit
def _glu_to_fp8(
    gate: tl.tensor, up: tl.tensor, dy: tl.tensor, dgate: tl.tensor, dup: tl.tensor, y: tl.tensor,
    d_fp8: tl.tensor, d_scales: tl.tensor, y_fp8: tl.tensor, y_scales: tl.tensor,
    gate_stride: tl.tensor, up_stride: tl.tensor, dy_stride: tl.tensor, gradient_stride: tl.tensor,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a row, and writes the outputs that are not None. `d_fp8` has dgate beside dup."""
    row = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)  # what the GEMM wrote last is still in L2
    ys, dgs, dus = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    y_largest, d_largest = tl.zeros((BLOCK // 8,), tl.float32), tl.zeros((BLOCK // 8,), tl.float32)
    for i in tl.static_range((WIDTH + BLOCK - 1) // BLOCK):
        cols = i * BLOCK + tl.arange(0, BLOCK)
        g = tl.load(gate + row * gate_stride + cols, cols < WIDTH, other=0.0).to(tl.float32)
        u = tl.load(up + row * up_stride + cols, cols < WIDTH, other=0.0).to(tl.float32)
        d = (
            0.0
            if dy is None
            else tl.load(dy + row * dy_stride + cols, cols < WIDTH, other=0.0).to(tl.float32)
        )
        active, u, dg, du = gated(g, u, d, None, None, None, ACTIVATION)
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
    _store_held(ys, y_scale, y, row * WIDTH, y_fp8, row * WIDTH, WIDTH, BLOCK)
    _store_held(dgs, d_scale, dgate, row * gradient_stride, d_fp8, 2 * row * WIDTH, WIDTH, BLOCK)
    _store_held(dus, d_scale, dup, row * gradient_stride, d_fp8, (2 * row + 1) * WIDTH, WIDTH, BLOCK)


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


def _launch_to_fp8(
    inputs: tuple[Tensor, ...], outputs: tuple[Maybe, ...], activation: str, packed: bool
) -> None:
    width = inputs[0].shape[-1]
    count = warps(power_of_two(width), _HELD[len(inputs) == 3])
    tensors, strides = zip(*[*map(as_rows, inputs), (None, 0)][:3])
    launch_often(
        _glu_to_fp8, (inputs[0].numel() // width,),
        (*tensors, *outputs), *strides, 2 * width if packed else width, activation, width,
        32 * count * _PER_THREAD, hardware(inputs[0].device).nvidia, num_warps=count,
    )  # fmt: skip


def forward_to_fp8(gate: Tensor, up: Maybe, activation: str, y: Maybe, data: Tensor, scales: Tensor) -> None:
    _launch_to_fp8(halves(gate, up), (None, None, y, None, None, data, scales), activation, up is None)


def backward_to_fp8(
    gate: Tensor, up: Maybe, dy: Tensor, activation: str, dgate: Maybe, dup: Maybe, *others: Maybe
) -> None:
    """`others` are y, and the data and the scales of the gradients and of y."""
    gradients = halves(dgate, dup) if up is None and dgate is not None else (dgate, dup)
    _launch_to_fp8((*halves(gate, up), dy), (*gradients, *others), activation, up is None)
