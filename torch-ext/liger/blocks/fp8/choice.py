"""Which devices and which projections support FP8, and from how many tokens it is faster.

The choice depends on shapes alone. If it depended on what is trained, a policy and its reference model would
compute one batch in different precisions, and FP8's rounding error would count as a difference between them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from ...ops.fp8.reference import MULTIPLE
from ..plan import Plan
from ..projection import Projection

# The cost model measures time in bytes: one unit is the time that memory takes to move one byte.
#: The time that an FP8 GEMM saves over a 16-bit one, for each weight and token.
_SAVED_PER_PRODUCT = 1 / 275
#: The memory traffic that FP8 adds: for each weight, which is cast in forward and in backward; and in each
#: GEMM, for each input and output feature of a token.
_BYTES_PER_WEIGHT, _BYTES_PER_FEATURE = 6, 1.5
#: The FLOPs from which a layer's forward GEMMs take longer than the CPU needs to launch the layer. The first
#: is from the benchmark `fp8-sizes`. The second is from the trainer's, where a layer on packed tokens is a
#: single segment. Both were measured on an H200.
_GPU_BOUND_FLOPS, _GPU_BOUND_FLOPS_IN_ONE_SEGMENT = 1.1e12, 8e11


@functools.cache
def why_no_fp8(device: torch.device) -> str | None:
    """Why the device cannot run FP8 GEMMs, or None if it can."""
    if device.type != "cuda":
        return f"the {device.type} device has no FP8 tensor cores that liger can use"
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip is not None:
        return f"the {card.name} has no FP8 tensor cores that liger can use"
    if (card.major, card.minor) < (8, 9):
        return f"the {card.name} (sm{card.major}{card.minor}) has no FP8 tensor cores"
    return None


def why_unsupported(group: Sequence[Projection], autocast: torch.dtype | None) -> str | None:
    """Why a group of projections cannot run in FP8, or None. One member that cannot rules out all."""
    for member in group:
        if member.in_features % MULTIPLE or member.out_features % MULTIPLE or not member.out_features:
            sizes = f"{member.in_features} to {member.out_features} features"
            return f"a projection of this input has {sizes}, and FP8 takes multiples of {MULTIPLE}"
    dtypes = {autocast if autocast and member.dtype != torch.float64 else member.dtype for member in group}
    if dtypes not in ({torch.bfloat16}, {torch.float16}):
        return "it does not compute in 16 bits: load the model in bfloat16, or use autocast"
    return None


def min_tokens_for_gpu_gain(group: Sequence[Projection]) -> float:
    """The number of tokens from which FP8 saves GPU time, by a rough cost model of Hopper. It may be inf."""
    widths = group[0].in_features, sum(member.out_features for member in group)
    # For each weight and token, over the three GEMMs: y, dx and dW.
    gain = 3 * (_SAVED_PER_PRODUCT - sum(_BYTES_PER_FEATURE / width for width in widths))
    return math.inf if gain <= 0 else math.ceil(_BYTES_PER_WEIGHT / gain)


def min_tokens_to_hide_cpu(plan: Plan) -> int:
    """The number of tokens below which CPU overhead bounds the layer, so that FP8 would only add launches."""
    projections = [source.projection for source in plan.sources if source.projection is not None]
    weights = sum([member.in_features * member.out_features for member in projections])
    flops = _GPU_BOUND_FLOPS if plan.only_segment is None else _GPU_BOUND_FLOPS_IN_ONE_SEGMENT
    return math.ceil(flops / max(1, 2 * weights))
