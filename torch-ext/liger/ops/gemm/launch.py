"""The host side of our GEMMs: alignment, TMA descriptors or pointer layouts, and the persistent launch."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...core.kernels.launch import cdiv, hardware, launch_cached
from .loaders import PointerLayout
from .schedule import GemmTiling


def is_aligned(x: Tensor) -> bool:
    """Whether TMA can address `x`: its rows are contiguous, and each starts on a 16-byte boundary."""
    *strides, last = x.stride()
    return last == 1 and all(strides) and math.gcd(x.data_ptr(), x.itemsize * math.gcd(*strides)) % 16 == 0


def aligned(x: Tensor) -> Tensor:
    """`x` if it `is_aligned`, and otherwise a copy with padded rows."""
    if is_aligned(x):
        return x
    return x.new_empty((*x.shape[:-1], cdiv(x.shape[-1], 8) * 8))[..., : x.shape[-1]].copy_(x)


def descriptor(x: Tensor | None, *block_shape: int) -> TensorDescriptor | None:
    """The TMA descriptor of an input. It describes `aligned(x)`, which may be a copy."""
    return None if x is None else TensorDescriptor.from_tensor(aligned(x), list(block_shape))


def output_descriptor(out: Tensor | None, *block_shape: int) -> TensorDescriptor | None:
    """The TMA descriptor of an output. It refuses one that is not aligned: a copy would get the results."""
    if out is None:
        return None
    if not is_aligned(out):
        raise ValueError(
            f"out has strides {out.stride()} and storage offset {out.storage_offset()} in {out.dtype}, "
            "expected contiguous rows that each start on a 16-byte boundary"
        )
    return TensorDescriptor.from_tensor(out, list(block_shape))


def is_transposed(weights: Tensor) -> bool:
    """Whether a stack of (k, n) matrices is stored as (n, k), the way `nn.Linear` stores its weight."""
    return weights.stride(2) != 1


def weights_descriptor(weights: Tensor | None, t: GemmTiling, transposed: bool) -> TensorDescriptor | None:
    """The descriptor of a stack of (k, n) matrices, as `load_rows_and_weights` takes it."""
    if weights is None:
        return None
    return descriptor(weights.mT, 1, t.n, t.k) if transposed else descriptor(weights, 1, t.k, t.n)


def pointer_layout(x: Tensor, block_shape: Sequence[int], is_input: bool) -> PointerLayout:
    """What replaces the descriptor of an aligned `x` on a GPU without TMA.

    An input's width is rounded up to 16 bytes, because a mask that ends inside a vector makes loads scalar.
    """
    vector = 16 // x.itemsize if is_input else 1
    matrix_stride = x.stride(0) if is_input and x.dim() == 3 else 0
    width = cdiv(x.shape[-1], vector) * vector
    return PointerLayout(width, x.stride(-2), block_shape[-2], block_shape[-1], matrix_stride)


def launch_tiles(
    kernel: triton.JITFunction, like: Tensor, tiles: int, t: GemmTiling, constants: Hashable,
    descriptors: Sequence[TensorDescriptor | None], tensors: Sequence[Tensor | None], *values: Hashable,
) -> None:  # fmt: skip
    """Launches a `main_loop` kernel on the device of `like`, with as many programs as can be resident.

    The kernel's arguments are `*descriptors, *tensors, *values, T, C`. `tiles` may be an upper bound.
    """
    programs = min(tiles, hardware(like.device).processors * t.programs_per_processor)
    launch_cached(
        kernel, (programs,), tuple(tensors), *values, t, constants,
        descriptors=tuple(descriptors), num_warps=t.warps, num_stages=t.stages,
    )  # fmt: skip
