"""The post-training objectives as their papers write them, a sequence at a time, and their inputs.

Each formula takes the tensors by the names of our functions, then the options of its module.
"""

import math

import torch

from liger import nn
from support.formulas import logits_of

MODULES = {
    "dpo": "LigerFusedLinearDPOLoss",
    "cpo": "LigerFusedLinearCPOLoss",
    "simpo": "LigerFusedLinearSimPOLoss",
    "orpo": "LigerFusedLinearORPOLoss",
    "kto": "LigerFusedLinearKTOLoss",
    "grpo": "LigerFusedLinearGRPOLoss",
    "score_centering": "LigerFusedLinearScoreCenteringLoss",
}
DPO_TYPES = [
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust"),
    *("bco_pair", "sppo_hard", "apo_zero", "apo_down", "discopop"),
]
GRPO_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo"]


def through_module(name, home=nn, **options):
    """The objective's loss module from the package `home`, as a function with our argument names."""
    module = getattr(home, MODULES[name])(**options)
    ids = "selected_token_ids" if name in ("grpo", "score_centering") else "target"
    names = {"x": "_input", "weight": "lin_weight", "target": ids, "ref_x": "ref_input"}
    return lambda **inputs: module(**{names.get(key, key): value for key, value in inputs.items()})


def distributions(x, weight, bias, temperature=1.0, logit_scale=1.0, softcap=None, scratch_bytes=None):
    return (logits_of(x, weight, bias, logit_scale, softcap) / temperature).log_softmax(-1)


def picked(x, weight, bias, target, counted=None, **head):
    """For each sequence, the log-probabilities of its tokens that are not masked or ignored."""
    counted = target != -100 if counted is None else counted
    rows = distributions(x, weight, bias, **head)
    return [row[on].gather(1, ids[on, None])[:, 0] for row, ids, on in zip(rows, target, counted)]


def reduced(sequences, average):
    return torch.stack([s.mean() if average and len(s) else s.sum() for s in sequences])


