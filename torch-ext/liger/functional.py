"""The ops as functions. Each is differentiable, compilable, and leaves its inputs unchanged."""

from .ops.attention_residual.op import attention_residual
from .ops.cross_entropy.op import cross_entropy
from .ops.cross_entropy_tvd.op import cross_entropy_tvd
from .ops.divergence.op import jsd, kl_div, tvd
from .ops.dyt.op import dyt
from .ops.embedding.op import embedding
from .ops.experts.op import experts
from .ops.glu.op import geglu, swiglu
from .ops.group_norm.op import group_norm
from .ops.head.linear_cross_entropy.op import linear_cross_entropy
from .ops.head.linear_divergence.op import fused_kl_div_loss, linear_jsd, linear_kl_div
from .ops.head.token_stats.op import TokenStats, log_probs_at, token_stats
from .ops.head.topk_divergence.op import linear_topk_kl_div
from .ops.hyper_connection.op import hyper_connection
from .ops.modulated_norm.op import modulated_rms_norm
from .ops.multi_token_attention.op import multi_token_attention
from .ops.neighborhood_attention.op import neighborhood_attention
from .ops.norm.add_norm import add_rms_norm
from .ops.norm.op import layer_norm, rms_norm
from .ops.poly_norm.op import poly_norm
from .ops.relu_squared.op import relu_squared
from .ops.rope.op import rope
from .ops.softmax.op import softmax, sparsemax

__all__ = [
    "TokenStats",
    "add_rms_norm",
    "attention_residual",
    "cross_entropy",
    "cross_entropy_tvd",
    "dyt",
    "embedding",
    "experts",
    "fused_kl_div_loss",
    "geglu",
    "group_norm",
    "hyper_connection",
    "jsd",
    "kl_div",
    "layer_norm",
    "linear_cross_entropy",
    "linear_jsd",
    "linear_kl_div",
    "linear_topk_kl_div",
    "log_probs_at",
    "modulated_rms_norm",
    "multi_token_attention",
    "neighborhood_attention",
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
