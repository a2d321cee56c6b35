"""Which devices and which projections FP8 serves, and from how many tokens it is faster.

The choice depends on shapes alone. If it depended on what is trained, a policy and its reference model would
compute one batch in different precisions, and their difference would be FP8's error.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from ...ops.fp8.reference import MULTIPLE
from ..plan import Plan
from ..projection import Projection

#: What a GEMM in FP8 saves for each weight and token, in the time that memory takes to move a byte.
_SAVED = 1 / 275
#: The bytes that are moved besides: for a weight that is cast in forward and in backward, and in each GEMM
#: for a token's feature on either side.
_PER_WEIGHT, _PER_FEATURE = 6, 1.5
#: The GEMMs of a layer's forward need this many operations to outlast the CPU's launches: in the benchmark
#: `fp8-sizes`, and in the trainer's, where a layer on packed tokens is a single segment. Both on an H200.
_OUTLASTS_CPU, _OUTLASTS_CPU_IN_ONE_SEGMENT = 1.1e12, 8e11


@functools.cache
def why_no_fp8(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the {device.type} device has no FP8 tensor cores that liger can use"
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip is not None:
        return f"the {card.name} has no FP8 tensor cores that liger can use"
    if (card.major, card.minor) < (8, 9):
        return f"the {card.name} (sm{card.major}{card.minor}) has no FP8 tensor cores"
    return None


def why_unfit(group: Sequence[Projection], autocast: torch.dtype | None) -> str | None:
    """Of projections that share an input, which go together."""
    for member in group:
        if member.in_features % MULTIPLE or member.out_features % MULTIPLE or not member.out_features:
            sizes = f"{member.in_features} to {member.out_features} features"
            return f"a projection of this input has {sizes}, and FP8 takes multiples of {MULTIPLE}"
    dtypes = {autocast if autocast and member.dtype != torch.float64 else member.dtype for member in group}
    if dtypes not in ({torch.bfloat16}, {torch.float16}):
        return "it does not compute in 16 bits: load the model in bfloat16, or use autocast"
    return None


def fewest_tokens(group: Sequence[Projection]) -> float:
    """From which FP8 is faster on the device, by a rough model of Hopper. It may be infinite."""
    widths = group[0].in_features, sum(member.out_features for member in group)
    gain = 3 * (_SAVED - sum(_PER_FEATURE / width for width in widths))
    return math.inf if gain <= 0 else math.ceil(_PER_WEIGHT / gain)


def fewest_tokens_for_cpu(plan: Plan) -> int:
    """Below this the CPU bounds the layer, and FP8 would only add launches."""
    projections = [source.projection for source in plan.sources if source.projection is not None]
    weights = sum([member.in_features * member.out_features for member in projections])
    operations = _OUTLASTS_CPU if plan.only_segment is None else _OUTLASTS_CPU_IN_ONE_SEGMENT
    return math.ceil(operations / max(1, 2 * weights))
