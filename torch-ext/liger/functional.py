"""The ops as functions. Each is differentiable, compilable, and leaves its inputs unchanged."""

from .ops.add_norm import add_rms_norm
from .ops.cross_entropy import cross_entropy
from .ops.divergence import jsd, kl_div, tvd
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
    "fused_kl_div_loss",
    "geglu",
    "jsd",
    "kl_div",
    "layer_norm",
    "linear_cross_entropy",
    "linear_jsd",
    "linear_kl_div",
    "rms_norm",
    "rope",
    "swiglu",
    "token_stats",
    "tvd",
]
