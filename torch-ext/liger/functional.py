"""The ops as functions. Each is differentiable, compilable, and leaves its inputs unchanged."""

from .ops.cross_entropy.op import cross_entropy
from .ops.cross_entropy_tvd.op import cross_entropy_tvd
from .ops.divergence.op import jsd, kl_div, tvd
from .ops.experts.op import experts
from .ops.formulas.op import dyt, group_norm, modulated_rms_norm, poly_norm, relu_squared, softmax, sparsemax
from .ops.glu.op import geglu, swiglu
from .ops.head.linear_cross_entropy.op import linear_cross_entropy
from .ops.head.linear_divergence.op import fused_kl_div_loss, linear_jsd, linear_kl_div
from .ops.head.token_stats.op import TokenStats, token_stats
from .ops.norm.add_norm import add_rms_norm
from .ops.norm.op import layer_norm, rms_norm
from .ops.rope.op import rope

__all__ = [
    "TokenStats",
    "add_rms_norm",
    "cross_entropy",
    "cross_entropy_tvd",
    "dyt",
    "experts",
    "fused_kl_div_loss",
    "geglu",
    "group_norm",
    "jsd",
    "kl_div",
    "layer_norm",
    "linear_cross_entropy",
    "linear_jsd",
    "linear_kl_div",
    "modulated_rms_norm",
    "poly_norm",
    "relu_squared",
    "rms_norm",
    "rope",
    "softmax",
    "sparsemax",
    "swiglu",
    "token_stats",
    "tvd",
]
