"""The sums for a row's entropy and mean, which `reference.py` defines.

Reads the logits once, a program to a row, after cross entropy's statistics have found the shift.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ....core.kernels.elementary import exp
from ....core.kernels.launch import launch
from ...logits.kernel import columns, load_logits, times_exp, walk
from ...logits.reference import LogitTransform
from .reference import Moments

#: Bytes that a logit takes beside its slot in a head's scratch buffer.
WORKING_BYTES = 0


@triton.jit(do_not_specialize_on_alignment=["labels", "moments"])
def _add_up(
    logits: tl.tensor,
    transform: tl.tensor,
    labels: tl.tensor,
    moments: tl.tensor,
    stride: tl.tensor,
    ENTROPY: tl.constexpr,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    moments += 5 * token
    shift = tl.load(moments)
    tilted = tl.zeros((LANES,), tl.float32)
    summed = tl.zeros((LANES,), tl.float32)
    for start in range(0, tl.where(tl.load(labels + token) < 0, 0, VOCABULARY), 8 * LANES):
        cols = columns(start, LANES, VOCABULARY)
        z, _slope = load_logits(logits + token * stride, cols, transform, VOCABULARY)
        summed += tl.sum(z, 1)
        if ENTROPY:
            tilted += tl.sum(tl.where(cols < VOCABULARY, times_exp(z - shift, exp(z - shift)), 0.0), 1)
    tl.store(moments + 2, tl.sum(tilted))
    tl.store(moments + 3, tl.sum(summed))


def add_up(logits: Tensor, transform: LogitTransform, labels: Tensor, moments: Moments) -> None:
    vocabulary = logits.shape[1]
    lanes, num_warps = walk(vocabulary)
    launch(
        _add_up, (len(logits),),
        logits, tuple(transform), labels, moments.values, logits.stride(0), moments.entropy, vocabulary,
        lanes, num_warps=num_warps,
    )  # fmt: skip
