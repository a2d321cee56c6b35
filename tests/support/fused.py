"""The fusions that only `apply` reaches, as functions of tensors."""

from liger.ops.norm.op import Norm
from liger.ops.norm_rope import op


def norm_rope(
    q,
    k,
    fixed_cos,
    fixed_sin,
    q_weight,
    k_weight,
    *,
    eps=1e-6,
    offset=0.0,
    casting_mode="llama",
    interleaved=False,
    half_width=False,
):
    norms = [Norm(weight, None, eps, offset, False, casting_mode) for weight in (q_weight, k_weight)]
    return op.norm_rope(norms, (q, k), fixed_cos, fixed_sin, -3, interleaved, half_width)[:2]
