"""The sums for a row's entropy and mean logit, in Triton. `reference.py` defines the moments."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ....core.kernels.elementary import exp
from ....core.kernels.launch import launch
from ...logits.kernel import block_columns, lanes_and_warps, load_logits, times_exp
from ...logits.reference import LogitTransform
from .reference import Moments

#: Temporary bytes for each logit, which the head counts against its budget.
WORKING_BYTES = 0


@triton.jit(do_not_specialize_on_alignment=["labels", "moments"])
def _moment_sums(
    logits: tl.tensor,
    transform: tl.tensor,
    labels: tl.tensor,
    moments: tl.tensor,
    stride: tl.tensor,
    ENTROPY: tl.constexpr,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Σ d exp(d) and Σ z, with d = z - shift for the shift that cross entropy's `statistics` has found.

    Reads the logits once, except those of ignored tokens. A program takes one row.
    """
    token = tl.program_id(0).to(tl.int64)
    moments += 5 * token
    shift = tl.load(moments)
    sum_d_exp = tl.zeros((LANES,), tl.float32)
    sum_z = tl.zeros((LANES,), tl.float32)
    for start in range(0, tl.where(tl.load(labels + token) < 0, 0, VOCABULARY), 8 * LANES):
        cols = block_columns(start, LANES, VOCABULARY)
        z, _slope = load_logits(logits + token * stride, cols, transform, VOCABULARY)
        sum_z += tl.sum(z, 1)
        if ENTROPY:
            sum_d_exp += tl.sum(tl.where(cols < VOCABULARY, times_exp(z - shift, exp(z - shift)), 0.0), 1)
    tl.store(moments + 2, tl.sum(sum_d_exp))
    tl.store(moments + 3, tl.sum(sum_z))


def fill_moments(logits: Tensor, transform: LogitTransform, labels: Tensor, moments: Moments) -> None:
    vocabulary = logits.shape[1]
    lanes, num_warps = lanes_and_warps(vocabulary)
    launch(
        _moment_sums, (len(logits),),
        logits, tuple(transform), labels, moments.values, logits.stride(0), moments.entropy, vocabulary,
        lanes, num_warps=num_warps,
    )  # fmt: skip
