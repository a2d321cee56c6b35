"""The chunk loop of the LM-head losses.

It cuts the tokens into chunks whose logits fit the memory budget, and calls the loss's step on each. The step
leaves dlogits in a scratch buffer, and the loop turns them into dX, and adds their share to dW.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Optional, TypeVar

import torch
from torch import Tensor

from ...core.autograd import gradient_like
from ...core.dispatch import backend, runs_kernels
from ...core.tensors import wide_dtype
from ..cross_entropy.reference import TermOptions
from .arguments import LogitOperands
from .products import Chunk, LogitGradient
from .schedule import ChunkSchedule

# Each chunk that is added to a 16-bit dW rounds it again. Up to this many chunks the error stays close to
# eager PyTorch's; with more, dW is accumulated in fp32.
_MOST_ROUNDED_ADDITIONS = 8

#: A loss's work on one chunk, `step(chunk, scratch)`. If gradients are needed, it leaves dlogits in
#: `scratch`. It may leave out a factor of each row and return those factors, which the loop applies to
#: smaller matrices.
ChunkStep = Callable[[Chunk, Tensor], Optional[Tensor]]

_PerToken = TypeVar("_PerToken", bound=NamedTuple)


class HeadGradients(NamedTuple):
    """The gradients of the `LogitOperands`, in the same order. Those that are not needed are None."""

    dx: Tensor | None
    dweight: Tensor | None
    dbias: Tensor | None
    dlow_x: Tensor | None = None
    dlow_weight: Tensor | None = None


def slice_tokens(tokens: _PerToken, rows: slice) -> _PerToken:
    """A named tuple of per-token tensors, with each tensor sliced to a chunk's rows."""
    return tokens._make([None if t is None else t[rows] for t in tokens])


def gradients_like(operands: Sequence[Tensor | None], needs: Sequence[bool]) -> HeadGradients:
    return HeadGradients(*map(gradient_like, operands, needs))


def epilogue_for(weight: Tensor, options: TermOptions) -> ModuleType | None:
    """The module that fuses cross entropy into the GEMM's epilogue, or None if it cannot serve this head."""
    kernels = backend("head.linear_cross_entropy", weight) if runs_kernels(weight) else None
    return kernels if kernels is not None and kernels.supports(weight, options) else None


def skips_ignored(skip_ignored: bool | None, weight: Tensor) -> bool:
    """Whether to skip ignored tokens.

    By default, only where our ragged GEMMs are within a few percent of cuBLAS: on Hopper, in bf16.
    """
    return epilogue_for(weight, TermOptions()) is not None if skip_ignored is None else skip_ignored


