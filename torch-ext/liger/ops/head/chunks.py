"""The chunk driver: the pass over tokens, which gives each chunk to a loss and collects the gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from ...core.autograd import gradient_like
from ...core.dispatch import backend, runs_kernels
from ...core.reading import Reading
from ...core.tensors import Maybe, wide_dtype
from ..cross_entropy.reference import Options
from ..gemm.reference import Groups
from .arguments import Linear
from .products import Chunk, LogitGradient

# Every addition to a 16-bit dW rounds it again. Up to this many, the error stays near eager's.
_MOST_ROUNDED_ADDITIONS = 8

#: A loss's work on one chunk: `step(chunk, scratch)`. If gradients are wanted, it leaves
#: dlogits in `scratch`; it may leave out a factor for each row, and return those factors.
Step = Callable[[Chunk, Tensor], Optional[Tensor]]

Gradients = tuple[Maybe, Maybe, Maybe, Maybe, Maybe]  # of the operands of `Linear`


def rows_of(tokens: Any, rows: slice) -> Any:
    """A named tuple of per-token tensors, cut to a chunk."""
    return type(tokens)(*(None if t is None else t[rows] for t in tokens))


def gradients_like(operands: Sequence[Maybe], needs: Sequence[bool]) -> Any:
    return tuple(map(gradient_like, operands, needs))


def epilogue_for(weight: Tensor, o: Options) -> Any:
    """The kernels whose GEMM does the loss's work in its epilogue, or None if they do not serve this head."""
    kernels = backend("head.linear_cross_entropy", weight) if runs_kernels(weight) else None
    return kernels if kernels is not None and kernels.supports(weight, o) else None


def skips(skip_ignored: bool | None, weight: Tensor) -> bool:
    """By default, where the ragged GEMMs are within a few percent of the library's: on Hopper in bf16."""
    return epilogue_for(weight, Options()) is not None if skip_ignored is None else skip_ignored


