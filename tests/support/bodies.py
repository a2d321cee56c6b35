"""Pure functions to test `bound` with: a decoder layer without its attention, made of our ops."""

from typing import NamedTuple

import torch

from liger.ops.glu import op as glu
from liger.ops.norm import op as norm
from liger.ops.norm.reference import NormSettings
from liger.ops.norm_rope import op as norm_rope
from liger.ops.rope.reference import Pairing


class Layer(NamedTuple):
    """The `settings` argument of `forward` and `backward`. `head` is the head size."""

    head: int
    dtype: torch.dtype

    @property
    def norm(self):
        return NormSettings(self.dtype, True, 1e-6, 0.0, False)

    def heads(self, x):
        return x.view(1, len(x), -1, self.head).transpose(1, 2)


def layer_inputs(s, device, tokens=6, hidden=32):
    shapes = [
        (tokens, hidden),
        (hidden,),
        *[(hidden, hidden)] * 3,
        *[(s.head,)] * 2,
        *[(1, tokens, s.head)] * 2,
    ]
    return [*(torch.randn(shape, device=device).to(s.dtype) for shape in shapes), None]


def rows(x):
    return x.transpose(1, 2).flatten(2)[0]


def forward(s, tensors):
    x, weight, *matrices, q_weight, k_weight, cos, sin, bias = tensors
    y, _ = norm.forward(x, None, weight, bias, s.norm)
    q, k, v = (y.mm(matrix.t()) for matrix in matrices)
    tables = (q_weight, k_weight, cos, sin)
    rotated = norm_rope.forward(s.heads(q), s.heads(k), *tables, Pairing(False, False), s.norm)
    return [glu.forward(rows(rotated[0]), v, "silu"), *rotated, q, k, v, y]


def backward(s, tensors):
    """Takes `forward`'s inputs and results. The first and third results double as upstream gradients."""
    x, weight, *matrices, q_weight, k_weight, cos, sin, bias, dout, q_out, dk_out, q, k, v, y = tensors
    dq_out, dv, _ = glu.backward(rows(q_out), v, dout, "silu", [True, True, False])
    dq, dk, dnorms = norm_rope.backward(
        s.heads(q), s.heads(k), q_weight, k_weight, cos, sin, s.heads(dq_out), dk_out,
        Pairing(False, False), s.norm, [True, True],
    )  # fmt: skip
    dys = rows(dq), rows(dk), dv
    dy = dys[0].mm(matrices[0]).addmm_(dys[1], matrices[1]).addmm_(dys[2], matrices[2])
    dx, dweight, *_ = norm.backward(x, weight, bias, dy, None, s.norm, [True, True, False, False])
    return [dx, dweight, *(d.t().mm(y) for d in dys), *dnorms.unbind(), None]
