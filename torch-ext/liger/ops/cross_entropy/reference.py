"""Cross entropy over rows of logits, in the form that the kernels share, and in plain PyTorch.

With logits z and lse = log Σ exp(z), each token has three *terms*:

    negative log-likelihood    lse - z[label]
    label smoothing            Σ class_weight * (lse - z)
    z-loss                     lse²

Its loss is their weighted sum. `terms.py` folds the label's class weight, the amounts of smoothing and
z-loss, and the reduction into those three *weights*, so the kernels need no code for these options.

`statistics` reads a row, and writes its terms and four gradient coefficients, the token's `coefs`: shift,
exp_coef, label_grad and uniform_coef. From those, `gradient` is elementwise:

    dz        = exp_coef * exp(z - shift) - uniform_coef * class_weight    for all other classes
    dz[label] = label_grad                - uniform_coef * class_weight

The label has a coefficient of its own because p - 1 would cancel for a confident token.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..logits.reference import LogitTransform, times_exp, transform_logits

#: Temporary bytes for each logit, which an LM head counts against its budget: z and its slope in fp32.
WORKING_BYTES = 8


class TermOptions(NamedTuple):
    """The options that the three weights cannot express."""

    class_weight: Tensor | None = None  # (vocabulary,), contiguous fp32; for the smoothing term
    smooth: bool = False  # whether to compute the smoothing term; it is 0 otherwise
    by_probability: bool = False  # multiply the terms by the label's probability, treated as a constant
    # Leave out each class whose raw logit is -inf, even under a softcap. The label must be such a class.
    exclude_neg_inf: bool = False


class TokenBuffers(NamedTuple):
    """The per-token inputs and outputs of `statistics`, all contiguous. An ignored token's are arbitrary."""

    labels: Tensor  # int64; -1 for an ignored token, whose gradient is 0
    weights: Tensor  # (tokens, 3): the gradient is that of Σ weights * terms
    terms: Tensor  # (tokens, 3), output
    coefs: Tensor  # (tokens, 4), output: shift, exp_coef, label_grad, uniform_coef
    predicted: Tensor | None  # output: the argmax, if it is wanted


def _class_weight(z: Tensor, options: TermOptions) -> Tensor:
    return z.new_ones(z.shape[1]) if options.class_weight is None else options.class_weight


def statistics(logits: Tensor, transform: LogitTransform, tokens: TokenBuffers, options: TermOptions) -> None:
    """Fills `tokens.terms`, `tokens.coefs` and `tokens.predicted`."""
    z, _ = transform_logits(logits, transform)
    if options.exclude_neg_inf:
        z.masked_fill_(logits == -math.inf, -math.inf)
    label = tokens.labels.clamp(min=0)[:, None]
    label_z = z.gather(1, label)
    z_max, best = z.max(1, keepdim=True)
    if tokens.predicted is not None:
        tokens.predicted.copy_(best[:, 0])
    class_weight = _class_weight(z, options)
    class_sum = class_weight.sum()
    z -= z_max
    class_dot = z @ class_weight[:, None] if options.smooth else None

    label_exp = z.exp_().gather(1, label)
    others = z.scatter_(1, label, 0).sum(1, keepdim=True)
    sum_exp = others + label_exp
    # Adds back what the sum rounded away.
    log_sum = sum_exp.log() + (others - (sum_exp - label_exp)) / sum_exp
    lse = z_max + log_sum
    factor = label_exp / sum_exp if options.by_probability else 1
    smoothing = torch.zeros_like(lse) if class_dot is None else class_sum * log_sum - class_dot
    squared = lse.square().clamp(max=torch.finfo(lse.dtype).max)  # finite, so a weight of 0 gives 0
    tokens.terms.copy_(factor * torch.cat((z_max - label_z + log_sum, smoothing, squared), 1))

    nll_weight, uniform_coef, z_loss_weight = (factor * tokens.weights).split(1, 1)
    lse_weight = uniform_coef * class_sum + lse * (2 * z_loss_weight)
    exp_coef = (nll_weight + lse_weight) / sum_exp
    label_grad = (lse_weight * label_exp - nll_weight * others) / sum_exp
    torch.cat((z_max, exp_coef, label_grad, uniform_coef), 1, out=tokens.coefs)


def label_gradient(z: Tensor, labels: Tensor, coefs: Tensor) -> Tensor:
    """dz without the `uniform_coef` part. Overwrites z."""
    shift, exp_coef, label_grad, _ = coefs.split(1, 1)
    return z.sub_(shift).exp_().mul_(exp_coef).scatter_(1, labels.clamp(min=0)[:, None], label_grad)


def gradient(
    logits: Tensor,
    transform: LogitTransform,
    labels: Tensor,
    coefs: Tensor,
    options: TermOptions,
    out: Tensor,
    entropy_coef: Tensor | None = None,
) -> None:
    """Fills `out`, which may be `logits`, with the gradient with respect to the raw logits.

    `entropy_coef`, one for each token, adds that multiple of d exp(d) to dz, with d = z - shift.
    `token_stats` uses it for the entropy's gradient.
    """
    z, slope = transform_logits(logits, transform)
    entropy_term = None if entropy_coef is None else times_exp(z - coefs[:, :1]).mul_(entropy_coef[:, None])
    dz = label_gradient(z, labels, coefs)
    if entropy_term is not None:
        dz += entropy_term
    if options.smooth:
        dz.addcmul_(coefs[:, 3:], _class_weight(z, options), value=-1)
    out.copy_(dz.mul_(slope).masked_fill_(labels[:, None] < 0, 0).view(out.shape))