def _padded(vocabulary: int) -> int:
    """Rows of logits start on 128-byte bounds, whatever the vocabulary: TMA and GEMMs want that."""
    return -(-vocabulary // 64) * 64


def logits_buffer(
    weight: Tensor, tokens: int, needed: bool = True, dtype: torch.dtype | None = None
) -> Tensor:
    """Room for a chunk's logits. If none are `needed`, it only tells the chunk's size."""
    vocabulary = weight.shape[0] if needed else 0
    return weight.new_empty((tokens, _padded(vocabulary)), dtype=dtype)[:, :vocabulary]


def tokens_per_chunk(tokens: int, weights: list[Tensor], working_bytes: int, scratch_bytes: int) -> int:
    """The chunk at which these heads' logits fit, with `working_bytes` more for each column."""
    token_bytes = sum(_padded(len(w)) * w.itemsize for w in weights)
    token_bytes += _padded(max(map(len, weights))) * working_bytes
    fitting = scratch_bytes // token_bytes
    if fitting == 0:
        raise ValueError(
            f"scratch_bytes is {scratch_bytes}, expected at least {token_bytes}: one token's logits"
        )
    if tokens <= fitting:
        return max(tokens, 1)
    # dX is a GEMM of few tiles with a long inner dimension, so a ragged last wave costs dearly.
    size = next(fitting // tile * tile for tile in (2048, 128, 1) if fitting >= tile)
    # A last chunk of a few tokens still reads the weight twice and rewrites dW. The others take them.
    chunks, rest = divmod(tokens, size)
    wider = -(-tokens // (128 * chunks)) * 128
    return wider if 0 < rest <= size // 4 and wider <= fitting else size


class Schedule(NamedTuple):
    """The order in which the tokens are taken, `size` at a time. A step sees the tokens in that order.

    To skip the ignored tokens, those that count come first, and only the device knows how many a chunk has.
    The host launches the empty chunks too, unless the device is ahead of it and has told it the count.
    """

    size: int
    counted: Tensor  # in that order
    order: Any = None  # the token in each place, if any are skipped
    used: Any = None  # for each chunk
    reading: Reading | None = None  # of the number of tokens that count

    @staticmethod
    def of(counted: Tensor, size: int, skip: bool, in_lockstep: bool = False) -> Schedule:
        """Ranks whose steps hold a collective are `in_lockstep`: each must take every chunk."""
        if not skip:
            return Schedule(size, counted)
        count = counted.sum()
        reading = Reading(count) if len(counted) > size and not in_lockstep else None
        starts = torch.arange(0, len(counted), size, device=counted.device)
        order = torch.argsort(~counted, stable=True)
        return Schedule(size, counted[order], order, (count - starts).clamp(0, size).int(), reading)

    def is_known_empty_from(self, start: int) -> bool:
        count = None if self.reading is None else self.reading.if_arrived()
        return count is not None and count <= start

    def groups(self, rows: slice) -> Groups | None:
        return None if self.order is None else Groups(self.used[rows.start // self.size, None])

    def arranged(self, values: Any, rows: slice = slice(None)) -> Any:
        """Per-token `values`, or None, in this order."""
        if values is None:
            return None
        return values[rows] if self.order is None else values.index_select(0, self.order[rows])

    def restored(self, values: Any) -> Any:
        """The inverse of `arranged`."""
        if values is None or self.order is None:
            return values
        return values.new_empty(values.shape).index_copy_(0, self.order, values)

    def gather(self, values: Tensor, rows: slice, buffer: Tensor) -> Tensor:
        """A chunk's rows in `buffer`. An ignored token becomes zeros, so a NaN in it reaches nothing."""
        out = buffer[: rows.stop - rows.start]
        own = values[rows] if self.order is None else torch.index_select(values, 0, self.order[rows], out=out)
        backend("scale", values).scale_rows(own, self.counted[rows], out)
        return out

    @contextlib.contextmanager
    def writing(self, values: Tensor, rows: slice) -> Iterator[Tensor]:
        """Room for a chunk's rows, which end up in their tokens' places in `values`."""
        out = values[rows] if self.order is None else torch.empty_like(values[rows])
        yield out
        if self.order is not None:
            values.index_copy_(0, self.order[rows], out)


def _totals(grads: Gradients, in_fp32: bool, add: bool) -> list[Any]:
    """Where dW, the bias's gradient and dB are summed. The last two are small, and always in fp32."""

    def total(gradient: Maybe, wide: bool) -> Maybe:
        if gradient is None or not wide or gradient.dtype == wide_dtype(gradient.dtype):
            return gradient
        return gradient.float() if add else torch.empty_like(gradient, dtype=torch.float32)

    return [total(grads[1], in_fp32), total(grads[2], True), total(grads[4], True)]


def run(
    head: Linear,
    needs: Sequence[bool],
    schedule: Schedule,
    step: Step,
    scratch: Tensor,
    accumulate_wide: bool,
    onto: Gradients | None = None,
) -> Gradients:
    """Run `step` on each chunk of the tokens, and return the needed gradients.

    Given gradients `onto`, it adds its sums over the tokens to those. A step need not write the rows of
    `scratch` in the tiles that `schedule` skips, and may not be called for a chunk that it skips whole.
    """
    x, weight, _, low_x, low_weight = head
    dx, dweight, dbias, dlow_x, dlow_weight = grads = onto or gradients_like(head, needs)
    sums = dweight, dbias, dlow_weight
    if len(x) == 0:
        for gradient in sums:
            if gradient is not None and onto is None:
                gradient.zero_()
        return grads
    starts = range(0, len(x), schedule.size)
    many = len(starts) > (1 if accumulate_wide else _MOST_ROUNDED_ADDITIONS)
    dw, db, dlow = totals = _totals(grads, many, add=onto is not None)
    buffers: list[Any] = [None if t is None else t.new_empty((schedule.size, t.shape[1])) for t in (x, low_x)]

    for start in starts:
        if start > 0 and schedule.is_known_empty_from(start):
            for per_token in (dx, dlow_x):
                if per_token is not None:
                    per_token.index_fill_(0, schedule.order[start:], 0)
            break
        rows, add = slice(start, min(start + schedule.size, len(x))), start > 0 or onto is not None
        own_low = None if low_x is None else schedule.gather(low_x, rows, buffers[1])
        groups = schedule.groups(rows)
        chunk = Chunk(rows, groups, schedule.gather(x, rows, buffers[0]), weight, own_low, low_weight)
        values = scratch[: rows.stop - start]
        with torch.autocast(x.device.type, enabled=False):
            factors = step(chunk, values)
            if groups is not None and factors is None:
                factors = schedule.counted[rows]
            dlogits = LogitGradient(values, factors, groups)
            if dx is not None:
                with schedule.writing(dx, rows) as out:
                    dlogits.per_token(weight, out)
            if dw is not None:
                dlogits.summed(chunk.x, dw, add)
            if db is not None:
                dlogits.summed(x.new_ones((len(values), 1)), db[:, None], add)
            at_once = dlow_x is not None and dlow is not None and dlogits.reads_once_for(chunk.low_x)
            if dlow_x is not None:
                with schedule.writing(dlow_x, rows) as out:
                    if at_once:
                        dlogits.both(chunk.low_x, chunk.low_weight, out, dlow, add)
                    else:
                        dlogits.per_token(chunk.low_weight, out)
            if dlow is not None and not at_once:
                dlogits.summed(chunk.low_x, dlow, add)

    for gradient, total in zip(sums, totals):
        if gradient is not None and total is not gradient:
            gradient.copy_(total)
    return grads
