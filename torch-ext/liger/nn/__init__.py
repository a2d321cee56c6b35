"""Modules under the names and signatures of liger-kernel, so that moving over is a change of import."""

from .cross_entropy import (
    CrossEntropyOutput,
    LigerCrossEntropyLoss,
    LigerFusedLinearCrossEntropyLoss,
    LigerVocabParallelCrossEntropy,
)
from .divergence import LigerJSD, LigerKLDIVLoss, LigerTVDLoss
from .glu import LigerGEGLUMLP, LigerSwiGLUMLP, LigerTiledGEGLUMLP, LigerTiledSwiGLUMLP
from .linear_divergence import (
    FusedKLDivLoss,
    LigerFusedLinearCosineSimilarityLoss,
    LigerFusedLinearJSD,
    LigerFusedLinearJSDLoss,
    LigerFusedLinearKLDivLoss,
)
from .norm import LigerLayerNorm, LigerRMSNorm
from .rope import liger_rotary_pos_emb

__all__ = [
    "CrossEntropyOutput",
    "FusedKLDivLoss",
    "LigerCrossEntropyLoss",
    "LigerFusedLinearCosineSimilarityLoss",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearJSD",
    "LigerFusedLinearJSDLoss",
    "LigerFusedLinearKLDivLoss",
    "LigerGEGLUMLP",
    "LigerJSD",
    "LigerKLDIVLoss",
    "LigerLayerNorm",
    "LigerRMSNorm",
    "LigerSwiGLUMLP",
    "LigerTVDLoss",
    "LigerTiledGEGLUMLP",
    "LigerTiledSwiGLUMLP",
    "LigerVocabParallelCrossEntropy",
    "liger_rotary_pos_emb",
]
