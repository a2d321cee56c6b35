"""The ops as functions. Each is differentiable, compilable, and leaves its inputs unchanged."""

from .ops.add_norm import add_rms_norm
from .ops.cross_entropy import cross_entropy
from .ops.cross_entropy_tvd import cross_entropy_tvd
from .ops.divergence import jsd, kl_div, tvd
from .ops.experts import experts
from .ops.formulas import dyt, group_norm, modulated_rms_norm, poly_norm, relu_squared, softmax, sparsemax
from .ops.glu import geglu, swiglu
from .ops.linear_cross_entropy import linear_cross_entropy
from .ops.linear_divergence import fused_kl_div_loss, linear_jsd, linear_kl_div
from .ops.norm import layer_norm, rms_norm
from .ops.rope import rope
from .ops.token_stats import TokenStats, token_stats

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