def chosen_nll(sequences):
    return -torch.cat(sequences[: len(sequences) // 2]).mean()


def log_sigmoid(t):
    return -torch.log1p(torch.exp(-t))


def dpo(
    x, weight, target, bias=None, ref_x=None, ref_weight=None, ref_bias=None, *, loss_type="sigmoid",
    beta=0.1, alpha=1.0, compute_nll_loss=False, use_ref_model=True, average_log_prob=False,
    label_smoothing=0.0, discopop_tau=0.05, **head,
):  # fmt: skip
    policy = picked(x, weight, bias, target, **head)
    ratios = policy
    if use_ref_model:
        ratios = [p - r for p, r in zip(policy, picked(ref_x, ref_weight, ref_bias, target, **head))]
    w, r = reduced(ratios, average_log_prob or loss_type == "ipo").chunk(2)
    h, noise, sigmoid = beta * (w - r), label_smoothing, torch.sigmoid
    losses = {
        "sigmoid": lambda: -log_sigmoid(h),
        "hinge": lambda: (1 - h).clamp(min=0),
        "ipo": lambda: (w - r - 1 / (2 * beta)) ** 2,
        "exo_pair": lambda: sum(
            p * (p / q).log() for p, q in ((sigmoid(h), 1 - noise), (1 - sigmoid(h), noise))
        ),
        "nca_pair": lambda: -log_sigmoid(beta * w) - sum(log_sigmoid(-beta * y) for y in (w, r)) / 2,
        "robust": lambda: (noise * log_sigmoid(-h) - (1 - noise) * log_sigmoid(h)) / (1 - 2 * noise),
        "bco_pair": lambda: -log_sigmoid(beta * w) - log_sigmoid(-beta * r),
        "sppo_hard": lambda: (w - 1 / (2 * beta)) ** 2 + (r + 1 / (2 * beta)) ** 2,
        "apo_zero": lambda: 1 - sigmoid(beta * w) + sigmoid(beta * r),
        "apo_down": lambda: 1 + sigmoid(beta * w) - sigmoid(h),
        "discopop": lambda: torch.lerp(-log_sigmoid(h), torch.exp(-h), sigmoid(h / discopop_tau)),
    }[loss_type]()
    return losses.mean() + (alpha * chosen_nll(policy) if compute_nll_loss else 0)


def simpo(
    x, weight, target, bias=None, *, beta=0.1, alpha=1.0, label_smoothing=0.0, compute_nll_loss=True,
    gamma=0.5, average_log_prob=True, **head,
):  # fmt: skip
    policy = picked(x, weight, bias, target, **head)
    w, r = reduced(policy, average_log_prob).chunk(2)
    wins = torch.sigmoid(beta * w - beta * r - gamma)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(
        wins.logit(), torch.full_like(wins, 1 - label_smoothing)
    )
    return loss + (alpha * chosen_nll(policy) if compute_nll_loss else 0)


def cpo(average_log_prob=False, **arguments):
    return simpo(**arguments, gamma=0, average_log_prob=average_log_prob)


def orpo(x, weight, target, bias=None, nll_target=None, *, beta=0.1, compute_nll_loss=True, **head):
    p = reduced(picked(x, weight, bias, target, **head), average=True).exp()
    w, r = (p / (1 - p)).chunk(2)
    nll = chosen_nll(picked(x, weight, bias, target if nll_target is None else nll_target, **head))
    return compute_nll_loss * nll - beta * log_sigmoid((w / r).log()).mean()


def kto(
    x, weight, target, preference_labels, bias=None, ref_x=None, ref_weight=None, ref_bias=None, kl=0, *,
    beta=0.1, use_ref_model=False, average_log_prob=False, **head,
):  # fmt: skip
    r = reduced(picked(x, weight, bias, target, **head), average_log_prob)
    if use_ref_model:
        r = r - reduced(picked(ref_x, ref_weight, ref_bias, target, **head), average_log_prob)
    values = torch.where(preference_labels, torch.sigmoid(beta * (r - kl)), torch.sigmoid(beta * (kl - r)))
    return (1 - values).mean()


def _surrogate(loss_type, logp, ratio, a, engine, low, high, delta):
    if loss_type == "vespo":
        k, decay = (2, 3) if a[0] >= 0 else (3, 2)
        w = (ratio.prod() * engine).detach()
        return w**k * torch.exp(decay * (1 - w)) * a * logp
    if loss_type == "cispo":
        return ratio.clamp(max=high).detach() * a * logp
    if loss_type == "sapo":
        tau = 1.05 - 0.05 * (a > 0).to(a.dtype)
        return torch.sigmoid(tau * (ratio - 1)) * 4 / tau * a
    return torch.where(a > 0, ratio.clamp(max=1 + high), ratio.clamp(1 - low, delta)) * a


def grpo(
    x, weight, target, attention_mask, advantages, bias=None, old_per_token_logps=None, ref_x=None,
    ref_weight=None, ref_bias=None, ref_per_token_logps=None, vllm_is_ratio=None, num_items_in_batch=None, *,
    loss_type="dapo", beta=0.04, epsilon_low=0.2, epsilon_high=0.2, delta=None, max_completion_length=None,
    importance_sampling_level="token", use_bias_correction_kl=False, top_entropy_quantile=1.0, **head,
):  # fmt: skip
    on = attention_mask.bool()
    policy = picked(x, weight, bias, target, on, **head)

    def cut(values):
        rows = values.reshape(len(on), -1).expand(on.shape).to(policy[0].dtype)
        return [row[kept] for row, kept in zip(rows, on)]

    old = [p.detach() for p in policy] if old_per_token_logps is None else cut(old_per_token_logps)
    ref = (
        cut(ref_per_token_logps) if ref_x is None else picked(ref_x, ref_weight, ref_bias, target, on, **head)
    )
    engine = torch.ones_like(attention_mask) if vllm_is_ratio is None else vllm_is_ratio
    everything = distributions(x, weight, bias, **head).detach()
    entropy = -(everything.exp() * everything).sum(-1)
    kept = cut(entropy >= entropy[on].quantile(1 - top_entropy_quantile))

    losses = []
    for logp, old_logp, ref_logp, a, e, keep in zip(policy, old, ref, cut(advantages), cut(engine), kept):
        ratio = (logp - old_logp).exp()
        weights = ratio.prod() ** (1 / len(ratio)) if importance_sampling_level == "sequence" else ratio
        whole = e.prod() if engine.shape == on.shape else e[0]
        gain = _surrogate(loss_type, logp, weights, a, whole, epsilon_low, epsilon_high, delta) * keep
        kl = (ref_logp - logp).exp() - (ref_logp - logp) - 1
        kl = kl * ratio if use_bias_correction_kl else kl
        losses.append(beta * kl - (gain if loss_type == "vespo" else gain * e))
    if loss_type in ("grpo", "sapo", "luspo"):
        return reduced(losses, average=loss_type != "luspo").mean()
    divisors = {"bnpo": on.sum(), "dr_grpo": len(on) * (max_completion_length or 0)}
    return torch.cat(losses).sum() / divisors.get(loss_type, num_items_in_batch or on.sum())


def score_centering(
    x, weight, target, attention_mask, advantages, sampler_token_logps, sampler_topk_ids, sampler_topk_logps,
    bias=None, *, score_center=True, correction=None, **head,
):  # fmt: skip
    """Over the whole vocabulary, with the sampler's unreported mass spread as the policy's is."""
    logp = distributions(x, weight, bias, **head)
    p, a = logp.detach().exp(), advantages.reshape(len(x), -1, 1).to(logp.dtype)
    top = sampler_topk_logps.to(p.dtype).exp()
    others = p.scatter(-1, sampler_topk_ids, 0)
    q = (others / others.sum(-1, keepdim=True) * (1 - top.sum(-1, keepdim=True))).scatter(
        -1, sampler_topk_ids, top
    )

    def importance(ratio):
        if correction is None:
            return torch.ones_like(ratio)
        low, high, outside, sign = correction
        inside = (ratio >= low) & (ratio <= high)
        if sign == "ppo":
            inside = ((a >= 0) & (ratio <= high)) | ((a < 0) & (ratio >= low) & (ratio <= 3))
        return torch.where(inside, ratio, ratio.clamp(low, high) * (outside == "clamp"))

    own = logp.gather(-1, target[..., None])
    score = importance((own.detach() - sampler_token_logps[..., None]).exp()) * own
    score = score - score_center * (q * importance(p / q) * logp).sum(-1, keepdim=True)
    return (-a * score)[..., 0][attention_mask.bool()].mean()


def inputs_for(name, leading=(2, 5), width=48, vocabulary=300):
    """Twice `leading[0]` sequences. The reference, the old policy and the sampler are near the policy."""
    shape = (2 * leading[0], leading[1])
    head = {
        "x": torch.randn(*shape, width),
        "weight": 2 * torch.randn(vocabulary, width) / math.sqrt(width),
        "bias": torch.randn(vocabulary),
    }
    reference = {f"ref_{key}": t * (1 + 0.2 * torch.randn_like(t)) for key, t in head.items()}
    target = torch.randint(vocabulary, shape)
    mask = torch.arange(shape[1]) < shape[1] - torch.arange(shape[0])[:, None] % 3
    sampler = (distributions(**head) + 0.3 * torch.randn(*shape, vocabulary)).log_softmax(-1)
    sampled, top = sampler.gather(-1, target[..., None])[..., 0], sampler.topk(4)
    # No ratio is so near a bound of the clip that rounding would decide.
    offsets = torch.tensor([-0.6, -0.05, 0.05, 0.6])[torch.randint(4, shape)]
    old = distributions(**head).gather(-1, target[..., None])[..., 0] + offsets
    labelled = {**head, "target": target.masked_fill(~mask, -100)}
    # The advantages do not sum to 0, because a loss near 0 has no meaningful relative error.
    advantages = torch.tensor([1.5, -0.25, 0.75, 1.0]).repeat(shape[0])[: shape[0]]
    sample = {**head, "target": target, "attention_mask": mask.long(), "advantages": advantages}
    return {
        "dpo": {**labelled, **reference},
        "kto": {**labelled, **reference, "preference_labels": torch.arange(shape[0]) % 3 > 0},
        "grpo": {**sample, **reference, "old_per_token_logps": old},
        "score_centering": {
            **sample,
            "sampler_token_logps": sampled,
            "sampler_topk_ids": top.indices,
            "sampler_topk_logps": top.values,
        },
    }.get(name, labelled)