def _padded(vocabulary: int) -> int:
    """The row stride of a logits buffer: a multiple of 128 bytes at any vocabulary, for TMA and cuBLAS."""
    return -(-vocabulary // 64) * 64


def logits_buffer(
    weight: Tensor, tokens: int, needed: bool = True, dtype: torch.dtype | None = None
) -> Tensor:
    """The scratch buffer for a chunk's logits. If they are not `needed`, it has the rows but no columns."""
    vocabulary = weight.shape[0] if needed else 0
    return weight.new_empty((tokens, _padded(vocabulary)), dtype=dtype)[:, :vocabulary]


def tokens_per_chunk(tokens: int, weights: list[Tensor], working_bytes: int, scratch_bytes: int) -> int:
    """The chunk size at which the logits of these heads fit `scratch_bytes`.

    `working_bytes` is what a loss needs in temporaries, for each token and class.
    """
    token_bytes = sum(_padded(len(w)) * w.itemsize for w in weights)
    token_bytes += _padded(max(map(len, weights))) * working_bytes
    fitting = scratch_bytes // token_bytes
    if fitting == 0:
        raise ValueError(
            f"scratch_bytes is {scratch_bytes}, expected at least {token_bytes}: one token's logits"
        )
    if tokens <= fitting:
        return max(tokens, 1)
    # dX's GEMM has few tiles and a long reduction, so a partly filled last wave is expensive. Round the chunk
    # down to whole tiles.
    size = next(fitting // tile * tile for tile in (2048, 128, 1) if fitting >= tile)
    # A last chunk of a few tokens would still read the weight twice and rewrite dW. If the budget allows, the
    # other chunks grow to absorb it.
    chunks, rest = divmod(tokens, size)
    wider = -(-tokens // (128 * chunks)) * 128
    return wider if 0 < rest <= size // 4 and wider <= fitting else size


def _accumulators(grads: HeadGradients, in_fp32: bool, add: bool) -> list[Tensor | None]:
    """The buffers in which dW, dbias and dB are accumulated. The last two are small, and always get fp32.

    With `add`, they start from the values in `grads`.
    """

    def accumulator(gradient: Tensor | None, wide: bool) -> Tensor | None:
        if gradient is None or not wide or gradient.dtype == wide_dtype(gradient.dtype):
            return gradient
        return gradient.float() if add else torch.empty_like(gradient, dtype=torch.float32)

    return [
        accumulator(grads.dweight, in_fp32),
        accumulator(grads.dbias, True),
        accumulator(grads.dlow_weight, True),
    ]


def run(
    head: LogitOperands,
    needs: Sequence[bool],
    schedule: ChunkSchedule,
    step: ChunkStep,
    scratch: Tensor,
    accumulate_fp32: bool,
    onto: HeadGradients | None = None,
) -> HeadGradients:
    """Runs `step` on each chunk of the tokens, and returns the gradients that `needs` asks for.

    Given gradients `onto`, it adds to their dW, dbias and dB. If `schedule` skips tokens, a step need not
    write the rows of `scratch` in skipped tiles, and it might not be called at all for a chunk that is
    skipped whole.
    """
    x, weight, _, low_x, low_weight = head
    dx, dweight, dbias, dlow_x, dlow_weight = grads = onto or gradients_like(head, needs)
    parameter_grads = dweight, dbias, dlow_weight
    if len(x) == 0:
        for gradient in parameter_grads:
            if gradient is not None and onto is None:
                gradient.zero_()
        return grads
    starts = range(0, len(x), schedule.size)
    in_fp32 = len(starts) > (1 if accumulate_fp32 else _MOST_ROUNDED_ADDITIONS)
    dw, db, dlow = totals = _accumulators(grads, in_fp32, add=onto is not None)
    buffers: list[Any] = [None if t is None else t.new_empty((schedule.size, t.shape[1])) for t in (x, low_x)]

    for start in starts:
        if start > 0 and (ignored := schedule.ignored_from(start)) is not None:
            for gradient in (dx, dlow_x):
                if gradient is not None:
                    gradient.index_fill_(0, ignored, 0)
            break
        rows, add = slice(start, min(start + schedule.size, len(x))), start > 0 or onto is not None
        chunk_low_x = None if low_x is None else schedule.gather(low_x, rows, buffers[1])
        groups = schedule.groups(rows)
        chunk = Chunk(rows, groups, schedule.gather(x, rows, buffers[0]), weight, chunk_low_x, low_weight)
        values = scratch[: rows.stop - start]
        with torch.autocast(x.device.type, enabled=False):
            factors = step(chunk, values)
            if groups is not None and factors is None:
                factors = schedule.counted[rows]
            dlogits = LogitGradient(values, factors, groups)
            if dx is not None:
                with schedule.scatter(dx, rows) as out:
                    dlogits.input_gradient(weight, out)
            if dw is not None:
                dlogits.weight_gradient(chunk.x, dw, add)
            if db is not None:
                dlogits.weight_gradient(x.new_ones((len(values), 1)), db[:, None], add)
            if dlow_x is not None and dlow is not None and dlogits.can_fuse_low_rank(chunk.low_x):
                with schedule.scatter(dlow_x, rows) as out:
                    dlogits.low_rank_gradients(chunk.low_x, chunk.low_weight, out, dlow, add)
                continue
            if dlow_x is not None:
                with schedule.scatter(dlow_x, rows) as out:
                    dlogits.input_gradient(chunk.low_weight, out)
            if dlow is not None:
                dlogits.weight_gradient(chunk.low_x, dlow, add)

    for gradient, total in zip(parameter_grads, totals):
        if gradient is not None and total is not None and total is not gradient:
            gradient.copy_(total)
    return grads
