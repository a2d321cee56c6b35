"""The chunk driver: the pass over tokens, and the two GEMMs that turn dlogits into dX and dW."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from ...core.autograd import gradient_like
from ...core.dispatch import backend, runs_kernels
from ...core.gemm import has_wide_products, multiply
from ...core.tensors import Maybe, wide_dtype
from ..cross_entropy.reference import Options
from ..gemm.dispatch import ragged_backend
from ..gemm.reference import Groups
from .arguments import Operands

# Every addition to a 16-bit dW rounds it again. Up to this many, the error stays near eager's.
_MOST_ROUNDED_ADDITIONS = 8

#: A loss's work on one chunk: `step(rows, x[rows], scratch)`. If gradients are wanted, it leaves
#: dlogits in `scratch`; it may leave out a factor for each row, and return those factors.
Step = Callable[[slice, Tensor, Tensor], Optional[Tensor]]

Gradients = tuple[Maybe, Maybe, Maybe]  # of the operands


def rows_of(tokens: Any, rows: slice) -> Any:
    """A named tuple of per-token tensors, cut to a chunk."""
    return type(tokens)(*(None if t is None else t[rows] for t in tokens))


def gradients_like(operands: Operands, needs: list[bool]) -> Gradients:
    dx, dweight, dbias = map(gradient_like, operands, needs)
    return dx, dweight, dbias


def epilogue_for(weight: Tensor, o: Options) -> Any:
    """The kernels whose GEMM does the loss's work in its epilogue, or None if they do not serve this head."""
    kernels = backend("head.linear_cross_entropy", weight) if runs_kernels(weight) else None
    return kernels if kernels is not None and kernels.supports(weight, o) else None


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


class Skipping(NamedTuple):
    """The tokens that count come first, and only the device knows how many each chunk has."""

    order: Tensor  # the token in each place
    used: Tensor  # for each chunk
    size: int

    @staticmethod
    def of(counted: Tensor, size: int) -> Skipping:
        starts = torch.arange(0, len(counted), size, device=counted.device)
        used = (counted.sum() - starts).clamp(0, size).int()
        return Skipping(torch.argsort(~counted, stable=True), used, size)

    def groups(self, rows: slice) -> Groups:
        return Groups(self.used[rows.start // self.size, None])

    def restored(self, values: Tensor | None) -> Tensor | None:
        return None if values is None else torch.empty_like(values).index_copy_(0, self.order, values)


def project(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """out = x @ weight.T, which is not rounded to the operands' dtype if `out` is wider."""
    if out.dtype == x.dtype or has_wide_products(x):
        return multiply(x, weight.T, out)
    x = x.to(out.dtype)
    for rows, columns in zip(weight.split(4096), out.split(4096, 1)):
        torch.mm(x, rows.to(out.dtype).T, out=columns)
    return out


def _used_dx(dlogits: Tensor, weight: Tensor, factors: Any, groups: Groups) -> Tensor:
    ragged, shape = ragged_backend(weight), (len(dlogits), weight.shape[1])
    parts = weight.new_empty((ragged.splits(dlogits, shape[1]), *shape), dtype=wide_dtype(weight.dtype))
    ragged.multiply(dlogits, weight[None], groups, parts)
    dx = weight.new_empty(shape)
    backend("scale", weight).scale_rows(parts[0] if len(parts) == 1 else parts.sum(0), factors, dx)
    return dx


def run(
    operands: Operands,
    needs: list[bool],
    counted: Tensor,
    step: Step,
    scratch: Tensor,
    accumulate_wide: bool,
    skipping: Skipping | None = None,
) -> Gradients:
    """Run `step` over x, (tokens, hidden), in chunks of the rows of `scratch`. Returns the needed gradients.

    A token that is not `counted` is passed on as zeros, so a NaN in it reaches nothing. With `skipping`,
    `counted` and the steps have the tokens in its order, and a step need not write the unused tiles.
    """
    x, weight, _ = operands
    dx, dweight, dbias = grads = gradients_like(operands, needs)
    if len(x) == 0:
        return dx, *(None if gradient is None else gradient.zero_() for gradient in grads[1:])  # type: ignore[return-value]
    size = len(scratch)
    starts = range(0, len(x), size)
    wide = wide_dtype(x.dtype)
    scale_rows = backend("scale", x).scale_rows

    hidden = x.new_empty((size, x.shape[1]))
    many = len(starts) > (1 if accumulate_wide else _MOST_ROUNDED_ADDITIONS)
    dw = dweight if dweight is None or not many or x.dtype == wide else torch.empty_like(dweight, dtype=wide)
    db = None if dbias is None else x.new_empty((len(weight), 1), dtype=wide)
    if db is not None and skipping is not None:
        scratch.zero_()  # its product reads every row

    for start in starts:
        rows = slice(start, min(start + size, len(x)))
        chunk, dlogits = hidden[: rows.stop - start], scratch[: rows.stop - start]
        own = x[rows] if skipping is None else torch.index_select(x, 0, skipping.order[rows], out=chunk)
        scale_rows(own, counted[rows], chunk)
        with torch.autocast(x.device.type, enabled=False):
            factors = step(rows, chunk, dlogits)
            if skipping is not None and factors is None:
                factors = counted[rows]
            if dx is not None and skipping is not None:
                dx.index_copy_(
                    0, skipping.order[rows], _used_dx(dlogits, weight, factors, skipping.groups(rows))
                )
            elif dx is not None and factors is None:
                multiply(dlogits, weight, dx[rows])
            elif dx is not None:
                scale_rows(multiply(dlogits, weight, torch.empty_like(chunk, dtype=wide)), factors, dx[rows])
            if dw is not None:
                if factors is not None:
                    scale_rows(chunk, factors, chunk)
                if skipping is None:
                    multiply(dlogits.T, chunk, dw, add=start > 0)
                else:
                    ragged_backend(x).outer(dlogits, chunk, skipping.groups(rows), dw[None], start > 0)
            if db is not None:
                column = x.new_ones(len(chunk)) if factors is None else factors.to(x.dtype)
                multiply(dlogits.T, column[:, None], db, add=start > 0)

    for gradient, total in ((dweight, dw), (dbias, db)):
        if gradient is not None and total is not None and total is not gradient:
            gradient.copy_(total.view_as(gradient))
    return grads
