"""A program written against commit 2c0713f: the calls that return more than one tensor.

`results.json` holds what they returned there. The inputs are a formula, so no generator can change them.
"""

import math

import torch

import liger
from liger import functional, nn


def wave(*shape, phase=0.0):
    return (torch.arange(math.prod(shape), dtype=torch.float64) ** 2 + phase).sin().reshape(shape).float()


def results():
    x, weight, other_x, other_weight = wave(4, 3, 8), wave(7, 8), wave(4, 3, 8, phase=1), wave(7, 8, phase=2)
    target, mask = torch.arange(12).reshape(4, 3) % 7, torch.ones(4, 3)
    flat, logits, labels = x.flatten(0, 1), (x @ weight.T).flatten(0, 1), target.flatten()
    extras = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
    extras["lse_square_scale"] = 0.1
    reference = {"ref_input": other_x, "ref_weight": other_weight}
    completions = (x, weight, target, mask, wave(4, phase=3))
    sampler = (wave(4, 3) - 2, torch.stack((target, (target + 1) % 7), -1), wave(4, 3, 2) - 2)
    distilled = (flat, weight, other_x.flatten(0, 1), other_weight, labels)
    q, k, angles = wave(1, 2, 2, 4), wave(1, 1, 2, 4, phase=1), wave(1, 2, 2).repeat(1, 1, 2)
    rotary = (q, k, angles.cos(), angles.sin())
    return {
        "token_stats": functional.token_stats(x, weight, target),
        "token_stats, only logp": functional.token_stats(x, weight, target, stats=()),
        "add_rms_norm": functional.add_rms_norm(x[0], other_x[0]),
        "rope": functional.rope(*rotary),
        "liger_rotary_pos_emb": liger.liger_rotary_pos_emb(*rotary),
        "cross_entropy_tvd": functional.cross_entropy_tvd(logits, logits.flip(0), labels),
        "LigerFusedAddRMSNorm": nn.LigerFusedAddRMSNorm(8)(x[0], other_x[0]),
        "LigerFusedCETVDLoss": nn.LigerFusedCETVDLoss()(logits, logits.flip(0), labels),
        "LigerCrossEntropyLoss": nn.LigerCrossEntropyLoss(**extras)(logits, labels),
        "LigerCrossEntropyLoss, bare": nn.LigerCrossEntropyLoss()(logits, labels),
        "LigerFusedLinearCrossEntropyLoss": nn.LigerFusedLinearCrossEntropyLoss(**extras)(
            weight, flat, labels
        ),
        "liger_cross_entropy": nn.functional.liger_cross_entropy(logits, labels, **extras),
        "liger_fused_linear_cross_entropy": nn.functional.liger_fused_linear_cross_entropy(
            flat, weight, labels, **extras
        ),
        "JSD": nn.LigerFusedLinearJSDLoss(return_soft_hard_loss=True)(*distilled),
        "cosine": nn.LigerFusedLinearCosineSimilarityLoss(return_soft_hard_loss=True)(*distilled),
        "DPO": nn.LigerFusedLinearDPOLoss(compute_nll_loss=True)(weight, x, target, **reference),
        "CPO": nn.LigerFusedLinearCPOLoss()(weight, x, target),
        "SimPO": nn.LigerFusedLinearSimPOLoss()(weight, x, target),
        "ORPO": nn.LigerFusedLinearORPOLoss()(weight, x, target),
        "KTO": nn.LigerFusedLinearKTOLoss()(x, weight, target, preference_labels=torch.arange(4) % 2 == 0),
        "GRPO": nn.LigerFusedLinearGRPOLoss()(*completions, old_per_token_logps=sampler[0], **reference),
        "GRPO, no KL": nn.LigerFusedLinearGRPOLoss(beta=0)(*completions, old_per_token_logps=sampler[0]),
        "score centering": nn.LigerFusedLinearScoreCenteringLoss(correction=nn.ISCorrection(0.5, 2))(
            *completions, *sampler
        ),
    }
